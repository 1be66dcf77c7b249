"""Every use of JAX's private modules."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax._src import config, custom_partitioning, dispatch, pjit, source_info_util, util
from jax._src.interpreters import mlir
from jax._src.lax import lax
from jax._src.lib import xla_client
from jax.extend.core import Primitive
from jax.extend.mlir import ir

ragged_dot_general_p = lax.ragged_dot_general_p


def run_eagerly_through_xla(primitive: Primitive) -> None:
    dispatch.simple_impl(primitive)


def run_through_xla(primitive: Primitive, *operands: jax.Array, **params: Any) -> Any:
    return dispatch.apply_primitive(primitive, *operands, **params)


def show_devices_to_lowering(primitive: Primitive) -> None:
    """Without this, `axis_context.device_assignment` is None in the lowering rule."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def partitioner_is_shardy() -> bool:
    """JAX 0.11 can still be set to use GSPMD."""
    setting = getattr(config, "use_shardy_partitioner", None)
    return setting is None or setting.value


def lower_custom_partitioning(
    ctx: mlir.LoweringRuleContext, op: Callable[..., Any], key: str, values: Sequence[Any]
) -> Sequence[ir.Value]:
    """Lowers a `custom_partitioning` with `key` for the name of its callback.

    JAX would use the callback's address, and so its persistent compilation cache would never hit.
    """
    (equation,) = jax.make_jaxpr(op)(*ctx.avals_in).eqns
    results = custom_partitioning._custom_partitioning_lowering_rule(
        ctx, *values, **equation.params
    )
    attributes, callbacks = results[0].owner.attributes, custom_partitioning._sharding_callbacks
    own = callbacks[attributes["backend_config"].value.encode()]
    ctx.module_context.add_keepalive(callbacks.setdefault(key.encode(), own))
    # Twice, since jax_remove_custom_partitioning_ptr_from_cache_key hides the first from the cache.
    attributes["backend_config"] = attributes["jax_gpumem.key"] = ir.StringAttr.get(key)
    return results


def without_tracebacks() -> contextlib.AbstractContextManager[Any]:
    """XLA drops the frames of a module from a callback, and warns of each op that has one."""
    return source_info_util.user_context(xla_client.Traceback())


def tile_of_each_device(sharding: Any, rank: int) -> list[tuple[int, ...]]:
    """By the device's place in the program. Empty if the array is not tiled."""
    hlo = sharding._to_xla_hlo_sharding(rank)
    if not hlo.is_tiled():
        return []
    places = np.argsort(hlo.tile_assignment_devices())
    return [*zip(*np.unravel_index(places, hlo.tile_assignment_dimensions())[:rank], strict=True)]


def gpu_interpreter() -> Any:
    """The module that holds its findings and its state. Importing Pallas takes a while."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    return gpu_callbacks


@contextlib.contextmanager
def interpreter_threads_on(device: jax.Device) -> Iterator[None]:
    """They would use the default device, and hang if that is a GPU that is waiting for them."""
    from jax._src.pallas.mosaic.interpret import thread_map

    run = thread_map._run_jaxpr

    def run_on_device(*args: Any) -> None:
        with jax.default_device(device):
            run(*args)

    vars(thread_map)["_run_jaxpr"] = run_on_device
    try:
        with jax.default_device(device):
            yield
    finally:
        vars(thread_map)["_run_jaxpr"] = run


def register_expansion(primitive: Primitive, function: Callable[..., Any]) -> None:
    """For a primitive that runs as a `function` of our others, which make their own choices."""
    rule = mlir.lower_fun(function, primitive.multiple_results)
    run_eagerly_through_xla(primitive)
    show_devices_to_lowering(primitive)
    register_uncached_lowering(primitive, cuda=rule, default=rule)


def register_uncached_lowering(
    primitive: Primitive, *, cuda: mlir.LoweringRule, default: mlir.LoweringRule
) -> None:
    """Registers rules that see their real operands, not the arguments of a cached function."""

    # Registered by platform, uncached rules fail in a multi-platform export: JAX hands itself
    # `avals_out` as a tuple where it needs a list.
    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        ctx = ctx.replace(avals_out=list(ctx.avals_out))
        return mlir.lower_per_platform(
            ctx, primitive.name, {"cuda": cuda}, default, frozenset(), *operands, **params
        )

    mlir.register_lowering(primitive, rule, cacheable=False)


def cached_while_first_argument_lives[F: Callable[..., Any]](function: F) -> F:
    """JAX's settings are part of the key, and `jax.clear_caches` empties it."""
    return cast(F, util.weakref_lru_cache(function))


def jitted_again(jitted: Any, transform: Callable[[Any], Any]) -> Any:
    """For a result of `jax.jit`, the same `jit` of its function transformed. Otherwise None."""
    if type(jitted).__name__ != "PjitFunction":
        return None
    return pjit._cpp_pjit(transform(jitted._fun), jitted._jit_info)
