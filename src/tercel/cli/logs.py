"""Sets the log format, in each process that a command starts."""

import logging


def configure_logging(prefix: str = "") -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {prefix}%(message)s", datefmt="%H:%M:%S")
