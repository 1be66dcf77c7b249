"""The workloads."""

import dataclasses
import math
import re
from typing import Any, Self

import jax
import jax.numpy as jnp

# Several times the L2 cache, so that no product finds its inputs there.
_ROTATION_BYTES = 200e6
# One call should outlast its own dispatch, even at the card's best rates.
_CALL_SECONDS = 1e-3
_PEAK_FLOPS, _PEAK_BYTES_PER_SECOND = 700e12, 3e12
_MAX_SETS = 128

InputSets = list[tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Case:
    """An M x K by K x N product. In `order`, T marks an operand that is stored transposed."""

    m: int
    n: int
    k: int
    order: str = "NN"
    dtype: str = "bfloat16"
    batch: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads a case's name, such as "NT float32 4096x4096x4096" or "8x512x512x64"."""
        size = r"([1-9]\d*)"
        match = re.fullmatch(
            rf"(?:([nt]{{2}})\s+)?(?:(bfloat16|float16|float32)\s+)?(?:{size}x)?{size}x{size}x{size}",
            text.strip().lower().replace("\N{MULTIPLICATION SIGN}", "x"),
        )
        if match is None:
            raise ValueError(
                f"{text!r} is not of the form '[NN|NT|TN|TT] [bfloat16|float16|float32] [Bx]MxNxK'"
            )
        order, dtype, batch, m, n, k = match.groups()
        return cls(
            int(m),
            int(n),
            int(k),
            (order or cls.order).upper(),
            dtype or cls.dtype,
            int(batch) if batch else None,
        )

    def __str__(self) -> str:
        dtype = "" if self.dtype == Case.dtype else f"{self.dtype} "
        return f"{self.order} {dtype}{'x'.join(map(str, (*self._stack, self.m, self.n, self.k)))}"

    @property
    def _stack(self) -> tuple[int, ...]:
        return () if self.batch is None else (self.batch,)

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        lhs = (self.m, self.k) if self.order[0] == "N" else (self.k, self.m)
        rhs = (self.k, self.n) if self.order[1] == "N" else (self.n, self.k)
        return self._stack + lhs, self._stack + rhs

    @property
    def flops(self) -> int:
        return 2 * math.prod(self._stack) * self.m * self.n * self.k

    @property
    def input_bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * jnp.dtype(self.dtype).itemsize

    @property
    def bytes_moved(self) -> int:
        result = math.prod(self._stack) * self.m * self.n
        return self.input_bytes + result * jnp.dtype(self.dtype).itemsize

    @property
    def compute_bound(self) -> bool:
        return self.flops / _PEAK_FLOPS > self.bytes_moved / _PEAK_BYTES_PER_SECOND

    def as_written(self, lhs: Any, rhs: Any) -> tuple[Any, Any]:
        """Views the stored operands, JAX's or torch's, as [M, K] and [K, N]."""
        return lhs if self.order[0] == "N" else lhs.mT, rhs if self.order[1] == "N" else rhs.mT

    def make_inputs(self) -> InputSets:
        fastest = max(self.flops / _PEAK_FLOPS, self.bytes_moved / _PEAK_BYTES_PER_SECOND)
        count = max(2, _ROTATION_BYTES / self.input_bytes, _CALL_SECONDS / fastest)
        keys = iter(jax.random.split(jax.random.key(0), 2 * _MAX_SETS))

        def normal(shape: tuple[int, ...]) -> jax.Array:
            # Drawn directly in bfloat16, the values would have too few distinct bit patterns.
            return jax.random.normal(next(keys), shape, jnp.float32).astype(self.dtype)

        lhs, rhs = self.shapes
        return [(normal(lhs), normal(rhs)) for _ in range(min(math.ceil(count), _MAX_SETS))]


FAMILIES = {
    "large": (
        Case(2048, 2048, 2048),
        Case(4096, 4096, 4096),
        Case(8192, 8192, 8192),
        Case(8192, 6144, 4096),
        Case(8192, 4096, 14336),
        Case(8192, 4096, 14336, "NT"),
        Case(4096, 14336, 8192, "TN"),
        Case(16384, 3072, 768),
        Case(4096, 4096, 4096, "NT", "float32"),
    ),
    "awkward": (
        Case(1024, 1024, 1024),
        Case(3000, 5000, 7000),
        Case(2176, 2176, 8192),
        Case(8192, 50257, 768),
        Case(4095, 4097, 4099),
        Case(256, 256, 65536),
        Case(1024, 1024, 128, batch=64),
    ),
    "decode": (
        Case(1, 14336, 4096),
        Case(16, 14336, 4096),
        Case(16, 4096, 14336),
        Case(32, 4096, 4096),
        Case(64, 6144, 4096),
        Case(128, 4096, 14336),
    ),
}
