"""The disk cache of compiled kernels. A fault in it costs a compilation, never a result."""

import contextlib
import hashlib
import os
import re
import secrets
import time
import warnings
from pathlib import Path

from jax_gpumem._file_access import copy_access

MAX_ENTRIES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The folder is the user's choice and may hold other things.
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel")
_UNFINISHED = re.compile(rf"{_ENTRY.pattern}\.\w+")
# A write takes milliseconds, but the clocks of hosts that share the folder may differ.
_ABANDONED_SECONDS = 3600
_unwritable: set[Path] = set()


def directory() -> Path:
    if chosen := os.environ.get("JAX_GPUMEM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jax_gpumem")


def load(key: str) -> bytes | None:
    """What is stored under `key`, a SHA-256 in hex; None if there is none or it is damaged."""
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, content):
        return None
    with contextlib.suppress(OSError):
        _mark_as_used(path, entry)
    return content


def store(key: str, content: bytes) -> None:
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_writes(path.parent)  # First, since they may be what fills the disk.
        _write_atomically(path, _checksum(key, content) + content)
        _evict_least_recently_used(path.parent)
    except OSError as error:
        if path.parent not in _unwritable:
            _unwritable.add(path.parent)
            warnings.warn(
                f"jax_gpumem cannot write to its kernel cache in {path.parent} ({error}), so every"
                " process will compile again. Set JAX_GPUMEM_CACHE_DIR to a writable folder.",
                stacklevel=2,
            )


def _path(key: str) -> Path:
    return directory() / f"{key}.kernel"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _mark_as_used(path: Path, entry: bytes) -> None:
    try:
        os.utime(path)
    except PermissionError:
        # Only those who may write to a file can touch it, but a shared folder lets us replace it.
        _write_atomically(path, entry, keep_access=True)


def _write_atomically(path: Path, data: bytes, *, keep_access: bool = False) -> None:
    # The tempfile module would make the file private, whatever the umask.
    unfinished = Path(f"{path}.{secrets.token_hex(8)}")
    try:
        with unfinished.open("xb") as file:
            file.write(data)
        if keep_access:
            copy_access(path, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _remove_abandoned_writes(folder: Path) -> None:
    for file in _files(folder, _UNFINISHED):
        if _last_use(file) < time.time() - _ABANDONED_SECONDS:
            _remove(file)


def _evict_least_recently_used(folder: Path) -> None:
    entries = _files(folder, _ENTRY)
    if len(entries) > MAX_ENTRIES:
        for entry in sorted(entries, key=_last_use)[:-MAX_ENTRIES]:
            _remove(entry)


def _files(folder: Path, names: re.Pattern[str]) -> list[Path]:
    return [folder / name for name in os.listdir(folder) if names.fullmatch(name)]


def _last_use(file: Path) -> float:
    try:
        return file.lstat().st_mtime
    except FileNotFoundError:
        return 0


def _remove(file: Path) -> None:
    # Another process may have been first, or the file may be another user's.
    with contextlib.suppress(OSError):
        file.unlink()
