"""What a plan needs to know about a GPU."""

import dataclasses
import re
from typing import Any, Self

import jax

AMPERE, HOPPER = (8, 0), (9, 0)
# This is an H100 SXM's. It only steers the choice of tile: the launcher fits the grid to the card.
_ASSUMED_SM_COUNT = 132
# The most shared memory for one block. The launcher knows the figure of a card that is not listed.
MAX_SHARED_BYTES = 227 * 1024
_LESS_SHARED_KIB = {
    (7, 5): 64,
    **dict.fromkeys(((8, 0), (8, 7)), 163),
    **dict.fromkeys(((8, 6), (8, 8), (8, 9), (12, 0), (12, 1)), 99),
}


@dataclasses.dataclass(frozen=True)
class Card:
    compute_capability: tuple[int, int]
    sm_count: int = _ASSUMED_SM_COUNT
    name: str | None = None
    """The model, where the card is a real one."""

    @classmethod
    def from_arch(cls, arch: str) -> Self:
        match = re.fullmatch(r"sm_(\d{1,2})(\d)[af]?", arch) if isinstance(arch, str) else None
        if match is None:
            raise ValueError(f'arch must name an architecture, such as "sm_90a"; got {arch!r}')
        return cls((int(match[1]), int(match[2])))

    @classmethod
    def from_device(cls, device: Any) -> Self | None:
        """The card behind a JAX device, or None if that is not an NVIDIA GPU."""
        match = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
        if match is None:
            return None
        return cls(
            (int(match[1]), int(match[2])),
            getattr(device, "core_count", _ASSUMED_SM_COUNT),
            getattr(device, "device_kind", None),
        )

    @classmethod
    def present(cls) -> Self | None:
        return cls.from_device(jax.local_devices()[0])

    @property
    def shared_bytes(self) -> int:
        return _LESS_SHARED_KIB.get(self.compute_capability, 0) * 1024 or MAX_SHARED_BYTES

    @property
    def has_tmem(self) -> bool:
        """Whether it is a data-centre Blackwell."""
        return self.compute_capability[0] == 10

    @property
    def has_tma_gemm(self) -> bool:
        """Whether it has wgmma or tensor memory, and so can run every family of ours."""
        return self.compute_capability == HOPPER or self.has_tmem

    @property
    def arch(self) -> str:
        major, minor = self.compute_capability
        return f"sm_{major}{minor}{'a' if major >= 9 else ''}"
