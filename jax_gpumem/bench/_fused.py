"""The workloads that apply an activation to a product. All are bfloat16."""

import abc
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

import jax_gpumem as gm
from jax_gpumem._options import Implementation
from jax_gpumem._timing import normal
from jax_gpumem.bench._case import Case, Inputs, Result, forward_and_backward

_DTYPE = jnp.dtype(jnp.bfloat16)
Shapes = tuple[tuple[int, ...], ...]

_EPILOGUES: dict[str, Callable[..., jax.Array]] = {
    "bias_gelu": lambda product, bias: jax.nn.gelu(product + bias),
    "relu2": lambda product: jax.nn.relu(product) ** 2,
    "bias_silu_residual": lambda product, bias, residual: jax.nn.silu(product + bias) + residual,
}


@dataclasses.dataclass(frozen=True)
class _Layer(Case):
    """M rows of K features, which its first weights take to N."""

    names: ClassVar[tuple[str, ...]]
    name: str
    m: int
    n: int
    k: int

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Reads a name in lower case, such as "fused relu2 8192x8192x2048"."""
        match = re.fullmatch(rf"({'|'.join(cls.names)}) ([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)
        return cls(match[1], *map(int, match.groups()[1:])) if match else None

    def __str__(self) -> str:
        return f"{self.name} {self.m}x{self.n}x{self.k}"

    @property
    @abc.abstractmethod
    def weight_shapes(self) -> Shapes: ...

    @property
    def other_shapes(self) -> Shapes:
        """Of the inputs after `x` and the weights."""
        return ()

    @property
    def flops(self) -> int:
        return 2 * self.m * sum(map(math.prod, self.weight_shapes))

    @property
    def input_bytes(self) -> int:
        shapes = (self.m, self.k), *self.weight_shapes, *self.other_shapes
        return sum(map(math.prod, shapes)) * _DTYPE.itemsize

    @property
    def result_bytes(self) -> int:
        return self.m * self.n * _DTYPE.itemsize

    def draw_inputs(self, key: jax.Array) -> Inputs:
        """Weights are scaled so that the products fall where an activation curves."""
        scaled = [
            ((self.m, self.k), 1.0),
            *((shape, shape[0] ** -0.5) for shape in self.weight_shapes),
            *((shape, 1.0) for shape in self.other_shapes),
        ]
        return tuple(
            (normal(own, shape, jnp.float32) * scale).astype(_DTYPE)
            for own, (shape, scale) in zip(jax.random.split(key, len(scaled)), scaled, strict=True)
        )


class Fused(_Layer):
    names = tuple(f"fused {epilogue}" for epilogue in _EPILOGUES)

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

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        x, w, *operands = inputs
        epilogue = _EPILOGUES[self.epilogue]
        return gm.fused_matmul(x, w, epilogue, *operands, implementation=implementation)

    def xla(self, *inputs: jax.Array) -> Result:
        x, w, *operands = inputs
        return _EPILOGUES[self.epilogue](x @ w, *operands)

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


class Gated(_Layer):
    names = ("gated",)

    @property
    def weight_shapes(self) -> Shapes:
        return ((self.k, self.n),) * 2

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        return gm.gated_matmul(*inputs, implementation=implementation)

    def xla(self, *inputs: jax.Array) -> Result:
        return _swiglu(*inputs)

    def torch(self, *tensors: Any) -> Any:
        import torch

        x, w_gate, w_up = tensors
        return torch.nn.functional.silu(x @ w_gate, inplace=True).mul_(x @ w_up)


class Mlp(_Layer):
    """Forward and backward, from K features to N and back. It gives the output and each gradient.

    The last input is the output's cotangent. Only the GELU has biases.
    """

    names = ("mlp gelu", "mlp swiglu")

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

    @property
    def result_bytes(self) -> int:
        return self.input_bytes

    def ours(self, implementation: Implementation | None, *inputs: jax.Array) -> Result:
        fused = functools.partial(gm.fused_matmul, implementation=implementation)

        def gelu(*parameters: jax.Array) -> jax.Array:
            x, w_up, w_down, b_up, b_down = parameters
            return fused(fused(x, w_up, _EPILOGUES["bias_gelu"], b_up), w_down, jnp.add, b_down)

        def swiglu(*parameters: jax.Array) -> jax.Array:
            hidden = gm.gated_matmul(*parameters[:3], implementation=implementation)
            return gm.matmul(hidden, parameters[3], implementation=implementation)

        return forward_and_backward(swiglu if self.gated else gelu, inputs)

    def xla(self, *inputs: jax.Array) -> Result:
        def gelu(*parameters: jax.Array) -> jax.Array:
            x, w_up, w_down, b_up, b_down = parameters
            return jax.nn.gelu(x @ w_up + b_up) @ w_down + b_down

        def swiglu(*parameters: jax.Array) -> jax.Array:
            return _swiglu(*parameters[:3]) @ parameters[3]

        return forward_and_backward(swiglu if self.gated else gelu, inputs)


def _swiglu(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> jax.Array:
    return jax.nn.silu(x @ w_gate) * (x @ w_up)
