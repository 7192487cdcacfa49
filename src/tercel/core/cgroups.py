"""The control groups that limit this process, of version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, int]]:
    """Yield the folders of our group and of the groups above it, each with its version. A container hides some."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for path in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / path, 1 if controllers else 2
