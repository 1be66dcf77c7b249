"""Attentions for the CUDA kernels to run, with tilings of a test's choosing, and their checks."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._ops.attention.cuda import planner
from jax_gpumem._ops.attention.cuda.backward import BackwardKernels
from jax_gpumem._ops.attention.cuda.forward import ForwardKernel
from jax_gpumem._ops.attention.problem import TOKENS_FIRST, Pages, Problem
from jax_gpumem._ops.attention.scoring import Scoring
from tests.helpers import on_cpu

CARD = Card(HOPPER)


@dataclasses.dataclass
class Case:
    sizes: tuple[int, ...]
    """The batch, queries, keys, heads, key heads and head size."""
    mask: Callable | None = None
    score: Callable | None = None
    operands: tuple = ()
    scoring: dict = dataclasses.field(default_factory=dict)
    dtype: type = jnp.bfloat16
    orders: tuple = (TOKENS_FIRST,) * 3
    tiling: dict = dataclasses.field(default_factory=dict)
    """Replaces fields of the planner's tilings."""
    means: tuple = (0, 0, 0, 0)
    spreads: tuple = (1, 1, 1, 1)
    """Of the `inputs`."""
    page_size: int = 0
    has_gradients: bool = True
    with_scores: bool = False

    @property
    def problem(self):
        batch, queries, keys, heads, key_heads, head_size = self.sizes
        fields = {"scale": head_size**-0.5} | self.scoring
        return Problem(
            batch=batch,
            queries=queries,
            keys=keys,
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            dtype=np.dtype(self.dtype),
            scoring=Scoring.trace(
                operands=self.operands, score=self.score, mask=self.mask, **fields
            ),
            operands=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.operands),
            orders=self.orders,
            pages=Pages(batch * keys // self.page_size, self.page_size) if self.page_size else None,
        )

    def forward_kernel(self):
        problem = self.problem
        tiling = dataclasses.replace(planner.plan_forward(problem, CARD), **self.tiling)
        return ForwardKernel(problem, tiling, CARD, self.has_gradients)

    def backward_kernels(self):
        problem = self.problem
        planned = planner.plan_backward(problem, CARD, self.with_scores)
        tilings = [dataclasses.replace(x, **self.tiling) for x in planned]
        return BackwardKernels(problem, tilings, CARD, self.with_scores)

    def inputs(self):
        """The queries, keys and values, and a cotangent."""
        batch, queries, keys, heads, key_heads, size = self.sizes
        of_queries, of_keys = (batch, queries, heads, size), (batch, keys, key_heads, size)
        rng = np.random.default_rng(0)
        shapes = of_queries, of_keys, of_keys, of_queries
        drawn = zip(self.means, self.spreads, shapes, strict=True)
        return [rng.normal(*x).astype(self.dtype) for x in drawn]

    def run(self, q, k, v, cotangent):
        """The result, the logarithm of each row's sum, and any gradients."""
        cache = self._as_pages(k, v) if self.page_size else (k, v)
        saved = out, maxima, sums, *_ = self.forward_kernel()(q, *cache, *self.operands)
        results = {"out": out, "log_sums": maxima + jnp.log(sums)}
        if self.has_gradients:
            gradients = self.backward_kernels()(q, k, v, *saved, cotangent, *self.operands)
            results |= zip(("dq", "dk", "dv", "d_scores"), gradients, strict=False)
        return results

    def reference(self, q, k, v, cotangent, rounded_to):
        """The same, as `jax.nn` writes it. Both products round their operands to `rounded_to`."""
        batch, queries, keys, heads, key_heads, _ = self.sizes
        scoring, operands = self.problem.scoring, [*map(jnp.asarray, self.operands)]
        i, j = jnp.arange(queries).reshape(1, 1, -1, 1), jnp.arange(keys).reshape(1, 1, 1, -1)
        live = jnp.ones((batch, 1, queries, 1), bool)
        if scoring.query_lengths is not None:
            live &= i < operands[scoring.query_lengths]

        def rounded(x):  # Its cotangent is rounded too.
            return jax.lax.optimization_barrier(x.astype(rounded_to)).astype(np.float32)

        @jax.custom_vjp
        def with_rounded_cotangent(x):
            return x

        with_rounded_cotangent.defvjp(lambda x: (x, None), lambda _, g: (rounded(g),))

        def attend(q, k, v, nudge):
            k, v = (jnp.repeat(x, heads // key_heads, axis=2) for x in (k, v))
            products = with_rounded_cotangent(jnp.einsum("bthd,bshd->bhts", q, k))
            scores = products * np.float32(scoring.scale)
            scores = (self.score(scores, i, j, *operands) if self.score else scores) + nudge
            visible = live & self.mask(i, j, *operands) if self.mask else live
            scores = jnp.where(visible, scores, scoring.fill)
            if scoring.sinks is not None:
                sinks = jnp.broadcast_to(operands[scoring.sinks], (batch, heads, queries, 1))
                scores = jnp.concatenate([scores, sinks], axis=-1)
            weights = rounded(jax.nn.softmax(scores)[..., :keys]) * live
            log_sums = jnp.where(live[..., 0], jax.nn.logsumexp(scores, -1), scoring.fill)
            return rounded(jnp.einsum("bhts,bshd->bthd", weights, v)), log_sums

        wide = [x.astype(np.float32) for x in (q, k, v)]
        out, pull_back, log_sums = jax.vjp(
            attend, *wide, jnp.zeros((batch, heads, queries, keys)), has_aux=True
        )
        gradients = pull_back(cotangent.astype(np.float32))
        names = "dq", "dk", "dv", "d_scores"
        return dict(zip(names, map(rounded, gradients), strict=True), out=out, log_sums=log_sums)

    def check(self):
        inputs = self.inputs()
        actual = jax.jit(self.run)(*inputs)
        exact, rounded = on_cpu(
            lambda *xs: [self.reference(*xs, dtype) for dtype in (np.float32, self.dtype)], *inputs
        )
        for name, array in actual.items():
            # JAX's own rounding sets the tolerance, except where it happens to be exact.
            error = np.nanmax(np.abs(rounded[name] - exact[name]), initial=0)
            np.testing.assert_allclose(
                np.asarray(array, np.float32),
                exact[name],
                1e-5,
                3 * error + 1e-4 * min(self.spreads),
                err_msg=name,
            )

    def _as_pages(self, *arrays):
        """In a shuffled order, with NaN wherever no query looks."""
        batch, queries, keys, _, key_heads, size = self.sizes
        i, j = np.arange(queries).reshape(1, 1, -1, 1), np.arange(keys).reshape(1, 1, 1, -1)
        is_seen = np.asarray(self.mask(i, j, *self.operands)).any((1, 2))
        table = np.random.default_rng(1).permutation(batch * keys // self.page_size)

        def paged(x):
            x = jnp.where(is_seen[:, :, None, None], x, np.nan)
            return x.reshape(-1, self.page_size, key_heads, size)[np.argsort(table)].transpose(
                2, 0, 1, 3
            )

        is_used = is_seen.reshape(batch, -1, self.page_size).any(-1)
        hostile = np.resize(np.array([2**31 - 1, -1, -(2**31)]), is_used.shape)
        return *map(paged, arrays), np.where(is_used, table.reshape(batch, -1), hostile).astype(
            np.int32
        )
