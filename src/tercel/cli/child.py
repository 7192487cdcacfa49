"""The main module of the server's engine process."""

from tercel.cli.logs import configure_logging
from tercel.debug.reverts import apply_from_environment
from tercel.engine.process import run_child

if __name__ == "__main__":
    configure_logging()
    apply_from_environment()
    run_child(rank_module="tercel.cli.rank")
