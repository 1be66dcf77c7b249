"""A warp's registers in one call. Each is an array of 32 lanes, which is never edited in place."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.lanes import in_every_lane
from jax_gpumem._simulator.ptx import Register

if TYPE_CHECKING:
    from jax_gpumem._simulator.transfers import Transfer


class _Promise(NamedTuple):
    transfer: "Transfer"
    rows: Mapping[Register, int]
    values: np.ndarray


class Registers(dict[Register, np.ndarray]):
    """One that is absent has never been written, or was promised by an asynchronous operation."""

    def __init__(self) -> None:
        self._promises: dict[Register, _Promise] = {}

    def __missing__(self, register: Register) -> np.ndarray:
        if (promise := self._promises.get(register)) is None:
            return in_every_lane(1 if register.dtype == bool else -1, register.dtype)
        if not promise.transfer.is_finished:
            raise Fault(
                f"a use of a register that {promise.transfer.name} is still writing; a wait is"
                " missing",
                other=promise.transfer.describe(),
            )
        self[register] = values = promise.values[promise.rows[register]].view(register.dtype)
        return values

    def promise(
        self, transfer: "Transfer", rows: Mapping[Register, int], values: np.ndarray
    ) -> None:
        """Each register gets its row of `values`, but cannot be read until `transfer` finishes."""
        for register in self.keys() & rows.keys():
            del self[register]
        self._promises |= dict.fromkeys(rows, _Promise(transfer, rows, values))

    def forward(self, source: Register, target: Register) -> bool:
        """Moves a promise, if `source` holds one. ptxas gives both names the same register."""
        promise = None if source in self else self._promises.get(source)
        if promise is None or promise.transfer.is_finished:
            return False
        self.pop(target, None)
        self._promises[target] = promise._replace(rows={target: promise.rows[source]})
        return True

    def peek(self, rows: Mapping[Register, int], dtype: np.dtype) -> np.ndarray:
        """Stacks registers, promised or not, for an operation that queues behind their writer."""
        promises = list(map(self._promises.get, rows))
        first = promises[0]
        is_one_promise = first and first.rows == rows and len(set(map(id, promises))) == 1
        if first and is_one_promise and self.keys().isdisjoint(rows.keys()):
            return first.values.view(dtype)
        stack = [
            self[x] if x in self or promise is None else promise.values[promise.rows[x]]
            for x, promise in zip(rows, promises, strict=True)
        ]
        return np.array([x if x.dtype == dtype else x.view(dtype) for x in stack])
