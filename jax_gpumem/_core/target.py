"""Where the computation being lowered will run."""

import dataclasses
import math
from typing import Any

import jax
from jax.interpreters import mlir

from jax_gpumem._card import Card


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    card: Card | None
    partitioned: bool
    """Whether there are several devices that no shard_map has divided the op between."""
    is_export: bool = False


# While tracing.
UNKNOWN = Target("", card=None, partitioned=False)


def target_of(ctx: mlir.LoweringRuleContext, on_cuda: bool, requested: Card | None) -> Target:
    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        mesh = axes.mesh
        parts = math.prod(size for name, size in mesh.shape.items() if name not in axes.manual_axes)
        devices = list(mesh.devices.flat) if isinstance(mesh, jax.sharding.Mesh) else []
    else:
        parts, devices = axes.num_devices, list(axes.device_assignment or [])
    if not on_cuda:
        others = (platform for platform in ctx.module_context.platforms if platform != "cuda")
        # With none, this is a CUDA program's computation on its host.
        return Target(next(others, "cpu"), card=None, partitioned=parts > 1)
    is_export = ctx.module_context.lowering_parameters.for_export
    return Target("cuda", requested or _card_of(devices), parts > 1, is_export)


def _card_of(devices: list[Any]) -> Card | None:
    # An export or an abstract mesh names no devices, or none of the platform it is lowered for.
    cards = _cards(devices) or _cards(jax.local_devices())
    if len({card.compute_capability for card in cards}) != 1:
        return None  # One cubin cannot serve two architectures.
    return min(cards, key=lambda card: card.sm_count)


def _cards(devices: list[Any]) -> list[Card]:
    return [card for card in map(Card.from_device, devices) if card is not None]
