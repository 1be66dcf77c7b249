"""Keeps a file that several users share open to all of them when one of them replaces it."""

import contextlib
import os
import shutil
from pathlib import Path


def copy_access(old: Path, new: Path) -> None:
    """Gives `new` the mode of `old`, and its group if this user is in that group."""
    with contextlib.suppress(OSError):
        os.chown(new, -1, old.stat().st_gid)
    shutil.copymode(old, new)
