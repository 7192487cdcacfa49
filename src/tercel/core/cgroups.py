"""The control groups that limit this process, of version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_USUAL_MOUNT = "sys/fs/cgroup"


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[tuple[Path, int]]:
    """Yield the folders of our group and of the groups above it, each with its version. A container hides some."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version = 1 if controllers else 2
            mount, top = _find_mount(controller, version, root)
            group = PurePosixPath(name)
            group = group.relative_to(top if group.is_relative_to(top) else "/")
            for path in (group, *group.parents):
                yield mount / path, version


def read_setting(path: Path) -> str:
    """The text of a kernel's file. It is empty if this kernel or sandbox has no such file, or hides it."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _find_mount(controller: str, version: int, root: Path) -> tuple[Path, str]:
    """Where the controller is mounted, and which group is at the top of that mount."""
    for line in reversed(read_setting(root / "proc/self/mountinfo").splitlines()):  # a later mount hides an earlier
        match line.split(" "):
            case [_, _, _, top, mount, *_, "cgroup2", _, _] if version == 2:
                return root / mount.lstrip("/"), top
            case [_, _, _, top, mount, *_, "cgroup", _, options] if version == 1 and controller in options.split(","):
                return root / mount.lstrip("/"), top
    usual = root / _USUAL_MOUNT
    if version == 2:
        return usual, "/"
    # Controllers that share a folder are listed in its name, in any order.
    folders = [folder for folder in sorted(usual.glob("*")) if controller in folder.name.split(",")]
    return folders[0] if folders else usual / controller, "/"
