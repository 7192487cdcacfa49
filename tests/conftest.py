from tercel.debug.reverts import apply_from_environment


def pytest_configure():
    """A revert that does not apply stops the run here, so it cannot pass for a guard that failed."""
    apply_from_environment()
