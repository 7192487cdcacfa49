"""Fix reverts: known bugs put back on purpose, to prove that their guards work."""
