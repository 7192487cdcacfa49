"""The main module of each server behind `tercel serve --dp-size N`."""

import sys

from tercel.cli.logs import configure_logging
from tercel.core.errors import TercelError
from tercel.debug.reverts import apply_from_environment
from tercel.fleet.replicas import run_replica

if __name__ == "__main__":
    configure_logging("replica: ")
    try:
        apply_from_environment()
        run_replica(child_module="tercel.cli.child")
    except TercelError as error:
        sys.exit(f"error: {error}")
