"""The benchmark's layers that apply an activation to a product. All are bfloat16."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import BF16, MNK, Case, Inputs, OneOp, Result, forward_and_backward
from jax_gpumem._options import Implementation
from jax_gpumem._timing import normal

Shapes = tuple[tuple[int, ...], ...]

_EPILOGUES: dict[str, Callable[..., jax.Array]] = {
    "bias_gelu": lambda product, bias: jax.nn.gelu(product + bias),
    "relu2": lambda product: jax.nn.relu(product) ** 2,
    "bias_silu_residual": lambda product, bias, residual: jax.nn.silu(product + bias) + residual,
}


def _swiglu(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> jax.Array:
    return jax.nn.silu(x @ w_gate) * (x @ w_up)


def _unfused(x: jax.Array, w: jax.Array, epilogue: Callable[..., Any], *operands: Any) -> Any:
    return epilogue(x @ w, *operands)


@dataclasses.dataclass(frozen=True)
class _Layer(Case):
    """M rows of K features, which its first weights take to N."""

    name: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.name} {self.m}x{self.n}x{self.k}"

    @property
    @abc.abstractmethod
    def weight_shapes(self) -> Shapes: ...

    @property
    def other_shapes(self) -> Shapes:
        """The shapes of the inputs after `x` and the weights."""
        return ()

    @property
    def flops(self) -> int:
        return 2 * self.m * sum(map(math.prod, self.weight_shapes))

    def draw_inputs(self, key: jax.Array) -> Inputs:
        """Weights are scaled so that the products fall where an activation curves."""
        scaled = [
            ((self.m, self.k), 1.0),
            *((shape, shape[0] ** -0.5) for shape in self.weight_shapes),
            *((shape, 1.0) for shape in self.other_shapes),
        ]
        return tuple(
            (normal(own, shape, jnp.float32) * scale).astype(BF16)
            for own, (shape, scale) in zip(jax.random.split(key, len(scaled)), scaled, strict=True)
        )


class Fused(_Layer, OneOp):
    ops = gm.fused_matmul, _unfused
    usage = f"fused {'|'.join(_EPILOGUES)} MxNxK"
    pattern = f"(?P<name>fused ({'|'.join(_EPILOGUES)})) {MNK}"

    @property
    def epilogue(self) -> str:
        return self.name.removeprefix("fused ")

    @property
    def weight_shapes(self) -> Shapes:
        return ((self.k, self.n),)

    @property
    def other_shapes(self) -> Shapes:
        shapes = {"bias": (self.n,), "residual": (self.m, self.n)}
        return tuple(shape for word, shape in shapes.items() if word in self.epilogue)

    def through(self, op: Callable[..., Any], *inputs: Any) -> Result:
        return op(*inputs[:2], _EPILOGUES[self.epilogue], *inputs[2:])

    def torch(self, *tensors: Any) -> Any:
        """cuBLASLt fuses a bias, and after it ReLU or GELU. The rest is done in place."""
        import torch

        x, w, *operands = tensors
        if self.epilogue == "bias_gelu":
            return torch._addmm_activation(operands[0], x, w, use_gelu=True)
        if self.epilogue == "relu2":
            return torch._addmm_activation(x.new_zeros(self.n), x, w).square_()
        bias, residual = operands
        return torch.nn.functional.silu(torch.addmm(bias, x, w), inplace=True).add_(residual)


class Gated(_Layer, OneOp):
    ops = gm.gated_matmul, _swiglu
    usage, pattern = "gated MxNxK", f"(?P<name>gated) {MNK}"

    @property
    def weight_shapes(self) -> Shapes:
        return ((self.k, self.n),) * 2

    def torch(self, *tensors: Any) -> Any:
        import torch

        x, w_gate, w_up = tensors
        return torch.nn.functional.silu(x @ w_gate, inplace=True).mul_(x @ w_up)

    def stored_for_tokamax(self, *inputs: jax.Array) -> Inputs:
        return inputs[0], jnp.stack(inputs[1:], axis=1)

    def tokamax(self, library: Any, *inputs: jax.Array) -> Result:
        return library.gated_linear_unit(*inputs, activation=jax.nn.silu)


class Mlp(_Layer):
    """Forward and backward, from K features to N and back. It gives the output and each gradient.

    The last input is the output's cotangent. Only the GELU has biases.
    """

    usage, pattern = "mlp gelu|swiglu MxNxK", f"(?P<name>mlp (gelu|swiglu)) {MNK}"

    @property
    def gated(self) -> bool:
        return self.name == "mlp swiglu"

    @property
    def weight_shapes(self) -> Shapes:
        return *[(self.k, self.n)] * (2 if self.gated else 1), (self.n, self.k)

    @property
    def other_shapes(self) -> Shapes:
        biases = () if self.gated else ((self.n,), (self.k,))
        return *biases, (self.m, self.k)

    @property
    def flops(self) -> int:
        return 3 * super().flops

    def _through(self, ops: Iterable[Callable[..., jax.Array]], inputs: Inputs) -> Result:
        matmul, fused, gated = ops

        def gelu(*parameters: jax.Array) -> jax.Array:
            x, w_up, w_down, b_up, b_down = parameters
            return fused(fused(x, w_up, _EPILOGUES["bias_gelu"], b_up), w_down, jnp.add, b_down)

        def swiglu(*parameters: jax.Array) -> jax.Array:
            return matmul(gated(*parameters[:3]), parameters[3])

        return forward_and_backward(swiglu if self.gated else gelu, inputs)

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        ops: Any = gm.matmul, gm.fused_matmul, gm.gated_matmul
        return self._through((partial(op, implementation=implementation) for op in ops), inputs)

    def xla(self, *inputs: jax.Array) -> Result:
        return self._through((jnp.matmul, _unfused, _swiglu), inputs)
