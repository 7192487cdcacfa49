"""The main module of each rank's process, other than rank 0's."""

from tercel.cli.logs import configure_logging
from tercel.debug.reverts import apply_from_environment
from tercel.engine.ranks import run_rank

if __name__ == "__main__":
    configure_logging()
    apply_from_environment()
    run_rank()
