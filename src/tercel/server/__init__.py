"""The HTTP front end. `routes.py` lists what it serves; the wire formats themselves are in `tercel.protocol`."""
