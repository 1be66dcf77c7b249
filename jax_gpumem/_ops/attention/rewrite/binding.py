"""Binds our op for an attention whose arrays and formulas are known."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_gpumem import _jax_private
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.graph import Step
from jax_gpumem._core.op import OPS, Site
from jax_gpumem._core.request import Request
from jax_gpumem._core.shardings import partitions, sharded_like, varying_like
from jax_gpumem._errors import Obstacle
from jax_gpumem._ops.attention.cudnn import Cudnn
from jax_gpumem._ops.attention.primitive import attend, attention_p
from jax_gpumem._ops.attention.rewrite.grid import Grid
from jax_gpumem._ops.attention.rewrite.masks import F32, Formulas
from jax_gpumem._ops.attention.rewrite.operands import Operands
from jax_gpumem._ops.attention.scoring import KEY, QUERY, Scoring
from jax_gpumem._rewriting import terms
from jax_gpumem._rewriting.candidate import Candidate, declining_if_unshardable
from jax_gpumem._rewriting.indices import Element, Index, rearranged, size_of
from jax_gpumem._rewriting.terms import Term

# A sink with this score takes all of an empty row's weight, and none of any other's.
_FAINT_SINK = -1e30


class Array(NamedTuple):
    """One of the program's, and its axes [batch, tokens, heads, features]."""

    element: Element
    axes: Index

    @property
    def shape(self) -> list[int]:
        return [*map(size_of, self.axes)]


@dataclasses.dataclass(frozen=True)
class Attention:
    query: Array
    key: Array
    value: Array
    result: Array
    grid: Grid
    formulas: Formulas
    query_lengths: Term | None
    is_written_out: bool

    def steps(self, candidate: Candidate) -> list[Step]:
        inputs, result = (self.query, self.key, self.value), self.result
        operands, fields = Operands(self.formulas, self.grid), {}
        if self.query_lengths:
            fields["query_lengths"] = operands.add(self.query_lengths)
        if self.formulas.empty_rows_are_zero:
            fields["sinks"] = operands.add(terms.constant(_FAINT_SINK, F32))
        scoring = operands.scoring(is_written_out=self.is_written_out, **fields)
        request = candidate.request
        if not self.is_written_out:
            # XLA's op is no match for the kernel that this replaces, so ours must not yield to it.
            request = dataclasses.replace(request, plain_dtype=None)
        values = [*dict.fromkeys([*(x.element.value for x in inputs), *operands.values])]

        def function(*arrays: jax.Array) -> list[jax.Array]:
            known, aval = dict(zip(values, arrays, strict=True)), result.element.value.aval
            query, key, value = (_arranged(x, known[x.element.value]) for x in inputs)
            prepared = operands.prepare(known)
            check_gains([query, key, value, *prepared], scoring, request)
            out, *_ = attend(query, key, value, prepared, scoring, request)
            out = rearranged(out, result.axes, result.element.at).astype(aval.dtype)
            return [varying_like(sharded_like(out, aval), aval)]

        with declining_if_unshardable(values):
            steps = candidate.steps_giving([result.element.value], function, values)
        return [*map(candidate.program.unused_copy, self.grid.reader.checked_steps), *steps]


def card_of(request: Request) -> Card | None:
    """The card that the program will most likely run on. Only the lowering knows for sure."""
    return request.card or (Card.present() if _jax_private.has_started_backends() else None)


def check_gains(arrays: Sequence[jax.Array], scoring: Scoring, request: Request) -> None:
    """Without a kernel our op runs on XLA too, and computes the scores twice to train."""
    op: Any = OPS[attention_p]
    site = Site(op, request, [*map(jax.typeof, arrays)], (), {"scoring": scoring}, [None] * 3)
    problem, card = op.problem(site, "cuda"), card_of(request)
    if request.implementation is not None:
        return
    whole_axes = [*[(1, 3)] * 3, *[(QUERY, KEY)] * (len(arrays) - 3)]
    if any(map(_is_sharded, site.operands, whole_axes)):
        raise Obstacle("its tokens or features are sharded, and the kernels need them whole")
    if card is None and _jax_private.has_started_backends():
        raise Obstacle("there is no NVIDIA GPU")
    if card and card.compute_capability != HOPPER:
        try:
            Cudnn.of(problem, card)
        except Obstacle as obstacle:
            raise Obstacle(f"the attention kernels need Hopper (sm_90a), and {obstacle}") from None


def _is_sharded(aval: Any, axes: Sequence[int]) -> bool:
    spec = partitions(aval.sharding, aval.ndim)
    names = jax.tree.leaves([spec[axis] for axis in axes])
    return any(aval.sharding.mesh.shape[name] > 1 for name in names)


def _arranged(array: Array, contents: Any) -> jax.Array:
    return jnp.broadcast_to(rearranged(contents, array.element.at, array.axes), array.shape)
