"""The workloads in which each group of rows has its own weights. All are bfloat16."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gpumem as gm
from jax_gpumem._options import Implementation
from jax_gpumem._timing import normal
from jax_gpumem.bench._case import Case, Inputs, Result, forward_and_backward

DTYPE = jnp.dtype(jnp.bfloat16)
SIZE = r"([1-9]\d*)"
_DIRICHLET_CONCENTRATION = 4.0
# PyTorch's weight gradient wants each group to be a multiple of 16 bytes deep.
_BACKWARD_ROW_MULTIPLE = 8
# A backward pass holds several masked copies, and programs are autotuned side by side.
_MAX_MASKED_BYTES = 2**33


@dataclasses.dataclass(frozen=True)
class Ragged(Case):
    """M rows of K features, which `groups` matrices take to N.

    The inputs are the group sizes, their running sums (which PyTorch takes instead), the rows and
    the weights. With `backward` the result's cotangent follows, and both gradients are given too.
    """

    groups: int
    m: int
    n: int
    k: int
    backward: bool = False

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Reads a name in lower case, such as "ragged fwd+bwd g32 32768x2048x2048"."""
        match = re.fullmatch(rf"ragged (fwd\+bwd )?g{SIZE} {SIZE}x{SIZE}x{SIZE}", text)
        if match is None:
            return None
        groups, m, n, k = map(int, match.groups()[1:])
        return cls(groups, m, n, k, backward=bool(match[1]))

    def __str__(self) -> str:
        passes = "fwd+bwd " if self.backward else ""
        return f"ragged {passes}G{self.groups} {self.m}x{self.n}x{self.k}"

    @property
    def sizes(self) -> np.ndarray:
        """The same in every input set."""
        random = np.random.RandomState(0)  # The generator whose sequence NumPy promises to keep.
        shares = random.dirichlet([_DIRICHLET_CONCENTRATION] * self.groups)
        inner_edges = random.multinomial(self.m, shares).cumsum()[:-1]
        multiple = _BACKWARD_ROW_MULTIPLE if self.backward else 1
        rounded = np.minimum((inner_edges / multiple).round() * multiple, self.m)
        return np.diff(rounded, prepend=0, append=self.m).astype(np.int32)

    @property
    def flops(self) -> int:
        return (6 if self.backward else 2) * self.m * self.n * self.k

    @property
    def input_bytes(self) -> int:
        weights = int(np.count_nonzero(self.sizes)) * self.k * self.n
        cotangent = self.m * self.n if self.backward else 0
        return (self.m * self.k + weights + cotangent) * DTYPE.itemsize

    @property
    def result_bytes(self) -> int:
        gradients = (self.m + self.groups * self.n) * self.k if self.backward else 0
        return (self.m * self.n + gradients) * DTYPE.itemsize

    def draw_inputs(self, key: jax.Array) -> Inputs:
        shapes = [(self.m, self.k), (self.groups, self.k, self.n)]
        shapes += [(self.m, self.n)] if self.backward else []
        arrays = map(functools.partial(normal, dtype=DTYPE), jax.random.split(key, 3), shapes)
        sizes = jnp.asarray(self.sizes)
        return sizes, sizes.cumsum(dtype=jnp.int32), *arrays

    def through(self, ragged_dot: Callable[..., jax.Array], *inputs: jax.Array) -> Result:
        """Runs the case on a function that takes the arguments of `lax.ragged_dot`."""
        sizes, _, *arrays = inputs

        def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
            return ragged_dot(x, w, sizes)

        return forward_and_backward(multiply, arrays) if self.backward else multiply(*arrays)

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        ragged_dot = functools.partial(gm.ragged_dot, implementation=implementation)
        return self.through(ragged_dot, *inputs)

    def xla(self, *inputs: jax.Array) -> Result:
        def ragged_dot(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
            width = max(self.k, self.n) if self.backward else self.k
            return in_slices(lambda sizes, x: lax.ragged_dot(x, w, sizes), width, sizes, x)

        return self.through(ragged_dot, *inputs)

    def reference(self, *inputs: jax.Array) -> Result:
        """Pads each group to the largest, for one batched product."""
        sizes = self.sizes
        group = np.repeat(np.arange(self.groups), sizes)
        place = np.concatenate([np.arange(size) for size in sizes])

        def padded_dot(x: jax.Array, w: jax.Array, _: jax.Array) -> jax.Array:
            padded = jnp.zeros((self.groups, sizes.max(), self.k), x.dtype).at[group, place].set(x)
            return (padded @ w)[group, place]

        return self.through(padded_dot, *inputs)

    def torch(self, *tensors: Any) -> Any:
        import torch

        _, ends, x, w, *rest = tensors
        multiply = functools.partial(torch._grouped_mm, offs=ends)
        if not self.backward:
            return multiply(x, w)
        (cotangent,) = rest
        return multiply(x, w), multiply(cotangent, w.mT), multiply(x.mT, cotangent)


def in_slices(
    op: Callable[..., jax.Array], width: int, sizes: jax.Array, *matrices: jax.Array
) -> jax.Array:
    """`op(sizes, *matrices)`, on as many of their rows at a time as XLA has room for.

    XLA expands a ragged product's rows, of up to `width` features, to a masked copy for each group.
    Its work is in proportion to the rows, so slicing adds next to none.
    """
    rows = len(matrices[0])
    masked_bytes = len(sizes) * rows * width * DTYPE.itemsize
    count = 1 << ((masked_bytes - 1) // _MAX_MASKED_BYTES).bit_length()
    if count == 1:
        return op(sizes, *matrices)
    each = -(-rows // count)
    edges = jnp.cumulative_sum(sizes, include_initial=True)
    own_sizes = jnp.diff(jnp.clip(edges - each * jnp.arange(count)[:, None], 0, each))
    slices = (jnp.pad(x, ((0, -rows % count), (0, 0))).reshape(count, each, -1) for x in matrices)
    results = lax.map(lambda operands: op(*operands), (own_sizes, *slices))
    return results.reshape(count * each, -1)[:rows]
