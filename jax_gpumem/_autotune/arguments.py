"""The arguments of a user's function: its arrays, and the rest, which is fixed while tracing."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem import _timing
from jax_gpumem._errors import Obstacle

_ARRAY_TYPES = jax.Array, np.ndarray, jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True, eq=False)
class Arguments:
    positional: tuple[Any, ...]
    keywords: Mapping[str, Any]

    def arrays(self) -> list[Any]:
        return [x for x in jax.tree.leaves(self._tree) if isinstance(x, _ARRAY_TYPES)]

    def with_arrays(self, arrays: Sequence[Any]) -> "Arguments":
        rest = iter(arrays)
        return Arguments(
            *jax.tree.map(lambda x: next(rest) if isinstance(x, _ARRAY_TYPES) else x, self._tree)
        )

    def abstract(self) -> "Arguments":
        return self.with_arrays([jax.ShapeDtypeStruct(x.shape, _dtype(x)) for x in self.arrays()])

    def check_untraced(self) -> None:
        if any(isinstance(x, jax.core.Tracer) for x in self.arrays()):
            raise TypeError("nothing can be timed or tuned under jax.jit or another transformation")

    def values(self) -> list[jax.Array]:
        """The arrays, with random floats in place of each `jax.ShapeDtypeStruct`."""
        return [_value(x, seed) for seed, x in enumerate(self.arrays())]

    def as_function_of_arrays(self, fn: Callable[..., Any], /, **more: Any) -> Callable[..., Any]:
        def call(*arrays: jax.Array) -> Any:
            filled = self.with_arrays(arrays)
            return fn(*filled.positional, **filled.keywords, **more)

        return call

    def __str__(self) -> str:
        """Like `float32[8,128], 2, axis=1`. It is the same in every process."""

        def spelt(argument: Any) -> str:
            leaves = jax.tree.leaves(argument, is_leaf=lambda x: x is None)
            return " ".join(map(spelling, leaves))

        named = (f"{name}={spelt(value)}" for name, value in sorted(self.keywords.items()))
        return ", ".join([*map(spelt, self.positional), *named])

    @property
    def _tree(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.positional, dict(self.keywords)


def spelling(value: Any) -> str:
    if isinstance(value, _ARRAY_TYPES):
        return f"{_dtype(value)}[{','.join(map(str, value.shape))}]"
    # The repr of a function has its address, and jnp.float32 is to match np.dtype("float32").
    return getattr(value, "__name__", None) or str(value)


def _dtype(array: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)


def _value(array: Any, seed: int) -> jax.Array:
    if not isinstance(array, jax.ShapeDtypeStruct):
        return jnp.asarray(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise Obstacle(
            f"an argument is {spelling(array)}, and random values could be indices or sizes that"
            " are out of range, so it must be measured with a real array"
        )
    return _timing.normal(jax.random.key(seed), array.shape, _dtype(array))
