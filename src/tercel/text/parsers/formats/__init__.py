"""One file for each tool-call or reasoning format. `parsers/registry.py` lists them."""
