"""Tells whether the compiler would still read the same, mostly without asking it."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from jax_gpumem._cuda.nvrtc import CompileError
from jax_gpumem._ops.user_kernel import translation_unit
from jax_gpumem._ops.user_kernel.translation_unit import TranslationUnit

# File times are coarse, so a file that changed this recently could do so again and keep its time.
_SETTLED_NS = 2 * 10**9


class _Stamp(NamedTuple):
    inode: int
    size: int
    changed_ns: int


class Watch:
    def __init__(self, unit: TranslationUnit, flags: tuple[str, ...], read_at_ns: int) -> None:
        self._program, self._flags, self._digest = unit.program, flags, unit.digest
        self._stamps = _reliable_stamps(unit, read_at_ns)

    def is_unchanged(self) -> bool:
        stamps = self._stamps
        if stamps is not None and all(_stamp(path) == stamp for path, stamp in stamps.items()):
            return True
        now = time.time_ns()
        try:
            with translation_unit.read(self._program, self._flags) as unit:
                if unit.digest != self._digest:
                    return False
        except (CompileError, OSError, ValueError):
            return False  # The next lowering reports it.
        self._stamps = _reliable_stamps(unit, now)
        return True


def _reliable_stamps(unit: TranslationUnit, read_at_ns: int) -> dict[str, _Stamp | None] | None:
    """Stamps that any change to what the compiler reads would alter; None if there are no such."""
    texts = unit.text(""), *(header.text for header in unit.own_headers.values())
    if any("__has_include" in text for text in texts):
        return None  # The compiler does not report where that looked.
    stamps = {path: _stamp(path) for path in (*unit.files, *_shadowing_folders(unit))}
    is_settled = all(x.changed_ns < read_at_ns - _SETTLED_NS for x in stamps.values() if x)
    return stamps if is_settled else None


def _shadowing_folders(unit: TranslationUnit) -> set[str]:
    """The user's folders in which a new file could be found before one that was read."""
    includers = str(unit.program.source.file), *unit.own_headers
    own = {*map(os.path.dirname, includers), *map(str, unit.program.include_dirs)}
    parents = set(map(os.path.dirname, unit.files))
    # An `#include "sub/x.h"` that was found from one folder may have been tried from any other.
    subfolders = {
        Path(parent).relative_to(start)
        for start in (*map(Path, own), *unit.installed_dirs)
        for parent in parents
        if Path(parent).is_relative_to(start)
    }
    return own | {os.path.join(folder, subfolder) for folder in own for subfolder in subfolders}


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_ctime_ns)
