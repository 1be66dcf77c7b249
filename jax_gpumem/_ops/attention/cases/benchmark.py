"""The benchmark's attention, over whole sequences and over caches. All of it is bfloat16."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import (
    BF16,
    Inputs,
    NotApplicable,
    OneOp,
    Result,
    Table,
    forward_and_backward,
    size,
)
from jax_gpumem._options import Implementation
from jax_gpumem._timing import normal

# `jax.nn` holds several float32 arrays of all the scores, for each of a dispatch's input sets.
_MOST_SCORES_IN_XLA = 2**28
_MOST_SCORES_IN_FLOAT64 = 2**26
_SIZES = f"{size('batch')}x{size('length')} {size('heads')}/{size('key_heads')} {size('head_size')}"


@dataclasses.dataclass(frozen=True)
class _AttentionCase(OneOp):
    batch: int
    length: int
    heads: int
    key_heads: int
    head_size: int

    ops = gm.dot_product_attention, jax.nn.dot_product_attention

    @property
    def sizes(self) -> str:
        return f"{self.batch}x{self.length} {self.heads}/{self.key_heads} {self.head_size}"

    def mistake(self) -> str | None:
        return "has key heads that do not divide its heads" if self.heads % self.key_heads else None

    def cudnn(self, *inputs: jax.Array) -> Result:
        return self.through(functools.partial(self.ops[1], implementation="cudnn"), *inputs)

    def reference(self, *inputs: jax.Array) -> Result:
        return self.through(_head_by_head, *inputs)

    def draw(self, key: jax.Array, queries: int) -> Inputs:
        """Queries, keys, values, and a cotangent of the result."""
        by_query = self.batch, queries, self.heads, self.head_size
        by_key = self.batch, self.length, self.key_heads, self.head_size
        shapes = by_query, by_key, by_key, by_query
        return tuple(map(functools.partial(normal, dtype=BF16), jax.random.split(key, 4), shapes))


@dataclasses.dataclass(frozen=True)
class Attention(_AttentionCase):
    """With `backward`, the last input is the result's cotangent, and gradients are given too."""

    causal: bool = False
    window: int = 0
    """How many keys a query sees, up to its own."""
    backward: bool = False

    usage = "attention fwd[+bwd] BxT <heads>/<key heads> <head size> [causal|window <keys>]"
    pattern = (
        rf"attention fwd(?P<backward>\+bwd)? {_SIZES}"
        rf"((?P<causal> causal)| window {size('window')})?"
    )

    def __str__(self) -> str:
        mask = f" window {self.window}" if self.window else " causal" * self.causal
        return f"attention fwd{'+bwd' * self.backward} {self.sizes}{mask}"

    @property
    def flops(self) -> int:
        """A causal mask halves the work, and the backward pass counts as 2.5 forward ones."""
        seen = min(self.window or self.length, self.length)
        pairs = self.length * seen - seen**2 // 2 * bool(self.causal or self.window)
        return (14 if self.backward else 4) * self.batch * self.heads * pairs * self.head_size

    @property
    def is_xla_a_peer(self) -> bool:
        return self.batch * self.heads * self.length**2 <= _MOST_SCORES_IN_XLA

    @property
    def least_tolerance(self) -> float:
        """A fused backward pass starts from the rounded result, which XLA's does not use."""
        return 2**-6 if self.backward else 2**-8

    def draw_inputs(self, key: jax.Array) -> Inputs:
        return self.draw(key, self.length)[: 3 + self.backward]

    def through(self, op: Callable[..., Any], *inputs: Any) -> Result:
        window = (self.window - 1, 0) if self.window else None
        is_causal = bool(self.causal or self.window)
        attend = functools.partial(op, is_causal=is_causal, local_window_size=window)
        return forward_and_backward(attend, inputs) if self.backward else attend(*inputs)

    def xla(self, *inputs: jax.Array) -> Result:
        """Where `jax.nn` has no room, the same steps in chunks set the tolerance."""
        return super().xla(*inputs) if self.is_xla_a_peer else self.ours("xla", *inputs)

    def tokamax(self, library: Any, *inputs: jax.Array) -> Result:
        attend = functools.partial(library.dot_product_attention, implementation="mosaic")
        return self.through(attend, *inputs)

    def torch_variants(self) -> list[Callable[..., Any]]:
        from torch.nn.attention import SDPBackend

        if self.window:
            raise NotApplicable
        backends = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
        return [functools.partial(self._in_torch, backend) for backend in backends]

    def _in_torch(self, backend: Any, *tensors: Any) -> Any:
        import torch
        from torch.nn.attention import sdpa_kernel

        arrays = [x.transpose(1, 2).detach().requires_grad_(self.backward) for x in tensors[:3]]
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                *arrays, is_causal=self.causal, enable_gqa=self.heads != self.key_heads
            )
        if not self.backward:
            return out.transpose(1, 2)
        gradients = torch.autograd.grad(out, arrays, tensors[3].transpose(1, 2))
        return tuple(x.detach().transpose(1, 2) for x in (out, *gradients))


