"""The benchmark's whole mixture-of-experts layer, in bfloat16."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import BF16, MNK, Case, Inputs, Result, forward_and_backward, size
from jax_gpumem._options import Implementation
from jax_gpumem._timing import normal

# Far more than float32 rounding moves a logit.
_LEAST_LOGIT_GAP = 1e-3
# A backward pass holds several masked copies, and programs are autotuned side by side.
_MAX_MASKED_BYTES = 2**33


@dataclasses.dataclass(frozen=True)
class Experts(Case):
    """M tokens of K features, each sent to its `top` SwiGLU experts of width N.

    The inputs are the tokens, the router, three stacks of weights and the output's cotangent. It
    gives the output and each gradient.
    """

    experts: int
    top: int
    m: int
    n: int
    k: int

    usage = "experts G<experts> top<chosen> MxNxK"
    pattern = f"experts g{size('experts')} top{size('top')} {MNK}"

    def mistake(self) -> str | None:
        return "sends a token to more experts than there are" if self.top > self.experts else None

    def __str__(self) -> str:
        return f"experts G{self.experts} top{self.top} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 6 * self.m * self.k * (self.experts + 3 * self.top * self.n)

    @property
    def input_bytes(self) -> int:
        """Counts the weights of only as many experts as are expected to get a token."""
        idle_share = (1 - self.top / self.experts) ** self.m
        busy_experts = round(self.experts * (1 - idle_share))
        return (2 * self.m + self.experts + 3 * busy_experts * self.n) * self.k * BF16.itemsize

    def draw_inputs(self, key: jax.Array) -> Inputs:
        """Tokens near a tie are passed over, since each precision might break it its own way."""
        x_key, cotangent_key, *keys = jax.random.split(key, 6)
        up, down = (self.experts, self.k, self.n), (self.experts, self.n, self.k)
        router, *weights = (
            (normal(own, shape, jnp.float32) * shape[-2] ** -0.5).astype(BF16)
            for own, shape in zip(keys, ((self.k, self.experts), up, up, down), strict=True)
        )
        candidates = normal(x_key, (2 * self.m, self.k), BF16)
        # Without the barrier, XLA might take the logits of the values before their rounding.
        logits = _logits(*lax.optimization_barrier((candidates, router)))
        last_chosen = lax.top_k(logits, self.top)[0][:, -1:]
        near_tie = (logits > last_chosen - _LEAST_LOGIT_GAP).sum(axis=1) > self.top
        x = candidates[jnp.argsort(near_tie)[: self.m]]
        return x, router, *weights, normal(cotangent_key, x.shape, BF16)

    def _routed(self, experts: Callable[..., jax.Array], inputs: Inputs) -> Result:
        """`experts` gets each row's token and log share, with the rows in their experts' order."""

        def layer(x: jax.Array, router: jax.Array, *weights: jax.Array) -> jax.Array:
            logits, chosen = lax.top_k(_logits(x, router), self.top)
            order = jnp.argsort(chosen.ravel(), stable=True)
            log_share = jax.nn.log_softmax(logits).reshape(-1, 1)[order]
            sizes = (chosen.reshape(-1, 1) == jnp.arange(self.experts)).sum(axis=0)
            return experts(x, order // self.top, log_share, sizes, *weights)

        # The cotangent waits for the output, as in training, so that XLA cannot merge the passes.
        output, pull_back = jax.vjp(layer, *inputs[:-1])
        output, cotangent = lax.optimization_barrier((output, inputs[-1]))
        return output, *pull_back(cotangent)

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        def experts(*arrays: jax.Array) -> jax.Array:
            x, token, log_share, sizes, w_gate, w_up, w_down = arrays
            hidden = gm.gated_ragged_dot(
                *(x, w_gate, w_up, sizes),
                activation=lambda gate: jax.nn.silu(gate) * jnp.exp(log_share),
                lhs_indices=token,
                implementation=implementation,
            )
            return gm.summed_ragged_dot(
                hidden, w_down, sizes, token, self.m, implementation=implementation
            )

        return self._routed(experts, inputs)

    def unfused(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        def experts(*arrays: jax.Array) -> jax.Array:
            x, token, log_share, sizes, *weights = arrays
            ragged_dot = functools.partial(gm.ragged_dot, implementation=implementation)
            rows = gm.take(x, token, axis=0, implementation=implementation)
            rows = _swiglu(ragged_dot, weights, sizes, rows, jnp.exp(log_share))
            return gm.segment_sum(rows, token, self.m, implementation=implementation)

        return self._routed(experts, inputs)

    def xla(self, *inputs: jax.Array) -> Result:
        def experts(*arrays: jax.Array) -> jax.Array:
            x, token, log_share, sizes, *weights = arrays
            swiglu = functools.partial(_swiglu, lax.ragged_dot, weights)
            rows = in_slices(swiglu, max(self.k, self.n), sizes, x[token], jnp.exp(log_share))
            return jax.ops.segment_sum(rows, token, self.m)

        return self._routed(experts, inputs)

    def reference(self, *inputs: jax.Array) -> Result:
        """Each expert in turn takes every token, with a share of zero where it was not chosen."""

        def layer(x: jax.Array, router: jax.Array, *weights: jax.Array) -> jax.Array:
            @jax.checkpoint
            def add_expert(total: jax.Array, expert: Inputs) -> tuple[jax.Array, None]:
                share, w_gate, w_up, w_down = expert
                hidden = jax.nn.silu(x @ w_gate) * (x @ w_up)
                return total + (hidden * share[:, None]) @ w_down, None

            logits = x @ router
            shares = jax.nn.softmax(logits, where=logits >= logits.sort()[:, -self.top, None])
            return lax.scan(add_expert, jnp.zeros_like(x), (shares.T, *weights))[0]

        return forward_and_backward(layer, inputs)


def _logits(x: jax.Array, router: jax.Array) -> jax.Array:
    return jnp.matmul(x, router, preferred_element_type=jnp.float32)


def _swiglu(
    ragged_dot: Callable[..., jax.Array],
    weights: Sequence[jax.Array],
    sizes: jax.Array,
    rows: jax.Array,
    share: jax.Array,
) -> jax.Array:
    w_gate, w_up, w_down = weights
    hidden = jax.nn.silu(ragged_dot(rows, w_gate, sizes)) * ragged_dot(rows, w_up, sizes) * share
    return ragged_dot(hidden.astype(rows.dtype), w_down, sizes)


def in_slices(
    op: Callable[..., jax.Array], width: int, sizes: jax.Array, *matrices: jax.Array
) -> jax.Array:
    """`op(sizes, *matrices)`, on as many of their rows at a time as XLA has room for.

    XLA expands a ragged product's rows, of up to `width` features, to a masked copy for each group.
    Its work is in proportion to the rows, so slicing adds next to none.
    """
    rows = len(matrices[0])
    masked_bytes = len(sizes) * rows * width * BF16.itemsize
    count = 1 << ((masked_bytes - 1) // _MAX_MASKED_BYTES).bit_length()
    if count == 1:
        return op(sizes, *matrices)
    each = -(-rows // count)
    edges = jnp.cumulative_sum(sizes, include_initial=True)
    own_sizes = jnp.diff(jnp.clip(edges - each * jnp.arange(count)[:, None], 0, each))
    slices = (jnp.pad(x, ((0, -rows % count), (0, 0))).reshape(count, each, -1) for x in matrices)
    results = lax.map(lambda operands: op(*operands), (own_sizes, *slices))
    return results.reshape(count * each, -1)[:rows]
