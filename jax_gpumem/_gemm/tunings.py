"""What `autotune` has measured, in one JSON file per card. docs/autotune.md has the format."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_gpumem._card import Card
from jax_gpumem._cuda import cache
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import config_rules
from jax_gpumem._gemm.config import GemmConfig

# A new field of GemmConfig, or a value that it could not take before, needs a new version.
VERSION = 1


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


# By product and implementation.
Tunings = dict[tuple[str, str], Tuning]


class _Unusable(Exception):
    """Its text completes "The tuning file ..."."""


_unsaved: dict[Path, Tunings] = {}
# A file lock need not keep out the other threads of a process, and on NFS does not.
_writing = threading.Lock()


def path_for(card: Card) -> Path | None:
    """None for an architecture that was only named, unless the card that is present has it."""
    if card.name is None:
        present = Card.present()
        if present is None or present.compute_capability != card.compute_capability:
            return None
        card = present
    chosen = os.environ.get("JAX_GPUMEM_TUNING_DIR")
    folder = Path(os.path.expanduser(chosen)) if chosen else cache.directory() / "tuning"
    return folder / f"{_file_stem(str(card.name))}.json"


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
    """Reads, and warns of, each state of a file once."""
    try:
        document = _read(path)
        return {} if document is None else _parse(document, path, card)
    except _Unusable as fault:
        warnings.warn(
            f"The tuning file {path} {fault}. It is ignored, and left as it is.", stacklevel=2
        )
        return {}


def _read(path: Path) -> dict[str, Any] | None:
    try:
        # From bytes, json finds the encoding and skips a byte-order mark.
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _Unusable(f"cannot be read ({error})") from None
    except (ValueError, RecursionError) as error:
        raise _Unusable(f"is damaged: it is not JSON ({error})") from None
    if not isinstance(document, dict):
        raise _Unusable("is damaged: it holds no JSON object")
    return document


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
    release = str(record.get("release"))
    if record.get("config") is None and record.get("microseconds") is None:
        return Tuning(None, None, time("xla_microseconds"), release)
    config = GemmConfig(**_object(record.get("config")))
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
    with open(f"{path}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _replace(path: Path, text: str) -> None:
    """Readers take no lock, so they must see the old file or the whole new one."""
    unfinished = Path(f"{path}.new")
    try:
        with unfinished.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
