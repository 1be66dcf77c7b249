"""What `accelerate` made of an attention."""

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

import jax_gpumem as gm
from jax_gpumem._core.remark import remark_p
from jax_gpumem._ops.attention.primitive import attention_p
from tests.accelerate.checks import assert_close, equations, gradient, normal, side_by_side
from tests.helpers import BF16

# The lengths are primes that no other size is a multiple of, so they show in any reshape.
B, T, S, N, K, H = 2, 5, 7, 4, 2, 8


def inputs(dtype=BF16, key_heads=N, queries=T, keys=S):
    shapes = (B, queries, N, H), (B, keys, key_heads, H), (B, keys, key_heads, H)
    return [normal(*shape, dtype=dtype, seed=i) * dtype(2) for i, shape in enumerate(shapes)]


def by_hand(q, k, v, change=lambda scores: scores, softmax=jax.nn.softmax):
    scores = change(jnp.einsum("btnh,bsnh->bnts", q, k) * H**-0.5)
    return jnp.einsum("bnts,bsnh->btnh", softmax(scores).astype(v.dtype), v)


def causal(queries=T, keys=S):
    return jnp.arange(keys) <= jnp.arange(queries)[:, None]


class Rewritten:
    def __init__(self, fn, *args, under=lambda fn: fn):
        self._plain, self._args = under(fn), args
        self._fast = jax.jit(under(gm.accelerate(fn)))
        jaxpr = self._fast.trace(*args).jaxpr
        self.equations = [*equations(partial_eval.dce_jaxpr(jaxpr, True)[0])]

    @property
    def attentions(self):
        return [x for x in self.equations if x.primitive is attention_p]

    @property
    def scoring(self):
        return self.attentions[0].params["scoring"]

    @property
    def shapes(self):
        """Of the query, the key, the value and the operands."""
        return [x.aval.shape for x in self.attentions[0].invars]

    @property
    def reasons(self):
        remarks = (x.params for x in self.equations if x.primitive is remark_p)
        return [x["reason"] for x in remarks if x["request"].op == "dot_product_attention"]

    def has_pairs(self, queries=T, keys=S):
        """Whether any array has an element for each query and key."""
        atoms = (x for each in self.equations for x in (*each.invars, *each.outvars))
        return any(getattr(x.aval, "size", 1) % (queries * keys) == 0 for x in atoms if x.aval.size)

    def assert_found(self, queries=T, keys=S):
        assert self.attentions, self.reasons
        assert not self.reasons
        assert not self.has_pairs(queries, keys)
        return self

    def assert_same(self, tolerance=1e-5):
        assert_close(*side_by_side(self._fast, self._plain, *self._args), tolerance)
        return self


def trained(fn, *args):
    return Rewritten(gradient(fn), *args)
