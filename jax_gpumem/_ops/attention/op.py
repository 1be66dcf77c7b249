"""The records of attention's primitives."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray

from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.choice import BY_NAME, Choice, Function, card_to_compile_for
from jax_gpumem._core.define import define
from jax_gpumem._core.kernel_op import Plan, Task
from jax_gpumem._core.op import Site, signature_of
from jax_gpumem._core.partition.factors import Factors
from jax_gpumem._core.request import Request
from jax_gpumem._core.search_space import Checking, SearchSpace
from jax_gpumem._core.shardings import in_auto_axes_giving
from jax_gpumem._errors import Obstacle
from jax_gpumem._gemm.op import numerics_for_policy
from jax_gpumem._gemm.tuned_op import TunedOp
from jax_gpumem._ops.attention import cuda, derivatives, tuning
from jax_gpumem._ops.attention.axes import factors_of
from jax_gpumem._ops.attention.cuda.config import CANDIDATES, AttentionConfig
from jax_gpumem._ops.attention.cuda.planner import (
    cudnn_is_faster,
    needs_result,
    plan_backward,
    plan_forward,
)
from jax_gpumem._ops.attention.cudnn import Cudnn
from jax_gpumem._ops.attention.form import in_vmaps, summed_to
from jax_gpumem._ops.attention.joint import joint_at
from jax_gpumem._ops.attention.merging import with_one_axis_each
from jax_gpumem._ops.attention.plain import PlainAttention
from jax_gpumem._ops.attention.primitive import (
    SAVED,
    AttentionPrimitive,
    attention_p,
    backward_p,
    paged_p,
    tangent_p,
)
from jax_gpumem._ops.attention.problem import TOKENS_FIRST, Pages, Problem
from jax_gpumem._ops.attention.reference import Attention, gather_pages
from jax_gpumem._ops.attention.result_types import forward_types, like
from jax_gpumem._ops.attention.rewrite import REWRITES
from jax_gpumem._ops.attention.scoring import is_dense
from jax_gpumem._options import Implementation

_NO_TANGENT_KERNEL = "forward-mode derivatives have no kernel"
# It compiles the scoring's functions, and every layer and transformation asks again.
_check_for_kernels = functools.lru_cache(256)(cuda.check)


class _AttentionOp(TunedOp[Problem]):
    primitive: AttentionPrimitive
    checked_like = "dot_general"
    config_type = AttentionConfig

    def in_xla(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        """The reference, for arrays whose types hold no shardings.

        They have one batch axis, unless the attention was written out.
        """
        raise NotImplementedError

    def reference(self, *arrays: jax.Array, request: Request, **params: Any) -> list[jax.Array]:
        types = self.result_types(*map(jax.typeof, arrays), **params)
        count = 0 if params["scoring"].written_out else params["form"].mapped
        in_xla = functools.partial(self.in_xla, copies=math.prod(arrays[0].shape[:count]), **params)

        def function(*own: jax.Array) -> list[jax.Array]:
            results = in_vmaps(in_xla, own, self.primitive.roles(len(own)), count)
            return [summed_to(x, y.shape) for x, y in zip(results, types, strict=True)]

        return in_auto_axes_giving(function, types)(*arrays)

    def reference_at(self, site: Site) -> Function:
        return functools.partial(super().reference_at(site), is_on_mesh=site.target.partitioned)

    def factors(self, *types: ShapedArray, **params: Any) -> Factors:
        return factors_of(self.primitive, [*types], self.result_types(*types, **params), params)

    def signature(self, site: Site) -> str:
        arrays = *site.operands[:3], *site.operands[self.primitive.arrays :]
        return signature_of(arrays, site.results[:1])

    def choose(self, site: Site) -> Choice:
        merged, adapt = with_one_axis_each(site)
        choice = self.choose_merged(merged)
        is_a_kernel = choice.implementation != "xla" and not choice.keeps_types
        function = adapt(choice.function) if is_a_kernel else self.reference_at(site)
        return dataclasses.replace(choice, function=function)

    def choose_merged(self, site: Site) -> Choice:
        """cuDNN comes after our kernels, and before XLA."""
        request, ours = site.request, None
        if request.implementation != "cudnn":
            ours = super().choose(site)
            is_open = request.implementation is None and site.target.card is not None
            if ours.implementation != "xla" or ours.keeps_types or not is_open:
                return ours
        try:
            card = card_to_compile_for(site.target)
            if (problem := self.problem(site, "cudnn")) is None:
                return Choice("cudnn", "an array is empty", self.when_empty(site), keeps_types=True)
            function = self.on_cudnn(site, problem, card)
        except Obstacle as obstacle:
            request.allow_fallback(obstacle)
            assert ours is not None
            return dataclasses.replace(ours, reason=f"{ours.reason}; and {obstacle}")
        return Choice("cudnn", ours.reason if ours else BY_NAME, function)

    def on_cudnn(self, site: Site, problem: Problem, card: Card) -> Function:
        raise NotImplementedError

    def search(self, site: Site) -> Callable[[Implementation, Card], SearchSpace] | None:
        return super().search(with_one_axis_each(site)[0])

    def shortlist(self, task: Task[Problem]) -> Iterable[AttentionConfig]:
        """It has the first of the configs that lead to the same kernels."""
        return {self.tilings(task, x): x for x in reversed(CANDIDATES)}.values()

    def tilings(self, task: Task[Problem], config: AttentionConfig) -> object:
        raise NotImplementedError

    def made_valid(self, site: Site, drawn: Sequence[jax.Array]) -> Sequence[jax.Array]:
        problem, count = self.describe(site), self.primitive.arrays
        query = tuning.with_moderate_scores(drawn[0], problem)
        return query, *drawn[1:count], *tuning.hiding_nothing(drawn[count:], problem)

    def admit(self, site: Site, card: Card) -> None:
        if card.compute_capability != HOPPER:
            raise Obstacle(
                f"the card is {card.arch}, and the attention kernels need Hopper (sm_90a)"
            )

    def problem(self, site: Site, implementation: Implementation) -> Problem | None:
        if implementation == "pallas":
            raise Obstacle("there is no Pallas kernel for attention")
        sizes = [size for x in site.operands for size in x.shape]
        if any(map(jax.export.is_symbolic_dim, sizes)):
            raise Obstacle("a size is symbolic, and the kernels are planned for known sizes")
        if 0 in sizes:
            return None
        problem = self.describe(with_one_axis_each(site)[0])
        if implementation == "cuda":
            _check_for_kernels(problem)
        return problem

    def describe(self, site: Site) -> Problem:
        query, key = site.operands[:2]
        batch, queries, heads, head_size = query.shape
        operands = site.operands[self.primitive.arrays :]
        orders: Any = tuple(site.memory_order(i, TOKENS_FIRST) for i in range(3))
        return Problem(
            batch=batch,
            queries=queries,
            keys=key.shape[1],
            heads=heads,
            key_heads=key.shape[2],
            head_size=head_size,
            dtype=query.dtype,
            scoring=site.params["scoring"],
            operands=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands),
            orders=orders,
            joint=joint_at(site, orders),
        )


class Forward(_AttentionOp):
    primitive = attention_p
    axes = _AttentionOp.factors
    resume: Any = staticmethod(derivatives.resume)
    rewrites = REWRITES
    # The other results mean the same in each implementation, but need not be equal.
    checking = Checking(on_integers=False, tolerance=2**-4, results=1)

    def result_types(self, *types: ShapedArray, **params: Any) -> list[ShapedArray]:
        form, of_values = params["form"], self.primitive.roles(3)[2]
        results = forward_types(types[0], form.sizes(of_values, types[2].shape, "f"), form)
        return results + results[:1] * params.get("with_remainder", False)

    def in_xla(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        attention = _reference(arrays[:3], arrays[3:], params, trains=params["with_remainder"])
        return _with_no_remainder(attention.forward(), arrays[0], params)

    def choose_merged(self, site: Site) -> Choice:
        ours, card = super().choose_merged(site), site.target.card
        is_alone = not site.params.get("with_remainder")  # No gradient follows.
        if (
            site.request.implementation is None
            and ours.implementation == "cuda"
            and card
            and is_alone
        ):
            problem = self.describe(site)
            with contextlib.suppress(Obstacle):
                if cudnn_is_faster(problem):
                    function = self.on_cudnn(site, problem, card)
                    return Choice("cudnn", "it is faster where nothing is masked", function)
        return ours

    def plan(self, task: Task[Problem]) -> Plan:
        params = task.site.params
        with_remainder = params.get("with_remainder", False) and needs_result(task.problem)
        plan = cuda.forward(task.problem, task.card, with_remainder, task.site.request.config)
        if with_remainder:
            return plan
        # Nothing reads the zeros that may take the remainder's place, so XLA drops them.
        return plan._replace(
            function=lambda *xs: _with_no_remainder(list(plan.function(*xs)), xs[0], params)
        )

    def tilings(self, task: Task[Problem], config: AttentionConfig) -> object:
        return plan_forward(task.problem, task.card, config)

    def on_cudnn(self, site: Site, problem: Problem, card: Card) -> Function:
        if site.request.implementation is None:
            if site.target.is_export:
                raise Obstacle("JAX does not export calls to cuDNN")
            if problem.queries == 1:
                raise Obstacle("cuDNN's bits for a single query vary from run to run")
        forward = Cudnn.of(problem, card).forward
        return lambda *arrays: _with_no_remainder(forward(*arrays), arrays[0], site.params)

    def traits(self, task: Task[Problem], config: AttentionConfig | None) -> list[str]:
        return ["few queries"] * bool(plan_forward(task.problem, task.card).packed_tokens)

    def as_jax_op(self, *types: Any, **params: Any) -> Any:
        """A policy sees the product of queries and keys, which has batch dimensions."""
        numbers = {"dimension_numbers": (((3,), (3,)), ((0, 2), (0, 2)))}
        return lax.dot_general_p, [types[0], types[0]], numerics_for_policy(params) | numbers


class Paged(Forward):
    primitive = paged_p
    resume = None
    rewrites = ()

    def in_xla(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        query, key_pages, value_pages, table, *operands = arrays
        inputs = query, gather_pages(key_pages, table), gather_pages(value_pages, table)
        return _attention(inputs, operands, params).without_unseen_keys().forward()

    def made_valid(self, site: Site, drawn: Sequence[jax.Array]) -> Sequence[jax.Array]:
        query, keys, values, table, *operands = super().made_valid(site, drawn)
        return query, keys, values, tuning.page_table(table, self.describe(site)), *operands

    def describe(self, site: Site) -> Problem:
        (key_heads, count, size, _), table = site.operands[1].shape, site.operands[3]
        problem = super().describe(site)
        return dataclasses.replace(
            problem,
            keys=table.shape[1] * size,
            key_heads=key_heads,
            orders=(problem.orders[0], TOKENS_FIRST, TOKENS_FIRST),
            joint=None,
            pages=Pages(count, size),
        )


class Backward(_AttentionOp):
    primitive = backward_p
    axes = _AttentionOp.factors
    # A gradient is a difference of rounded terms that may be far larger.
    checking = Checking(on_integers=False, tolerance=2**-3)

    def result_types(self, *types: ShapedArray, **params: Any) -> list[ShapedArray]:
        moving = (types[backward_p.arrays + i] for i in params["moving"])
        return [like(x) for x in (*types[:3], *moving)]

    def in_xla(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        attention = _reference(arrays[:3], arrays[backward_p.arrays :], params, trains=True)
        return attention.backward(arrays[SAVED], params["moving"])

    def signature(self, site: Site) -> str:
        arrays = *site.operands[:3], *site.operands[backward_p.arrays :]
        return signature_of(arrays, site.results)

    def check_while_tracing(self, site: Site) -> None:
        """A gradient is checked only at lowering, since it may go unused."""

    def plan(self, task: Task[Problem]) -> Plan:
        """The kernels give the gradients of the queries, keys and values, and XLA the operands'."""
        params, problem = task.site.params, task.problem
        moving, sinks = params["moving"], problem.scoring.sinks
        by_score = [i for i in moving if problem.scoring.score_reads(i)]
        with_scores = any(is_dense(problem.operands[i].shape) for i in by_score)
        needs_a_pass = bool(by_score) and not with_scores
        kernels = cuda.backward(problem, task.card, with_scores, task.site.request.config)

        def function(*arrays: jax.Array) -> list[jax.Array]:
            attention = _attention(arrays[:3], arrays[backward_p.arrays :], params)
            found = list(kernels.function(*arrays))
            if needs_a_pass:
                return [*found, *attention.backward(arrays[SAVED], moving)[3:]]
            d_operands = attention.through_score(found.pop(), by_score) if with_scores else {}
            if sinks is not None and sinks in moving:
                out, maxima, sums, _, d_out = arrays[3 : backward_p.arrays]
                d_sinks = attention.through_sinks(out, maxima, sums, d_out)
                d_operands[sinks] = d_operands.get(sinks, 0) + d_sinks
            return [*found, *(d_operands[i] for i in moving)]

        notes = "; they write the gradient of every score" * with_scores
        notes += "; XLA makes another pass, for an array that the scores read" * needs_a_pass
        return kernels._replace(function=function, notes=kernels.notes + notes)

    def tilings(self, task: Task[Problem], config: AttentionConfig) -> object:
        return tuple(plan_backward(task.problem, task.card, False, config))

    def made_valid(self, site: Site, drawn: Sequence[jax.Array]) -> Sequence[jax.Array]:
        arrays, params = super().made_valid(site, drawn), site.params
        known = {"form": params["form"], "precision": params["precision"]}
        operands = arrays[backward_p.arrays :]
        saved = tuning.saved_results(arrays[:3], operands, self.describe(site), **known)
        return *arrays[:3], *saved, *arrays[SAVED:]

    def on_cudnn(self, site: Site, problem: Problem, card: Card) -> Function:
        if site.request.implementation is None:
            raise Obstacle("cuDNN's gradients differ from run to run")
        if problem.queries % 2 or problem.keys % 2:
            raise Obstacle("JAX takes cuDNN's gradients only for even numbers of queries and keys")
        backward = Cudnn.of(problem, card).backward
        return lambda *xs: backward(xs[:3], xs[SAVED], xs[backward_p.arrays :])

    def choose_merged(self, site: Site) -> Choice:
        choice = super().choose_merged(site)
        return dataclasses.replace(choice, reason=f"for the gradients, {choice.reason}")


