"""Rewrites a jaxpr, and the bodies and custom derivatives within it."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core, linear_util

from jax_gpumem import _jax_private
from jax_gpumem._accelerate.barriers import drop_needless_barriers
from jax_gpumem._accelerate.constraints import carry_constraints
from jax_gpumem._accelerate.flat_slices import copy_misaligned_pieces
from jax_gpumem._accelerate.folding import fold_epilogues
from jax_gpumem._accelerate.fp8_values import fp8_values, rounds_through_fp8
from jax_gpumem._accelerate.poles import Marks, marks_of, values_before_a_pole
from jax_gpumem._accelerate.replacement import replace_ops
from jax_gpumem._accelerate.scans import carry_layers
from jax_gpumem._accelerate.selection import EPILOGUE, Selection
from jax_gpumem._accelerate.stacked_results import carry_results
from jax_gpumem._accelerate.tracing import call_traced
from jax_gpumem._core import calls, checkpoint
from jax_gpumem._core.graph import Program, Step, Value
from jax_gpumem._core.request import Request
from jax_gpumem._options import Options, replace_options
from jax_gpumem._rewriting import kinds
from jax_gpumem._rewriting.rewrite import ProgramRewrite, every_program_rewrite
from jax_gpumem._rewriting.stacks import Counts, Stacks

# The parameters that hold a custom derivative's rules, under `jax_custom_vjp3` and its kin.
_RULES = ("bwd", "bwd_accums", "fwd", "jvp_fun", "jvp_rule", "remat_rules")


class Origin(NamedTuple):
    """What XLA knows of a body's input, once it has inlined the call."""

    is_unstored: bool = False
    is_fp8: bool = False
    is_looped: bool = False
    """Whether the body is that of a loop which XLA will keep."""
    is_sliced_in_place: bool = False
    counts: Counts | None = None


Origins = tuple[Origin, ...]


