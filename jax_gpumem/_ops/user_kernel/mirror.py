"""Shows NVRTC a user's folders with plain copies in place of their headers.

NVRTC rejects a byte-order mark, and cannot be handed the text of a file that it finds by searching.
So it searches a mirror of the file system, in which everything but those copies is a link.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from jax_gpumem._ops.user_kernel.files import Source


def is_needed_for(header: Source) -> bool:
    return header.file.read_bytes() != header.text.encode()


def create(root: str, headers: Collection[Source], searched: Iterable[Path]) -> None:
    """Afterwards, `root` followed by an absolute path is that path's place in the mirror."""
    copies = {header.file.resolve(): header for header in headers}
    # `..` would leave the mirror from a folder that is only a link, so those on the way are real.
    passed = {x.resolve() for header in headers for x in header.file.parents}.union(searched)
    folders = passed.union(*(path.parents for path in (*passed, *copies)))
    for folder in folders:
        os.makedirs(f"{root}{folder}", exist_ok=True)
    for file, header in copies.items():
        Path(f"{root}{file}").write_text(header.with_origin(), encoding="utf-8")
    for folder in folders:
        # A folder above the user's own, such as /home, may not be theirs to list.
        with contextlib.suppress(PermissionError):
            for entry in set(folder.iterdir()).difference(folders, copies):
                target = f"{root}{os.path.realpath(entry)}" if entry.is_symlink() else entry
                os.symlink(target, f"{root}{entry}")


def redirections(root: str, paths: Iterable[str]) -> list[tuple[str, str]]:
    """Headers for NVRTC's memory that lead an `#include` of an absolute path into the mirror."""
    return [(path, f'#include "{root}{path}"\n') for path in paths]
