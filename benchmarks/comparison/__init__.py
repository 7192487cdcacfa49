"""The parts of compare.py and quality.py."""
