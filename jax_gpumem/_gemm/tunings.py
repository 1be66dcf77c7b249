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


@dataclasses.dataclass(frozen=True)
class KernelTuning:
    """The fastest config of a user's `tunable` function, for one kind of call."""

    config: str
    microseconds: float
    release: str

    def __str__(self) -> str:
        return f"autotune measured {self.microseconds:.1f} us, with {self.config}"


# The keys are a product's key and an implementation.
Tunings = dict[tuple[str, str], Tuning]


@dataclasses.dataclass(frozen=True)
class _Records:
    products: Tunings = dataclasses.field(default_factory=dict)
    kernels: dict[str, KernelTuning] = dataclasses.field(default_factory=dict)

    def add_to(self, document: dict[str, Any]) -> None:
        for (name, used), tuning in self.products.items():
            document["products"].setdefault(name, {})[used] = dataclasses.asdict(tuning)
        # A release that does not know this section keeps it, so it needs no new version.
        for name, kernel in self.kernels.items():
            document.setdefault("kernels", {})[name] = dataclasses.asdict(kernel)


class _Unusable(Exception):
    """Its text completes "The tuning file ..."."""


_unsaved: dict[Path, _Records] = {}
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
    key = product, implementation
    return next((x.products[key] for x in _records(card) if key in x.products), None)


def find_kernel(card: Card, call: str) -> KernelTuning | None:
    return next((x.kernels[call] for x in _records(card) if call in x.kernels), None)


def every(card: Card) -> Tunings:
    return dict(collections.ChainMap(*(x.products for x in _records(card))))


def store(card: Card, product: str, implementation: str, tuning: Tuning) -> None:
    _store(card, _Records(products={(product, implementation): tuning}))


def store_kernel(card: Card, call: str, tuning: KernelTuning) -> None:
    _store(card, _Records(kernels={call: tuning}))


def _records(card: Card) -> Iterator[_Records]:
    """First those that only this process has, and then those in the card's file."""
    if path := path_for(card):
        yield _unsaved.get(path, _Records())
        yield _load(path, card, _fingerprint(path))


def _store(card: Card, new: _Records) -> None:
    """Adds to the card's file. If it cannot, it warns, and this process alone has the records."""
    path = path_for(card)
    assert path is not None
    with _writing:
        unsaved = _unsaved.setdefault(path, _Records())
        unsaved.products.update(new.products)
        unsaved.kernels.update(new.kernels)
        try:
            # A link is followed, so that it is the shared file that is locked and replaced.
            with _locked(real := Path(os.path.realpath(path))):
                document = _read(real)
                if document is None:
                    document = {"version": VERSION, "card": card.name, "products": {}}
                _parse(document, path, card)
                unsaved.add_to(document)
                _replace(real, json.dumps(document, indent=2, ensure_ascii=False) + "\n")
        except (_Unusable, OSError) as fault:
            cause = fault if isinstance(fault, _Unusable) else f"cannot be written ({fault})"
            warnings.warn(
                f"The tuning file {path} {cause}. It is left as it is, and only this process will"
                " use the new measurements. JAX_GPUMEM_TUNING_DIR can name another folder.",
                stacklevel=3,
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
def _load(path: Path, card: Card, _fingerprint: object) -> _Records:
    """Reads a file, and warns of its faults, once for each `_fingerprint` that it has."""
    try:
        if (document := _read(path)) is None:
            _warn_of_a_wrong_folder()
            return _Records()
        records = _parse(document, path, card)
    except _Unusable as fault:
        warnings.warn(
            f"The tuning file {path} {fault}. It is ignored, and left as it is.", stacklevel=2
        )
        return _Records()
    if misspelt := [key for key in document["products"] if not _can_name_a_product(key)]:
        warnings.warn(
            f"The tuning file {path} has keys that no product can match:"
            f" {', '.join(map(repr, misspelt))}. A key is spelt like"
            " 'ab,bc->ac bfloat16[16,64] bfloat16[64,8] -> float32 in bfloat16'.",
            stacklevel=2,
        )
    return records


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


def _parse(document: dict[str, Any], path: Path, card: Card) -> _Records:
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
    if not isinstance(kernels := document.get("kernels", {}), dict):
        raise _Unusable('is damaged: "kernels" is not an object')
    parsed = _Records()
    try:
        for key, records in products.items():
            for implementation, record in _object(records).items():
                parsed.products[key, implementation] = _tuning(
                    _object(record), implementation, card
                )
        for key, record in kernels.items():
            parsed.kernels[key] = _kernel_tuning(_object(record))
    except (TypeError, ValueError, Obstacle) as error:
        raise _Unusable(f'is damaged at "{key}": {error}') from None
    return parsed


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"expected an object; got {value!r}")
    return value


def _time(record: dict[str, Any], name: str) -> float:
    value: Any = record.get(name)
    if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
        raise ValueError(f'"{name}" must be a positive number; got {value!r}')
    return float(value)


def _kernel_tuning(record: dict[str, Any]) -> KernelTuning:
    if not isinstance(config := record.get("config"), str):
        raise TypeError(f'"config" must be text, such as "threads=128"; got {config!r}')
    return KernelTuning(config, _time(record, "microseconds"), str(record.get("release")))


def _tuning(record: dict[str, Any], implementation: str, card: Card) -> Tuning:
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
        return Tuning(None, None, _time(record, "xla_microseconds"), release)
    config = GemmConfig(**_object(record["config"]))
    config_rules.check(config, card)
    config_rules.check_for_card(config, card)
    if implementation == "pallas":
        config_rules.check_for_pallas(config)
    return Tuning(config, _time(record, "microseconds"), _time(record, "xla_microseconds"), release)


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
