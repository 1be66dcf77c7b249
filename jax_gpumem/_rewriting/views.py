"""Follows an element through the steps that only move it."""

from jax_gpumem._core.graph import Step
from jax_gpumem._rewriting.indices import Element, Index, reshaped


def is_view(step: Step) -> bool:
    return step.name in ("broadcast_in_dim", "tile", "transpose") or keeps_order(step)


def viewed(element: Element) -> Element | None:
    """The same element of the array that this one views or repeats, if there is one."""
    step, index = element.value.step, element.at
    if step is None or not step.arguments:
        return None
    source, params = step.arguments[0], step.params
    shape = source.aval.shape
    found: Index | None = None
    if keeps_order(step):
        found = reshaped(element.digits, shape)
    elif step.name == "transpose":
        found = tuple(index[params["permutation"].index(axis)] for axis in range(len(shape)))
    elif step.name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], shape, strict=True)
        found = tuple(() if size == 1 else index[axis] for axis, size in pairs)
    elif step.name == "tile":
        copies = [size for pair in zip(params["reps"], shape, strict=True) for size in pair]
        found = (apart := reshaped(element.digits, copies)) and apart[1::2]
    return None if found is None else Element(source, found)


def moved_by(step: Step, element: Element) -> Element | None:
    """Where the step puts that element of its argument, if it does nothing else."""
    found: Index | None = None
    if keeps_order(step):
        found = reshaped(element.digits, step.results[0].aval.shape)
    elif step.name == "transpose":
        found = tuple(element.at[axis] for axis in step.params["permutation"])
    return None if found is None else Element(step.results[0], found)


def keeps_order(step: Step) -> bool:
    """Whether it is a reshape in effect. `einsum` removes an axis of size 1 by summing over it."""
    if step.name == "reshape":
        return step.params["dimensions"] is None
    if step.name in ("broadcast_in_dim", "reduce_sum"):
        is_same_size = step.arguments[0].aval.size == step.results[0].aval.size
        return is_same_size and not is_transposing_broadcast(step)
    return step.name in ("copy", "pvary", "squeeze")


def is_transposing_broadcast(step: Step) -> bool:
    """`lax.broadcast_in_dim` takes its axes in any order."""
    axes = [*step.params.get("broadcast_dimensions", ())]
    return axes != sorted(axes)
