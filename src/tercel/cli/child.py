"""The main module of the server's engine process."""

import logging

from tercel.debug.reverts import apply_from_environment
from tercel.engine.process import run_child

if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    apply_from_environment()
    run_child(rank_module="tercel.cli.rank")
