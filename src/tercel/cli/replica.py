"""The main module of each server behind `tercel serve --dp-size N`."""

import logging
import sys

from tercel.core.errors import TercelError
from tercel.debug.reverts import apply_from_environment
from tercel.fleet.replicas import run_replica

if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s replica: %(message)s", datefmt="%H:%M:%S")
    try:
        apply_from_environment()
        run_replica(child_module="tercel.cli.child")
    except TercelError as error:
        sys.exit(f"error: {error}")