@dataclasses.dataclass(frozen=True)
class Rewriter:
    options: Options
    """The options at the call. JAX traces a custom derivative later, and perhaps elsewhere."""
    selection: Selection
    folds: bool = True
    origins_by_type: tuple[tuple[Any, Origin], ...] = ()
    """For a custom derivative's rules, which get its arguments in orders of their own."""
    before_a_pole: Marks = ()
    """Which of the body's outputs go on to one, in its caller."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call_traced(lambda x: self.run(jax.make_jaxpr(x)(), ()), function, *args, **kwargs)

    def rewritten(self, jaxpr: Any) -> Any:
        return _rewritten(jaxpr, self, ())

    def run(self, jaxpr: Any, origins: Origins, *arrays: Any) -> list[Any]:
        """`origins` are those of the inputs, as far as they are known."""
        program, by_type = Program(jaxpr, _is_inlined), dict(self.origins_by_type)
        carry_layers(program, self.selection)
        with replace_options(self.options):
            carry_results(program, self.selection)
        leaves = (x for step in program.steps for x in step.arguments if x.step is None)
        known = {x: by_type.get((x.aval.shape, x.aval.dtype), Origin()) for x in leaves if by_type}
        known.update(zip(program.inputs, origins, strict=False))
        unstored = {x for x, origin in known.items() if origin.is_unstored}
        fp8 = fp8_values(program, {x for x, origin in known.items() if origin.is_fp8})
        stacks = Stacks(
            {x for x, origin in known.items() if origin.is_sliced_in_place},
            {x: origin.counts for x, origin in known.items() if origin.counts},
        )
        storage = kinds.Storage(program, unstored, fp8, stacks)
        looped = {x for x, origin in known.items() if origin.is_looped}
        drop_needless_barriers(program, storage, looped, self.selection)
        before_a_pole = values_before_a_pole(program, self.before_a_pole)
        for step in program.steps:
            step.function = self._with_bodies_rewritten(step, storage, before_a_pole)
        with replace_options(self.options):
            replace_ops(program, storage, self.selection)
            if self.folds:
                self._fold(program, functools.partial(kinds.Storage, program, unstored, fp8))
        carry_constraints(program)
        copy_misaligned_pieces(program, storage, has_bodies)
        return program(*arrays)

    def _fold(self, program: Program, storage_now: Callable[[], kinds.Storage]) -> None:
        rewrites = every_program_rewrite()
        self._apply([x for x in rewrites if x.before_epilogues], program, storage_now)
        if self.selection.allows_kind(EPILOGUE):
            fold_epilogues(program, storage_now, self.selection.allows_scope_of, self.before_a_pole)
        self._apply([x for x in rewrites if not x.before_epilogues], program, storage_now)

    def _apply(
        self,
        rewrites: Sequence[ProgramRewrite],
        program: Program,
        storage_now: Callable[[], kinds.Storage],
    ) -> None:
        selection = self.selection
        hidden = [x for x in program.steps if not (x.function or selection.allows_scope_of(x))]
        for step in hidden:
            step.function = step.bind
        for rewrite in (x for x in rewrites if selection.allows_kind(x.op)):
            rewrite.apply(program, Request.of(rewrite.op, None), storage_now)
        for step in hidden:
            step.function = None

    def _with_bodies_rewritten(
        self, step: Step, storage: kinds.Storage, before_a_pole: set[Value]
    ) -> Any:
        if not has_bodies(step):
            return None
        run: Callable[..., list[Any]]
        if "_prim" in step.params:
            run = Rewriter._call_with_object
        elif step.name in calls.PLAIN or step.name in calls.CONTROL_FLOW:
            run = Rewriter._call_with_jaxprs
        elif step.name == "shard_map":
            run = Rewriter._shard_map
        else:
            run = Rewriter._custom_call
        origins, by_type = _origins(step, storage), {}
        if step.name in calls.CUSTOM:
            types = ((x.aval.shape, x.aval.dtype) for x in step.arguments)
            by_type = {x: origin for x, origin in zip(types, origins, strict=True) if any(origin)}
        selection = self.selection.within(step)
        inner = dataclasses.replace(
            self,
            selection=selection,
            origins_by_type=(*by_type.items(),),
            before_a_pole=marks_of(step.results, before_a_pole),
        )
        return functools.partial(run, inner, step, origins)

    def _under(self, policy: Any) -> "Rewriter":
        """A policy would save all that a fused kernel writes, where JAX saves only the product."""
        saves_products = policy and checkpoint.saves_products(policy)
        return dataclasses.replace(self, folds=False) if saves_products else self

    def _for_rules_of(self, name: str | None) -> "Rewriter":
        """A custom_jvp's tangents are transposed later, so they must not fuse with its values."""
        return dataclasses.replace(self, folds=self.folds and name != "custom_jvp_call")

    def _call_with_jaxprs(self, step: Step, origins: Origins, *arrays: Any) -> list[Any]:
        changes: dict[str, Any] = {}
        inner = self
        if (policy := step.params.get("policy")) and not step.params["differentiated"]:
            changes["policy"], inner = checkpoint.checkpoint_policy(policy), self._under(policy)
        for name, value in step.params.items():
            if isinstance(value, core.Jaxpr):
                changes[name] = _rewritten(value, inner, origins)
        if step.name == "cond":
            changes["branches"] = tuple(_rewritten(x, inner, ()) for x in step.params["branches"])
        return step.bind(*arrays, **changes)

    def _call_with_object(self, step: Step, origins: Origins, *arrays: Any) -> list[Any]:
        return step.bind(*arrays, _prim=self._rewritten_object(step.params["_prim"], origins))

    def _rewritten_object(self, held: Any, origins: Origins) -> Any:
        """See `_core/calls.py`. JAX's objects can wrap one another. A user's stays as it is."""
        if not type(held).__module__.startswith("jax."):
            return held
        rules, changes = self._for_rules_of(calls.name_of_object(held)), {}
        for name, value in held.params.items():
            if isinstance(value, core.Jaxpr):
                changes[name] = _rewritten(value, self._under(held.params.get("policy")), origins)
            elif isinstance(value, jax.stages.Traced):
                changes[name] = self._traced_again(value)
            elif name in _RULES:
                changes[name] = jax.tree.map(rules._rewritten_rule, value)
            elif hasattr(value, "in_avals"):
                changes[name] = self._rewritten_object(value, ())
        new = copy.copy(held)
        vars(new).update(changes, params=held.params | changes)
        return new

    def _traced_again(self, traced: Any) -> Any:
        def function(*args: Any) -> Any:
            results = self.run(traced.jaxpr, (), *jax.tree.leaves(args))
            return jax.tree.unflatten(traced.out_tree, results)

        function.__name__ = function.__qualname__ = traced.fun_name
        args, _ = jax.tree.unflatten(traced.in_tree, traced.jaxpr.in_avals)
        return jax.jit(function).trace(*args)

    def _rewritten_rule(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        return functools.update_wrapper(functools.partial(self.call, rule), rule, updated=())

    def _shard_map(self, step: Step, origins: Origins, *arrays: Any) -> list[Any]:
        """Its body can be traced only from within, where the mesh's axes are bound."""
        primitive = step.equation.primitive

        def body(*blocks: Any) -> Any:
            jaxpr = _rewritten(step.params["jaxpr"], self, origins)
            (run,) = primitive.get_bind_params(step.params | {"jaxpr": jaxpr})["subfuns"]
            return run(*blocks)

        return step.bind(*arrays, subfuns=(body,))

    def _custom_call(self, step: Step, _: Origins, *arrays: Any) -> list[Any]:
        function, *rules = step.equation.primitive.get_bind_params(step.params)["subfuns"]
        subfuns = self._wrapped(function), *map(self._for_rules_of(step.name)._wrapped, rules)
        return step.bind(*arrays, subfuns=subfuns)

    def _wrapped(self, function: linear_util.WrappedFun) -> linear_util.WrappedFun:
        rewritten = functools.partial(self.call, function.call_wrapped)
        return linear_util.wrap_init(rewritten, debug_info=function.debug_info)


def _is_inlined(equation: Any) -> bool:
    return kinds.is_inlined(equation) or rounds_through_fp8(equation)


def has_bodies(step: Step) -> bool:
    """Whether it has any that a rewriter reaches into."""
    if step.name in calls.CUSTOM:
        return not kinds.is_elementwise(step.equation)
    return "_prim" in step.params or step.name in (*calls.PLAIN, *calls.CONTROL_FLOW, "shard_map")


# JAX compiles and lowers a jaxpr once for as long as it is the same object.
@_jax_private.cached_while_first_argument_lives
def _rewritten(jaxpr: Any, rewriter: Rewriter, origins: Origins) -> Any:
    new = jax.make_jaxpr(functools.partial(rewriter.run, jaxpr, origins))(*jaxpr.in_avals)
    if new.consts and not jaxpr.consts:
        # They are those of a `jit` that was inlined. The body of a checkpoint can have none.
        new = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(new)))(*jaxpr.in_avals)
    return new.replace(debug_info=jaxpr.debug_info)


def _origins(step: Step, storage: kinds.Storage) -> Origins:
    """One for each input of the body. XLA inlines a call, and a scan's slices are its to fuse."""
    if step.name == "scan":
        inputs = step.arguments, step.params["jaxpr"].in_avals, storage.stacks.of_scan(step)
        length, unroll = step.params["length"], step.params["unroll"]
        is_looped = unroll == 1 and isinstance(length, int) and length > 1
        return tuple(
            Origin(x.aval.shape != y.shape, False, is_looped, *stacked)
            for x, y, stacked in zip(*inputs, strict=True)
        )
    if step.name in calls.CONTROL_FLOW:
        return ()
    return tuple(
        Origin(
            not storage.is_written(x),
            x in storage.fp8,
            # The lowering of a call's body cannot see through a transposition outside it.
            is_sliced_in_place=x.name != "transpose" and storage.is_sliced_in_place(x),
            counts=storage.stacks.counts(x),
        )
        for x in step.arguments
    )
