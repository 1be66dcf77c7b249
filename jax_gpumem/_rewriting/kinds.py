"""Sorts equations by what a kernel's epilogue, and XLA's own fusion, can do with them."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax

from jax_gpumem._core import calls
from jax_gpumem._core.contraction import nominal
from jax_gpumem._core.graph import Program, Step, Value, in_order
from jax_gpumem._core.op import OPS
from jax_gpumem._epilogue import extraction
from jax_gpumem._epilogue.expression import DTYPES
from jax_gpumem._rewriting.stacks import Stacks

_PRODUCTS = ("dot_general", "ragged_dot_general")
# A head has at least this many classes for each feature. An MLP widens by less.
_HEAD_WIDENING = 6
# They move no data.
VIEWS = ("name", "pvary", "reshape", "reshard", "sharding_constraint", "squeeze", "transpose")
# Each user of a stored array can repeat these.
_CHEAP_READS = (*VIEWS, "convert_element_type", "dynamic_slice", "slice")
_FUSIBLE = frozenset(
    name
    for kind in (
        "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum",
        "broadcast_in_dim concatenate dynamic_slice gather iota pad rev slice split stack unstack",
    )
    for name in kind.split()
)


def is_elementwise(equation: Any) -> bool:
    """Whether an epilogue can hold it. A name or a sharding would be lost there."""
    avals = [x.aval for x in (*equation.invars, *equation.outvars)]
    if equation.effects or any(getattr(aval, "dtype", object) not in DTYPES for aval in avals):
        return False
    name = calls.name_of(equation)
    if name in calls.CUSTOM:
        return all(is_elementwise(x) or _spreads_a_scalar(x) for x in contents(equation))
    return name == "stop_gradient" or extraction.is_operation(equation)


def is_inlined(equation: Any) -> bool:
    """A small `jit`, as of an activation or a dense layer. Others stay, and are lowered once."""
    if not is_plain_jit(equation):
        return False
    light = (*VIEWS, "broadcast_in_dim", "reduce_sum")
    rest = [x for x in contents(equation) if not (calls.name_of(x) in light or is_elementwise(x))]
    return len(rest) <= 1 and all(x.primitive.name in _PRODUCTS for x in rest)


def is_opened(equation: Any) -> bool:
    """A call that an early rewrite sees into, since it may hold only a part of a match."""
    # Their rules are their true derivatives, in a tidier form.
    if calls.is_jax_function(equation, "_logsumexp_impl", "_softmax"):
        return True
    if not is_plain_jit(equation) or equation.effects:
        return False
    if _ends_in_a_head(equation):
        return True
    names = [*map(calls.name_of, contents(equation))]
    is_straight = {*names}.isdisjoint((*calls.PLAIN, *calls.CONTROL_FLOW, "shard_map"))
    return is_straight and sum(map(names.count, _PRODUCTS)) <= 1


def is_fusible(equation: Any) -> bool:
    """Whether XLA can merge it with its neighbours, so that what lies between is never stored."""
    name = calls.name_of(equation)
    if name == "jit" or name in calls.CUSTOM:
        return all(map(is_fusible, contents(equation)))
    is_listed = name in _FUSIBLE or name in VIEWS
    return is_listed or is_our_gather(equation) or extraction.is_operation(equation)


def is_our_gather(equation: Any) -> bool:
    return (op := OPS.get(equation.primitive)) is not None and op.is_a_gather(equation.params)


def is_unreduced(step: Step) -> bool:
    """Newer JAX rewrites such values before lowering, by rules private to each primitive."""
    avals = (x.aval for x in (*step.arguments, *step.results))
    return any(isinstance(x, jax.core.ShapedArray) and x.sharding.spec.unreduced for x in avals)


def behind(value: Value, *names: str) -> Value:
    """What it was made from, by any number of steps with these names."""
    while value.name in names:
        value = value.arguments[0]
    return value


def can_precede(values: Iterable[Value], steps: set[Step]) -> bool:
    """Whether they could be computed before those steps, without moving any effect."""
    needed = in_order([x.step for x in values if x.step])
    return not any(x in steps or x.equation.effects for x in needed)


def origin(value: Value) -> Hashable:
    """Equal for the copies that layers make when each converts or reshapes the same input."""
    step = value.step
    if step and step.name in ("convert_element_type", "pvary", "reshape"):
        return value.aval, step.params.get("dimensions"), origin(step.arguments[0])
    return value


class Storage:
    """Which values of a program XLA has to keep in memory."""

    def __init__(
        self,
        program: Program,
        unstored_inputs: set[Value],
        fp8: set[Value],
        stacks: Stacks | None = None,
    ) -> None:
        self.stacks = stacks or Stacks()
        self.fp8 = fp8
        """The values that XLA can multiply as fp8. See `fp8_values`."""
        self.users = program.users()
        self.outputs = set(program.outputs)
        self._unstored_inputs = unstored_inputs

    def is_written(self, value: Value) -> bool:
        """Whether it is there before any user asks for it."""
        value = behind(value, *VIEWS)
        if value.step is None:
            return value not in self._unstored_inputs
        return not is_fusible(value.step.equation)

    def is_sliced_in_place(self, value: Value) -> bool:
        """Whether it is a slice, such as one layer's weights, that a kernel reads with no copy.

        It is not `is_written`. It may be reshaped and then transposed, so the op has to look for
        its operand's memory order.
        """
        if (part := self.stacks.slice_behind(value, self.is_written)) is None:
            return False
        # XLA copies a slice that one of its own kernels reads too.
        readers = self._readers(part)
        return len(readers) == 1 or all(x and x.name in _PRODUCTS for x in readers)

    def is_made_on_demand(self, value: Value) -> bool:
        """Whether XLA would rather compute it within a user than store it."""
        is_shared = False
        while not self.is_written(value):
            is_shared |= self.only_user(value) is None
            if value.step is None or value.step.name not in VIEWS:
                source = behind(value, *_CHEAP_READS)
                is_slice = self.stacks.slice_behind(source, self.is_written) is not None
                return not is_shared or is_slice or self.is_written(source)
            value = value.step.arguments[0]
        return False

    def only_user(self, value: Value) -> Step | None:
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.outputs else None

    def is_demanded(self, value: Value) -> bool:
        """Whether a user can only read it from memory."""
        return value in self.outputs or any(
            self.is_demanded(step.results[0])
            if step.name in VIEWS
            else not is_fusible(step.equation)
            for step in self.users[value]
        )

    def _readers(self, value: Value) -> set[Step | None]:
        """The users of it and of its views. None stands for the program's caller."""
        found: set[Step | None] = {None} if value in self.outputs else set()
        for step in self.users[value]:
            found |= self._readers(step.results[0]) if step.name in VIEWS else {step}
        return found


