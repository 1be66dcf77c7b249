"""What `autotune` has measured, in one JSON file per card. docs/autotune.md has the format."""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._cuda import cache
from jax_gpumem._errors import Obstacle
from jax_gpumem._file_access import copy_access
from jax_gpumem._gemm import config_rules
from jax_gpumem._gemm.config import GemmConfig

# A new field of GemmConfig, or a value that it could not take before, needs a new version.
VERSION = 1
# The form of `Product.key`. The groups are the dtypes.
_SHAPE = r"\[(?:\d+(?:,\d+)*)?\]"
_KEY = re.compile(rf"\S*,\S*->\S* (\w+){_SHAPE} (\w+){_SHAPE} -> (\w+) in (\w+)")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The fastest config of one implementation for one product, if any gave the right values."""

    config: GemmConfig | None
    microseconds: float | None
    xla_microseconds: float
    release: str

    @property
    def beats_xla(self) -> bool:
        return self.microseconds is not None and self.microseconds < self.xla_microseconds

    def __str__(self) -> str:
        if self.microseconds is None:
            return "autotune found no config of the kernel that works"
        return (
            f"autotune measured {self.microseconds:.1f} us for the kernel and"
            f" {self.xla_microseconds:.1f} us for XLA"
        )


# The keys are a product's key and an implementation.
Tunings = dict[tuple[str, str], Tuning]


class _Unusable(Exception):
    """Its text completes "The tuning file ..."."""


_unsaved: dict[Path, Tunings] = {}
# A file lock need not keep out the other threads of a process, and on NFS does not.
_writing = threading.Lock()


def path_for(card: Card) -> Path | None:
    """The card's tuning file; None if only an architecture was named, and no such card is here."""
    if card.name is None:
        present = Card.present()
        if present is None or present.compute_capability != card.compute_capability:
            return None
        card = present
    folder = _chosen_folder() or cache.directory() / "tuning"
    return folder / f"{_file_stem(str(card.name))}.json"


def make_chosen_folder() -> None:
    """Makes JAX_GPUMEM_TUNING_DIR before `autotune` fills it, lest it be reported as misspelt."""
    if folder := _chosen_folder():
        # Reading and storing report the cause.
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)


def find(card: Card, product: str, implementation: str) -> Tuning | None:
    if (path := path_for(card)) is None:
        return None
    key = product, implementation
    return _unsaved.get(path, {}).get(key) or _load(path, card, _fingerprint(path)).get(key)


def every(card: Card) -> Tunings:
    if (path := path_for(card)) is None:
        return {}
    return _load(path, card, _fingerprint(path)) | _unsaved.get(path, {})


def store(card: Card, product: str, implementation: str, tuning: Tuning) -> None:
    """Adds to the card's file. If it cannot, it warns, and this process alone has the tuning."""
    path = path_for(card)
    assert path is not None
    with _writing:
        unsaved = _unsaved.setdefault(path, {})
        unsaved[product, implementation] = tuning
        try:
            # A link is followed, so that it is the shared file that is locked and replaced.
            with _locked(real := Path(os.path.realpath(path))):
                document = _read(real)
                if document is None:
                    document = {"version": VERSION, "card": card.name, "products": {}}
                _parse(document, path, card)
                for (name, used), record in unsaved.items():
                    document["products"].setdefault(name, {})[used] = dataclasses.asdict(record)
                _replace(real, json.dumps(document, indent=2, ensure_ascii=False) + "\n")
        except (_Unusable, OSError) as fault:
            cause = fault if isinstance(fault, _Unusable) else f"cannot be written ({fault})"
            warnings.warn(
                f"The tuning file {path} {cause}. It is left as it is, and only this process will"
                " use the new measurements. JAX_GPUMEM_TUNING_DIR can name another folder.",
                stacklevel=2,
            )
        else:
            del _unsaved[path]


