"""Rewrites a jaxpr, and the bodies and custom derivatives within it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, linear_util

from jax_gpumem import _checkpoint
from jax_gpumem._accelerate import kinds
from jax_gpumem._accelerate.folding import fold_epilogues
from jax_gpumem._accelerate.program import Program, Step
from jax_gpumem._accelerate.replacement import replace_ops
from jax_gpumem._options import Options, exactly
from jax_gpumem._rules import jax_private

# Their parameters hold jaxprs, which can be rewritten where they are.
_CALLS = ("closed_call", "jit", "remat2")
_CONTROL_FLOW = ("cond", "scan", "while")


@dataclasses.dataclass(frozen=True)
class Rewriter:
    options: Options
    """Those of the call. JAX traces a custom derivative later, and perhaps elsewhere."""
    folds: bool = True

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The trace closes over the arguments, so they and the results can be of any kind."""
        others: list[Any] = []  # With None in the place of each array, which must not leak.
        structures = []

        def arrays() -> list[jax.Array]:
            leaves, structure = jax.tree.flatten(function(*args, **kwargs))
            others[:] = [None if isinstance(x, jax.Array) else x for x in leaves]
            structures.append(structure)
            return [x for x in leaves if isinstance(x, jax.Array)]

        arrays.__name__ = arrays.__qualname__ = getattr(function, "__name__", "function")
        results = map(_as_array, self.run(jax.make_jaxpr(arrays)(), ()))
        merged = [next(results) if x is None else x for x in others]
        return jax.tree.unflatten(structures[0], merged)

    def run(self, jaxpr: Any, unstored: Sequence[bool], *arrays: Any) -> list[Any]:
        """`unstored` marks the inputs that XLA need not have in memory."""
        program = Program(jaxpr, kinds.is_inlined)
        inputs = {x for x, marked in zip(program.inputs, unstored, strict=False) if marked}
        storage = kinds.Storage(program, inputs)
        for step in program.steps:
            step.function = self._with_bodies_rewritten(step, storage)
        with exactly(self.options):
            replace_ops(program, storage)
            if self.folds:
                fold_epilogues(program, kinds.Storage(program, inputs))
        return program(*arrays)

    def _with_bodies_rewritten(self, step: Step, storage: kinds.Storage) -> Any:
        if step.name in _CALLS or step.name in _CONTROL_FLOW:
            return functools.partial(self._call_with_jaxprs, step, _unstored(step, storage))
        if step.name == "shard_map":
            return functools.partial(self._shard_map, step, _unstored(step, storage))
        if step.name in kinds.CUSTOM_CALLS and not kinds.is_elementwise(step.equation):
            return functools.partial(self._custom_call, step)
        return None

    def _call_with_jaxprs(self, step: Step, unstored: tuple[bool, ...], *arrays: Any) -> list[Any]:
        changes: dict[str, Any] = {}
        inner = self
        if (policy := step.params.get("policy")) and not step.params["differentiated"]:
            changes["policy"] = _checkpoint.checkpoint_policy(policy)
            # It would save all that a fused kernel writes, where JAX saves only the product.
            if _checkpoint.saves_products(policy):
                inner = dataclasses.replace(self, folds=False)
        for name, value in step.params.items():
            if isinstance(value, core.Jaxpr):
                changes[name] = _rewritten(value, inner, unstored)
        if step.name == "cond":
            changes["branches"] = tuple(_rewritten(x, inner, ()) for x in step.params["branches"])
        return step.bind(*arrays, **changes)

    def _shard_map(self, step: Step, unstored: tuple[bool, ...], *arrays: Any) -> list[Any]:
        """Its body can be traced only from within, where the mesh's axes are bound."""
        primitive = step.equation.primitive

        def body(*blocks: Any) -> Any:
            jaxpr = _rewritten(step.params["jaxpr"], self, unstored)
            (run,) = primitive.get_bind_params(step.params | {"jaxpr": jaxpr})["subfuns"]
            return run(*blocks)

        return step.bind(*arrays, subfuns=(body,))

    def _custom_call(self, step: Step, *arrays: Any) -> list[Any]:
        function, *rules = step.equation.primitive.get_bind_params(step.params)["subfuns"]
        # A custom_jvp's tangents are transposed later, so they must not fuse with its values.
        for_rules = dataclasses.replace(self, folds=self.folds and step.name != "custom_jvp_call")
        subfuns = self._wrapped(function), *map(for_rules._wrapped, rules)
        return step.bind(*arrays, subfuns=subfuns)

    def _wrapped(self, function: linear_util.WrappedFun) -> linear_util.WrappedFun:
        rewritten = functools.partial(self.call, function.call_wrapped)
        return linear_util.wrap_init(rewritten, debug_info=function.debug_info)


# JAX compiles and lowers a jaxpr once for as long as it is the same object.
@jax_private.cached_while_first_argument_lives
def _rewritten(jaxpr: Any, rewriter: Rewriter, unstored: tuple[bool, ...]) -> Any:
    new = jax.make_jaxpr(functools.partial(rewriter.run, jaxpr, unstored))(*jaxpr.in_avals)
    if new.consts and not jaxpr.consts:
        # They are those of a `jit` that was inlined. The body of a checkpoint can have none.
        new = jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(new)))(*jaxpr.in_avals)
    return new.replace(debug_info=jaxpr.debug_info)


def _as_array(result: Any) -> Any:
    """A jaxpr holds its constants in types of its own, which lack an array's methods."""
    is_ready = isinstance(result, jax.Array) or result.dtype == jax.dtypes.float0
    return result if is_ready else jnp.asarray(result)


def _unstored(step: Step, storage: kinds.Storage) -> tuple[bool, ...]:
    """For the inputs of its body. XLA inlines a call, and a scan's slices are its to fuse."""
    if step.name == "scan":
        pairs = zip(step.arguments, step.params["jaxpr"].in_avals, strict=True)
        return tuple(x.aval.shape != aval.shape for x, aval in pairs)
    if step.name in _CONTROL_FLOW:
        return ()
    return tuple(not storage.is_written(x) for x in step.arguments)
