"""The main module of each rank's process, other than rank 0's."""

from tercel.debug.reverts import apply_from_environment
from tercel.engine.ranks import run_rank

if __name__ == "__main__":
    apply_from_environment()
    run_rank()
