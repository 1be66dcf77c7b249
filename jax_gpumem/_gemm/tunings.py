"""What `autotune` has measured, in one JSON file per card. docs/autotune.md has the format."""

import collections
import dataclasses
import functools
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_gpumem._card import Card
from jax_gpumem._core import card_files
from jax_gpumem._core.card_files import Unusable, as_object, positive
from jax_gpumem._core.tuning import Tuning
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm import config_rules
from jax_gpumem._gemm.config import GemmConfig

# A new field of GemmConfig, or a value that it could not take before, needs a new version.
# Version 2 added `stream_k` and the fine sides. A file that uses neither stays at version 1.
VERSION = 2
# The form of `Product.key`. The groups are the dtypes.
_SHAPE = r"\[(?:\d+(?:,\d+)*)?\]"
_KEY = re.compile(rf"\S*,\S*->\S* (\w+){_SHAPE} (\w+){_SHAPE} -> (\w+) in (\w+)")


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
    ops: Tunings = dataclasses.field(default_factory=dict)
    """All but plain dense products. A config is a dict of fields, which only its op can check."""
    kernels: dict[str, KernelTuning] = dataclasses.field(default_factory=dict)

    def add_to(self, document: dict[str, Any]) -> None:
        for (name, used), tuning in self.products.items():
            document["products"].setdefault(name, {})[used] = _written(tuning, document)
        # A release that does not know these sections keeps them, so they need no new version.
        for (name, used), tuning in self.ops.items():
            document.setdefault("ops", {}).setdefault(name, {})[used] = _written(tuning, document)
        for name, kernel in self.kernels.items():
            document.setdefault("kernels", {})[name] = dataclasses.asdict(kernel)


def _written(tuning: Tuning, document: dict[str, Any]) -> dict[str, Any]:
    """The tuning's record. It raises the document's version if older releases would refuse it."""
    record = dataclasses.asdict(tuning)
    config = record["config"] or {}
    if config.get("stream_k") == 1:
        del config["stream_k"]
    is_fine = (
        config.get("tile_m") in config_rules.FINE_HEIGHTS
        or config.get("tile_n") in config_rules.FINE_WIDTHS
    )
    if "stream_k" in config or is_fine:
        document["version"] = max(document["version"], 2)
    return record


_unsaved: dict[Path, _Records] = {}
_storing = threading.Lock()


def path_for(card: Card) -> Path | None:
    """The card's tuning file; None if only an architecture was named, and no such card is here."""
    return card_files.path_for(card, ".json")


def find(card: Card, product: str, implementation: str) -> Tuning | None:
    key = product, implementation
    return next((x.products[key] for x in _records(card) if key in x.products), None)


def find_kernel(card: Card, call: str) -> KernelTuning | None:
    return next((x.kernels[call] for x in _records(card) if call in x.kernels), None)


def every(card: Card) -> Tunings:
    return dict(collections.ChainMap(*(x.products for x in _records(card))))


def of_ops(card: Card) -> Mapping[tuple[str, str], Tuning]:
    return collections.ChainMap(*(x.ops for x in _records(card)))


def store_op(card: Card, key: str, implementation: str, tuning: Tuning) -> None:
    _store(card, _Records(ops={(key, implementation): Tuning(**dataclasses.asdict(tuning))}))


def store(card: Card, product: str, implementation: str, tuning: Tuning) -> None:
    _store(card, _Records(products={(product, implementation): tuning}))


def store_kernel(card: Card, call: str, tuning: KernelTuning) -> None:
    _store(card, _Records(kernels={call: tuning}))


def _records(card: Card) -> Iterator[_Records]:
    """First those that only this process has, and then those in the card's file."""
    if path := path_for(card):
        yield _unsaved.get(path, _Records())
        yield _load(path, card, card_files.stamp(path))


def _store(card: Card, new: _Records) -> None:
    """Adds to the card's file. If it cannot, it warns, and this process alone has the records."""
    path = path_for(card)
    assert path is not None
    with _storing:
        unsaved = _unsaved.setdefault(path, _Records())
        unsaved.products.update(new.products)
        unsaved.ops.update(new.ops)
        unsaved.kernels.update(new.kernels)
        try:
            empty: dict[str, Any] = {"version": 1, "card": card.name, "products": {}}
            with card_files.editing(path, empty) as document:
                _parse(document, card)
                unsaved.add_to(document)
        except (Unusable, OSError) as fault:
            cause = fault if isinstance(fault, Unusable) else f"cannot be written ({fault})"
            warnings.warn(
                f"The tuning file {path} {cause}. It is left as it is, and only this process will"
                " use the new measurements. JAX_GPUMEM_TUNING_DIR can name another folder.",
                stacklevel=3,
            )
        else:
            del _unsaved[path]


@functools.lru_cache(maxsize=16)
def _load(path: Path, card: Card, _stamp: object) -> _Records:
    """Reads a file, and warns of its faults, once for each `_stamp` that it has."""
    try:
        if (document := card_files.read(path)) is None:
            card_files.warn_of_a_wrong_folder()
            return _Records()
        records = _parse(document, card)
    except Unusable as fault:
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


def _can_name_a_product(key: str) -> bool:
    match = _KEY.fullmatch(key)
    try:
        return match is not None and all(np.dtype(name).name == name for name in match.groups())
    except TypeError:
        return False


def _parse(document: dict[str, Any], card: Card) -> _Records:
    card_files.check_header(document, VERSION, card)
    if not isinstance(products := document.get("products"), dict):
        raise Unusable('is damaged: "products" is not an object')
    if not isinstance(kernels := document.get("kernels", {}), dict):
        raise Unusable('is damaged: "kernels" is not an object')
    if not isinstance(ops := document.get("ops", {}), dict):
        raise Unusable('is damaged: "ops" is not an object')
    parsed = _Records()
    try:
        for key, records in products.items():
            for implementation, record in as_object(records).items():
                tuning = _tuning(as_object(record), implementation)
                parsed.products[key, implementation] = _for_a_product(tuning, implementation, card)
        for key, records in ops.items():
            for implementation, record in as_object(records).items():
                parsed.ops[key, implementation] = _tuning(as_object(record), implementation)
        for key, record in kernels.items():
            parsed.kernels[key] = _kernel_tuning(as_object(record))
    except (TypeError, ValueError, Obstacle) as error:
        raise Unusable(f'is damaged at "{key}": {error}') from None
    return parsed


def _kernel_tuning(record: dict[str, Any]) -> KernelTuning:
    if not isinstance(config := record.get("config"), str):
        raise TypeError(f'"config" must be text, such as "threads=128"; got {config!r}')
    return KernelTuning(config, positive(record, "microseconds"), str(record.get("release")))


def _tuning(record: dict[str, Any], implementation: str) -> Tuning:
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
        return Tuning(None, None, positive(record, "xla_microseconds"), release)
    ours, xla = (positive(record, name) for name in ("microseconds", "xla_microseconds"))
    return Tuning(as_object(record["config"]), ours, xla, release)


def _for_a_product(tuning: Tuning, implementation: str, card: Card) -> Tuning:
    if tuning.config is None:
        return tuning
    config = GemmConfig(**tuning.config)
    config_rules.check(config, card)
    config_rules.check_for_card(config, card)
    if implementation == "pallas":
        config_rules.check_for_pallas(config)
    return dataclasses.replace(tuning, config=config)
