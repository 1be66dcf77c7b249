"""Lets a function change flax NNX objects that are its arguments, though it runs in a new trace."""

import sys
from collections.abc import Callable
from typing import Any

import jax


def call_with_state(
    call: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`call(function, *args, **kwargs)`. The function may be a module, or a method of one."""
    nnx = sys.modules.get("flax.nnx")  # Whoever has such objects has imported it.
    if nnx is None:
        return call(function, *args, **kwargs)

    def is_stateful(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    owner = getattr(function, "__self__", None)
    if is_stateful(owner):
        function, args = function.__func__, (owner, *args)
    leaves, structure = jax.tree.flatten(({"function": function}, args, kwargs), is_stateful)
    objects = list(filter(is_stateful, leaves))
    if not objects:
        return call(function, *args, **kwargs)
    graph, state = nnx.split(objects)
    before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(state)}

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(graph, state, copy=True)
        each = iter(copies)
        merged = [next(each) if is_stateful(x) else x for x in leaves]
        callee, args, kwargs = jax.tree.unflatten(structure, merged)
        result = callee["function"](*args, **kwargs)
        # Only what changed, since the rest may belong to an outer trace, which forbids updates.
        after = nnx.to_flat_state(nnx.state(copies))
        return result, {path: x for path, x in after if _differs(x, before.get(path))}

    result, changed = call(on_copies)
    nnx.update(objects, nnx.from_flat_state(changed))
    return result


def _differs(variable: Any, old_leaves: list[Any] | None) -> bool:
    return old_leaves is None or [*map(id, jax.tree.leaves(variable))] != [*map(id, old_leaves)]