@dataclasses.dataclass(frozen=True)
class Cached(_AttentionCase):
    """One query for each sequence. The inputs are the queries, the two caches and the lengths.

    With `page_size`, the same caches follow in shuffled pages, with their table, for us alone.
    """

    page_size: int = 0

    usage = "cached BxS <heads>/<key heads> <head size> [pages <size>]"
    pattern = rf"cached {_SIZES}( pages {size('page_size')})?"

    def __str__(self) -> str:
        return f"cached {self.sizes}" + f" pages {self.page_size}" * bool(self.page_size)

    def mistake(self) -> str | None:
        if self.length % (self.page_size or 1):
            return "has a length that is not a whole number of pages"
        return super().mistake()

    @property
    def lengths(self) -> np.ndarray:
        """From half of the cache to all of it. They are the same in every input set."""
        random = np.random.RandomState(0)  # The generator whose sequence NumPy promises to keep.
        return random.randint(-(-self.length // 2), self.length + 1, self.batch).astype(np.int32)

    @property
    def flops(self) -> int:
        return 4 * int(self.lengths.sum()) * self.heads * self.head_size

    @property
    def input_bytes(self) -> int:
        rows = self.batch * self.heads + 2 * int(self.lengths.sum()) * self.key_heads
        return rows * self.head_size * BF16.itemsize

    @property
    def least_tolerance(self) -> float:
        return 2**-10

    def draw_inputs(self, key: jax.Array) -> Inputs:
        query, *caches, _ = self.draw(key, 1)
        inputs = query, *caches, jnp.asarray(self.lengths)
        if not self.page_size:
            return inputs
        table = np.random.RandomState(0).permutation(self.batch * self.length // self.page_size)
        shape = self.key_heads, table.size, self.page_size, self.head_size
        pages = (jnp.moveaxis(x, 2, 0).reshape(shape)[:, np.argsort(table)] for x in caches)
        return *inputs, *pages, jnp.asarray(table.reshape(self.batch, -1), np.int32)

    def through(self, op: Callable[..., Any], *inputs: Any) -> Result:
        return op(*inputs[:3], key_value_seq_lengths=inputs[3])

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        if not self.page_size:
            return super().ours(implementation, *inputs)
        query, _, _, lengths, keys, values, table = inputs
        return gm.paged_attention(
            query, keys, values, lengths, table, implementation=implementation
        )


def _head_by_head(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    is_causal: bool = False,
    local_window_size: tuple[int, int] | None = None,
    key_value_seq_lengths: jax.Array | None = None,
) -> jax.Array:
    """Attention wholly in the inputs' dtype, with only a few heads' scores at a time."""
    (batch, queries, heads, head_size), (_, keys, key_heads, _) = query.shape, key.shape
    lengths = jnp.full(batch, keys) if key_value_seq_lengths is None else key_value_seq_lengths

    @jax.checkpoint
    def of_one_group(arrays: Inputs) -> jax.Array:
        q, k, v, length = arrays
        i, j = jnp.arange(queries)[:, None], jnp.arange(keys)[None]
        is_seen = j < (i + 1 if is_causal else length)
        if local_window_size:
            is_seen &= i - j <= local_window_size[0]
        return jax.nn.softmax(jnp.where(is_seen, q @ k.T / head_size**0.5, -jnp.inf)) @ v

    q, k, v = (x.swapaxes(1, 2) for x in (query, key, value))
    count, group = batch * key_heads, heads // key_heads
    groups = q.reshape(count, group, queries, head_size), *(lax.collapse(x, 0, 2) for x in (k, v))
    at_once = min(count, max(1, _MOST_SCORES_IN_FLOAT64 // (group * queries * keys)))
    out = lax.map(of_one_group, (*groups, lengths.repeat(key_heads)), batch_size=at_once)
    return out.reshape(q.shape).swapaxes(1, 2)


_MODELS = [
    Attention(16, 1024, 12, 12, 64, causal=True),
    Attention(128, 196, 12, 12, 64),
    Attention(2, 8192, 32, 8, 128, causal=True),
    Attention(4, 4096, 8, 4, 256, causal=True),
]
TABLES = {
    "attention": Table(*_MODELS, rank=45),
    "attention_backward": Table(
        *(dataclasses.replace(x, backward=True) for x in _MODELS),
        Attention(2, 8192, 32, 8, 128, window=1024, backward=True),
        rank=46,
    ),
    "cached": Table(
        Cached(1, 8192, 32, 8, 128),
        Cached(32, 4096, 32, 8, 128),
        Cached(128, 1024, 64, 8, 64),
        rank=47,
    ),
}
