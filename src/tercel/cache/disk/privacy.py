"""Makes the folder of the prompt cache, and checks that no other user can reach into it."""

import errno
import os
import stat
from pathlib import Path

from tercel.core.errors import LoadError

FORMAT_VERSION = 1


def locate_folder(flag: str) -> Path:
    """Where the files are. Each format has a folder of its own inside the one that the user named."""
    return Path(os.path.expanduser(flag)).absolute() / f"tercel-prompts-v{FORMAT_VERSION}"


def make_private(folder: Path) -> None:
    """Create the folder and its parent if need be. Raises `OSError`, also if another user may change either."""
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{path} belongs to another user; name a new folder inside it")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"other users can write to {path}; run `chmod go-w` on it, or name a new folder")
    folder.chmod(0o700)


def check_folder(flag: str) -> None:
    """Raise `LoadError` if --prompt-cache-dir cannot be used. A full disk may have room later, so that is no error."""
    try:
        make_private(locate_folder(flag))
    except FileExistsError as error:
        raise LoadError(f"--prompt-cache-dir: {error.filename} is not a folder") from None
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise LoadError(f"--prompt-cache-dir: {error}") from None
