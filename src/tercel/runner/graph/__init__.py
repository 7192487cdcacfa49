"""The runner of the `cuda` backend, under the same loop and scheduler. Start reading at `runner.py`."""