def contents(equation: Any) -> Iterator[Any]:
    """The equations of a call's body, with those of a `jit` in its place."""
    for inner in calls.body_of(equation).eqns:
        yield from contents(inner) if is_plain_jit(inner) else [inner]


def _ends_in_a_head(equation: Any) -> bool:
    """Whether its last layer is as wide as a vocabulary.

    The loss may then lie outside the call. If it lies within, the call would part its two passes.
    """
    products = (x for x in contents(equation) if x.primitive.name == "dot_general")
    layers = [x for x in products if not x.params["dimension_numbers"][1][0]]
    if not layers:
        return False
    summed, _ = layers[-1].params["dimension_numbers"]
    for operand, axes in zip(layers[-1].invars[::-1], summed[::-1], strict=True):
        shape = [*map(nominal, operand.aval.shape)]
        if (len(shape), len(axes)) == (2, 1):
            return shape[1 - axes[0]] >= _HEAD_WIDENING * shape[axes[0]]
    return False


def _spreads_a_scalar(equation: Any) -> bool:
    return equation.primitive.name == "broadcast_in_dim" and equation.invars[0].aval.ndim == 0


def reduces_last_axis(step: Step) -> bool:
    return tuple(step.params["axes"]) == (step.arguments[0].aval.ndim - 1,)


def is_plain_jit(equation: Any) -> bool:
    """One that does nothing but call its body."""
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        any(isinstance(x, jax.sharding.Sharding) for x in shardings)
        or any((*params["in_layouts"], *params["out_layouts"], *params["donated_invars"]))
        or params["compiler_options_kvs"]
        or params["inline"] is jax.Inline.XLA_LATE
    )
