"""Ours and its peers, each set up to run a case on every input set in one dispatch."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_gpumem._ops.fp8.scaling import FP8
from jax_gpumem._timing import keep_alive, repeated
from jax_gpumem.bench._case import Case, Inputs, NotApplicable, Result
from jax_gpumem.bench._fused import Gated
from jax_gpumem.bench._products import Product
from jax_gpumem.bench._ragged import Ragged

InputSets = list[Inputs]


@dataclasses.dataclass(frozen=True)
class Contender:
    first_result: Callable[[], Result]
    """That of the first input set."""
    run: Callable[[int], None]
    """Runs on every input set this many times, and waits for the device."""


def compiled(
    op: Callable[..., Result], case: Case, like: Inputs
) -> Callable[[InputSets], Contender]:
    """`like` need only have the inputs' shapes, so nothing runs yet."""
    once = jax.jit(op)

    def on_every_set(inputs: InputSets) -> Any:
        results = [once(*operands) for operands in inputs]
        return results if case.returned_whole else keep_alive(jax.tree.leaves(results))

    first = once.lower(*like).compile()
    every = jax.jit(on_every_set).lower([like] * case.set_count).compile()
    return lambda inputs: Contender(lambda: first(*inputs[0]), repeated(lambda: every(inputs)))


def _in_jax(op: Callable[..., Result], case: Case, inputs: InputSets) -> Contender:
    return compiled(op, case, inputs[0])(inputs)


def _torch(case: Case, inputs: InputSets) -> Contender:
    import torch

    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        raise NotApplicable
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
    tensors = [list(map(_as_tensor, operands)) for operands in inputs]
    first = case.torch(*tensors[0])  # Also sets cuBLAS up, which cannot happen during capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Kept until the capture ends, so that each set has its own result, as in JAX.
        _results = [case.torch(*operands) for operands in tensors]

    def run(times: int) -> None:
        for _ in range(times):
            graph.replay()
        torch.cuda.synchronize()

    return Contender(lambda: jax.tree.map(jnp.from_dlpack, first), run)


def _as_tensor(array: jax.Array) -> Any:
    import torch

    if array.dtype not in FP8:
        return torch.from_dlpack(array)
    # DLPack has fp8 types only in its newer versions.
    return torch.from_dlpack(array.view(jnp.uint8)).view(getattr(torch, array.dtype.name))


def _tokamax(case: Case, inputs: InputSets) -> Contender:
    """It has no plain dense product, so it runs that as a grouped one with a single group."""
    import tokamax

    if isinstance(case, Ragged):
        return _in_jax(functools.partial(case.through, tokamax.ragged_dot), case, inputs)
    if isinstance(case, Gated):
        # It takes both weights in one array, which a model would store so.
        stacked: InputSets = [(x, jnp.stack(weights, axis=1)) for x, *weights in inputs]
        gated = functools.partial(tokamax.gated_linear_unit, activation=jax.nn.silu)
        return _in_jax(gated, case, stacked)
    if not isinstance(case, Product) or case.order != "NN" or case.batch is not None:
        raise NotApplicable

    def multiply(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return tokamax.ragged_dot(lhs, rhs[None], jnp.array([case.m], jnp.int32))

    return _in_jax(multiply, case, inputs)


def _pallas_example(case: Case, inputs: InputSets) -> Contender:
    """JAX's own Hopper kernels, each in one fixed configuration."""
    if jax.default_backend() == "gpu":
        if isinstance(case, Product):
            return _in_jax(_pallas_matmul(case), case, inputs)
        if isinstance(case, Ragged):
            return _in_jax(_pallas_ragged_dot(case), case, inputs)
    raise NotApplicable


def _pallas_matmul(case: Product) -> Callable[..., Result]:
    divides = case.m % 256 == 0 and case.n % 256 == 0 and case.k % 64 == 0
    plain = case.order == "NN" and case.batch is None and case.dtype != "float32"
    if not divides or not plain:
        raise NotApplicable
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as example

    config = example.TuningConfig(
        tile_m=128,
        tile_n=128,
        tile_k=64,
        max_concurrent_steps=4,
        grid_tile_width=8,
        cluster_dimension=example.MatmulDimension.M,
    )
    return lambda lhs, rhs: example.matmul(lhs, rhs, None, config)


def _pallas_ragged_dot(case: Ragged) -> Callable[..., Result]:
    if case.backward or case.n % 128 or case.k % 64:
        raise NotApplicable
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu as example

    def ragged_dot(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        return example.ragged_dot(
            lhs,
            rhs,
            group_sizes=sizes,
            block_m=128,
            block_n=128,
            block_k=64,
            max_concurrent_steps=6,
            grid_block_n=8,
        )

    return functools.partial(case.through, ragged_dot)


# Beside XLA. By name: the module that the peer needs, and its set-up.
_PEERS: dict[str, tuple[str, Callable[[Case, InputSets], Contender]]] = {
    "torch": ("torch", _torch),
    "tokamax": ("tokamax", _tokamax),
    "pallas": ("absl", _pallas_example),
}
PEERS = "xla", *_PEERS


def installed_peers() -> list[str]:
    others = (name for name, (module, _) in _PEERS.items() if importlib.util.find_spec(module))
    return ["xla", *others]


def peer(name: str, case: Case, inputs: InputSets) -> Contender:
    return _PEERS[name][1](case, inputs)
