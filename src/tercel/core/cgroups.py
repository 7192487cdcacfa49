"""The control groups that limit this process, of version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, int]]:
    """The folders of its own group and of the groups above, each with its version. A container hides some of them."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for path in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / path, 1 if controllers else 2
