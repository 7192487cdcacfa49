"""One file for each drafting algorithm that has a model. Start reading at `base.py`."""
