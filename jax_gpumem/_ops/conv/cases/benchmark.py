"""The benchmark's convolutions. All are bfloat16, channels-last and padded by half the window."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import BF16, Inputs, OneOp, Result, Table, size
from jax_gpumem._timing import normal


@dataclasses.dataclass(frozen=True)
class Conv(OneOp):
    """The inputs are the images, the filter, and that again in the order that PyTorch prefers."""

    batch: int
    image: tuple[int, ...]
    inputs: int
    outputs: int
    window: int = 3
    stride: int = 1

    ops = gm.conv_general_dilated, lax.conv_general_dilated
    usage = "conv Bx[Dx][Hx]W <in>-><out> k<window> s<stride>"
    pattern = (
        rf"conv {size('batch')}(?P<image>(x[1-9]\d*){{1,3}})"
        f" {size('inputs')}->{size('outputs')} k{size('window')} s{size('stride')}"
    )

    def __str__(self) -> str:
        images = "x".join(map(str, (self.batch, *self.image)))
        return f"conv {images} {self.inputs}->{self.outputs} k{self.window} s{self.stride}"

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple((side - self.window % 2) // self.stride + 1 for side in self.image)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        return *(self.window for _ in self.image), self.inputs, self.outputs

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.positions) * math.prod(self.filter_shape)

    @property
    def input_bytes(self) -> int:
        images = self.batch * math.prod(self.image) * self.inputs
        return (images + math.prod(self.filter_shape)) * BF16.itemsize

    def draw_inputs(self, key: jax.Array) -> Inputs:
        shapes = (self.batch, *self.image, self.inputs), self.filter_shape
        x, w = map(functools.partial(normal, dtype=BF16), jax.random.split(key), shapes)
        return x, w, jnp.moveaxis(w, -1, 0)

    def through(self, op: Callable[..., Any], *inputs: Any) -> Result:
        rank, half = len(self.image), self.window // 2
        axes = "DHW"[-rank:]
        numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        strides, padding = (self.stride,) * rank, ((half, half),) * rank
        return op(*inputs[:2], strides, padding, dimension_numbers=numbers)

    def reference(self, *inputs: jax.Array) -> Result:
        """One product for each tap, so that it shares nothing with the peers' cuDNN."""
        x, w, _ = inputs
        padded = jnp.pad(x, [(0, 0), *[(self.window // 2,) * 2] * len(self.image), (0, 0)])

        def product(tap: tuple[int, ...]) -> jax.Array:
            starts = zip(tap, self.positions, strict=True)
            spans = (slice(start, start + n * self.stride, self.stride) for start, n in starts)
            return padded[:, *spans] @ w[tap]

        return functools.reduce(jnp.add, map(product, np.ndindex(w.shape[:-2])))

    def torch(self, *tensors: Any) -> Any:
        import torch

        torch.backends.cudnn.benchmark = True  # As XLA does, it times cuDNN's kernels first.
        x, _, w = (tensor.movedim(-1, 1) for tensor in tensors)
        convolve = getattr(torch.nn.functional, f"conv{len(self.image)}d")
        return convolve(x, w, stride=self.stride, padding=self.window // 2).movedim(1, -1)


TABLES = {
    "conv": Table(
        Conv(128, (56, 56), 64, 64),
        Conv(128, (28, 28), 128, 128),
        Conv(128, (14, 14), 256, 256),
        Conv(16, (64, 64), 320, 320),
        Conv(128, (56, 56), 128, 128, stride=2),
        rank=40,
    ),
}