def _chosen_folder() -> Path | None:
    chosen = os.environ.get("JAX_GPUMEM_TUNING_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else None


def _file_stem(card_name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", card_name)


def _fingerprint(path: Path) -> object:
    try:
        status = path.stat()
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_mtime_ns, status.st_size


@functools.lru_cache(maxsize=16)
def _load(path: Path, card: Card, _fingerprint: object) -> Tunings:
    """Reads a file, and warns of its faults, once for each `_fingerprint` that it has."""
    try:
        if (document := _read(path)) is None:
            _warn_of_a_wrong_folder()
            return {}
        tunings = _parse(document, path, card)
    except _Unusable as fault:
        warnings.warn(
            f"The tuning file {path} {fault}. It is ignored, and left as it is.", stacklevel=2
        )
        return {}
    if misspelt := [key for key in document["products"] if not _can_name_a_product(key)]:
        warnings.warn(
            f"The tuning file {path} has keys that no product can match:"
            f" {', '.join(map(repr, misspelt))}. A key is spelt like"
            " 'ab,bc->ac bfloat16[16,64] bfloat16[64,8] -> float32 in bfloat16'.",
            stacklevel=2,
        )
    return tunings


def _warn_of_a_wrong_folder() -> None:
    folder = _chosen_folder()
    if folder is None or folder.is_dir():
        return
    if folder.exists():
        cause = "is a file. Set it to the folder that holds the tuning files"
    else:
        cause = "does not exist. Check its spelling, or call autotune to make it"
    warnings.warn(
        f"No tunings are read, because JAX_GPUMEM_TUNING_DIR is {folder}, which {cause}.",
        stacklevel=2,
    )


def _can_name_a_product(key: str) -> bool:
    match = _KEY.fullmatch(key)
    try:
        return match is not None and all(np.dtype(name).name == name for name in match.groups())
    except TypeError:
        return False


def _read(path: Path) -> dict[str, Any] | None:
    try:
        # From bytes, json finds the encoding and skips a byte-order mark.
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _Unusable(f"cannot be read ({error})") from None
    except (ValueError, RecursionError) as error:
        raise _Unusable(f"is damaged: it is not JSON ({error})") from None
    if not isinstance(document, dict):
        raise _Unusable("is damaged: it holds no JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Merging two files by hand can repeat a key, and json would silently keep the last."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise _Unusable(f'is damaged: one object has "{key}" {count} times; keep one of them')
    return dict(pairs)


def _parse(document: dict[str, Any], path: Path, card: Card) -> Tunings:
    version, name, products = (document.get(key) for key in ("version", "card", "products"))
    if type(version) is not int or version < 1:
        raise _Unusable(f'is damaged: "version" is {version!r}')
    if version > VERSION:
        raise _Unusable(
            f"has format version {version}, and this release reads up to {VERSION}: upgrade"
            " jax_gpumem to use it"
        )
    if not isinstance(name, str) or _file_stem(name) != path.stem:
        raise _Unusable(f"is for another card, {name!r}")
    if not isinstance(products, dict):
        raise _Unusable('is damaged: "products" is not an object')
    tunings = {}
    for product, records in products.items():
        try:
            for implementation, record in _object(records).items():
                tunings[product, implementation] = _tuning(_object(record), implementation, card)
        except (TypeError, ValueError, Obstacle) as error:
            raise _Unusable(f'is damaged at "{product}": {error}') from None
    return tunings


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"expected an object; got {value!r}")
    return value


def _tuning(record: dict[str, Any], implementation: str, card: Card) -> Tuning:
    def time(name: str) -> float:
        value: Any = record.get(name)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise ValueError(f'"{name}" must be a positive number; got {value!r}')
        return float(value)

    if implementation not in ("cuda", "pallas"):
        raise ValueError(f'an implementation is "cuda" or "pallas"; got {implementation!r}')
    for name in "config", "microseconds":
        if name not in record:
            raise ValueError(f'"{name}" is missing')
    for field in dataclasses.fields(GemmConfig):
        if field.name in record:
            raise ValueError(f'"{field.name}" belongs inside "config"')
    release = str(record.get("release"))
    if record["config"] is None and record["microseconds"] is None:
        return Tuning(None, None, time("xla_microseconds"), release)
    config = GemmConfig(**_object(record["config"]))
    config_rules.check(config, card)
    config_rules.check_for_card(config, card)
    if implementation == "pallas":
        config_rules.check_for_pallas(config)
    return Tuning(config, time("microseconds"), time("xla_microseconds"), release)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    import fcntl  # Late: Windows lacks it, but has no CUDA in JAX either.

    path.parent.mkdir(parents=True, exist_ok=True)
    # The system drops the lock if its holder dies.
    with _open_lock(Path(f"{path}.lock")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _open_lock(path: Path) -> BinaryIO:
    try:
        return path.open("ab")
    except PermissionError:
        if not path.exists():
            raise
        # It is another user's. Only NFS insists that a file be open for writing to be locked.
        return path.open("rb")


def _replace(path: Path, text: str) -> None:
    """Readers take no lock, so they must see the old file or the whole new one."""
    unfinished = Path(f"{path}.new")
    unfinished.unlink(missing_ok=True)  # A writer that died may have left it, as another user.
    try:
        with unfinished.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            copy_access(path, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
