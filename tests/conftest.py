import pytest

from tercel.debug.reverts import apply_from_environment


def pytest_configure():
    """A revert that does not apply stops the run here, so it cannot pass for a guard that failed."""
    apply_from_environment()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of a folder share their servers, so they go to one worker."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
