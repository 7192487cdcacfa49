"""Fix reverts: known bugs put back on purpose, to prove that the tests that guard against them work."""