class Tangent(_AttentionOp):
    """Only forward mode runs it. Reverse mode transposes it."""

    primitive = tangent_p

    def result_types(self, *types: ShapedArray, **params: Any) -> list[ShapedArray]:
        return [like(types[3])]

    def in_xla(self, *arrays: jax.Array, **params: Any) -> list[jax.Array]:
        moving = params["moving"]
        end = len(arrays) - len(moving)
        operands = arrays[tangent_p.arrays : end]

        def forward(inputs: Sequence[jax.Array], own: dict[int, jax.Array]) -> list[jax.Array]:
            moved = [own.get(i, x) for i, x in enumerate(operands)]
            return _reference(inputs, moved, params, trains=False).forward()[:1]

        primals = arrays[:3], {i: operands[i] for i in moving}
        tangents = arrays[SAVED : SAVED + 3], dict(zip(moving, arrays[end:], strict=True))
        return jax.jvp(forward, primals, tangents)[1]

    def check_while_tracing(self, site: Site) -> None:
        """It asks for no kernel."""

    def search(self, site: Site) -> None:
        """There is nothing to tune."""

    def plan(self, task: Task[Problem]) -> Plan:
        raise Obstacle(_NO_TANGENT_KERNEL)

    def choose(self, site: Site) -> Choice:
        return Choice("xla", _NO_TANGENT_KERNEL, self.reference_at(site))


def _with_no_remainder(
    results: list[jax.Array], query: jax.Array, params: dict[str, Any]
) -> list[jax.Array]:
    if not params.get("with_remainder"):
        return results
    # These zeros come from the queries, so that XLA shards the two alike, as a kernel needs them.
    return [*results, (query > jnp.inf).astype(query.dtype).reshape(results[0].shape)]


def _reference(
    inputs: Sequence[jax.Array], operands: Sequence[jax.Array], params: dict[str, Any], trains: bool
) -> Attention | PlainAttention:
    if (steps := params["scoring"].written_out) is None:
        return _attention(inputs, operands, params)
    query, key, value = inputs
    known = params["scoring"], params["form"]
    shares_residuals = trains and params.get("is_on_mesh", False)
    return PlainAttention(query, key, value, operands, *known, steps, shares_residuals)


def _attention(
    inputs: Sequence[jax.Array], operands: Sequence[jax.Array], params: dict[str, Any]
) -> Attention:
    query, key, value = inputs
    known = params["scoring"], params["precision"]
    return Attention(query, key, value, operands, *known, copies=params.get("copies", 1))


for _op in Forward(), Paged(), Backward(), Tangent():
    define(_op)
