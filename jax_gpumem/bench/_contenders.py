"""Ours and its peers, each set up to run a case on every input set in one dispatch."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_gpumem as gm
from jax_gpumem._options import Implementation
from jax_gpumem.bench._cases import Case, InputSets

Multiply = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Contender:
    first_result: Callable[[], jax.Array]
    """The product of the first input set."""
    run: Callable[[int], None]
    """Multiplies every input set this many times, and waits for the device."""


class NotApplicable(Exception):
    """This peer has no kernel for the case."""


def in_jax(multiply: Multiply, case: Case, inputs: InputSets) -> Contender:
    def product(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return multiply(*case.as_written(lhs, rhs))

    @jax.jit
    def all_products(inputs: InputSets) -> Any:
        # The barrier makes XLA compute the whole of each result, though only a scalar is returned.
        results = lax.optimization_barrier([product(*operands) for operands in inputs])
        return sum(result[(0,) * result.ndim] for result in results)

    def run(times: int) -> None:
        # Results that were kept would move the buffers, and XLA would update its CUDA graph.
        for _ in range(times - 1):
            all_products(inputs)
        all_products(inputs).block_until_ready()

    return Contender(lambda: jax.jit(product)(*inputs[0]), run)


def ours(implementation: Implementation | None, case: Case, inputs: InputSets) -> Contender:
    return in_jax(functools.partial(gm.matmul, implementation=implementation), case, inputs)


def _torch(case: Case, inputs: InputSets) -> Contender:
    import torch

    if jax.default_backend() != "gpu" or not torch.cuda.is_available():
        raise NotApplicable
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
    pairs = [case.as_written(*map(torch.from_dlpack, operands)) for operands in inputs]
    first = torch.matmul(*pairs[0])  # Also sets cuBLAS up, which cannot happen during capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Kept until the capture ends, so that each product has its own result, as in JAX.
        _results = [torch.matmul(*pair) for pair in pairs]

    def run(times: int) -> None:
        for _ in range(times):
            graph.replay()
        torch.cuda.synchronize()

    return Contender(lambda: jnp.from_dlpack(first), run)


def _tokamax(case: Case, inputs: InputSets) -> Contender:
    """It has no dense product, so it runs a grouped one with a single group."""
    import tokamax

    if case.order != "NN" or case.batch is not None:
        raise NotApplicable

    def multiply(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return tokamax.ragged_dot(lhs, rhs[None], jnp.array([case.m], jnp.int32))

    return in_jax(multiply, case, inputs)


def _pallas_example(case: Case, inputs: InputSets) -> Contender:
    """JAX's own Hopper kernel, in one fixed configuration."""
    divides = case.m % 256 == 0 and case.n % 256 == 0 and case.k % 64 == 0
    plain = case.order == "NN" and case.batch is None and case.dtype != "float32"
    if jax.default_backend() != "gpu" or not divides or not plain:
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
    return in_jax(lambda lhs, rhs: example.matmul(lhs, rhs, None, config), case, inputs)


# By name: the module that the peer needs, and its set-up.
_PEERS: dict[str, tuple[str, Callable[[Case, InputSets], Contender]]] = {
    "xla": ("jax", functools.partial(in_jax, jnp.matmul)),
    "torch": ("torch", _torch),
    "tokamax": ("tokamax", _tokamax),
    "pallas": ("absl", _pallas_example),
}


def installed_peers() -> list[str]:
    return [name for name, (module, _) in _PEERS.items() if importlib.util.find_spec(module)]


def peer(name: str, case: Case, inputs: InputSets) -> Contender:
    return _PEERS[name][1](case, inputs)
