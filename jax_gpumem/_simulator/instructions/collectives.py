"""Instructions in which the lanes of a warp exchange values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_gpumem._simulator.decoding import Instruction, Read, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions.atomics import REDUCTIONS
from jax_gpumem._simulator.instructions.control import lanes_by_value
from jax_gpumem._simulator.lanes import (
    ALL_LANES,
    LANE_IDS,
    WARP_SIZE,
    first_lane,
    flags_of,
    in_every_lane,
    lanes_of,
    mask_of,
)
from jax_gpumem._simulator.warp import Waiting, Warp

_U32, _LANES = DTYPES["u32"], LANE_IDS.astype(np.int32)
_NO_VALUE = in_every_lane(-1, _U32)


@dataclasses.dataclass
class Meeting:
    """Lanes that run one kind of instruction together, though perhaps at different places."""

    members: int
    arrived: int
    values: Sequence[np.ndarray]
    outcome: Any = None
    """For the first lanes that leave to tell the rest."""


class _Meetings(dict[tuple[str, int], Meeting]):
    def __init__(self, warp: Warp) -> None:
        super().__init__()


def arrive(warp: Warp, kind: str, members: int, values: Sequence[np.ndarray] = ()) -> Meeting:
    """Adds the active lanes, with their part of `values`."""
    if warp.active & ~members:
        lane = first_lane(warp.active & ~members)
        raise Fault(f"a thread is not in its own mask, {members:#010x}", lane=lane)
    if not members & warp.live & ~warp.active:
        return Meeting(members, warp.active, values)
    meetings = warp.state(_Meetings)
    meeting = meetings.get((kind, members))
    if meeting is None or _is_complete(warp, meeting):
        meeting = meetings[kind, members] = Meeting(members, 0, values)
    flags = flags_of(warp.active)
    meeting.arrived |= warp.active
    meeting.values = [np.where(flags, *pair) for pair in zip(values, meeting.values, strict=True)]
    return meeting


def wait(warp: Warp, meeting: Meeting) -> Waiting:
    while not _is_complete(warp, meeting):
        yield f"the lanes {meeting.members & warp.live & ~meeting.arrived:#010x} of its warp"


def _is_complete(warp: Warp, meeting: Meeting) -> bool:
    return not meeting.members & warp.live & ~meeting.arrived


def _collective(op: Instruction, conclude: Callable[..., None], *reads: Read) -> Run:
    """Calls `conclude(warp, lanes that came, *their values)`. The last operand is the mask."""
    read_masks = op.source(op.operands[-1], "u32")
    everyone = in_every_lane(ALL_LANES, _U32).tobytes()

    def in_groups(warp: Warp, masks: np.ndarray, values: list[np.ndarray]) -> Waiting:
        active, meetings = warp.active, []
        for members, lanes in lanes_by_value(warp, masks).items():
            warp.activate(lanes)
            meetings.append((lanes, arrive(warp, op.opcode, members, values)))
        warp.activate(active)
        for lanes, meeting in meetings:
            yield from wait(warp, meeting)
            warp.activate(lanes)
            conclude(warp, meeting.arrived, *meeting.values)
            warp.activate(active)

    def run(warp: Warp) -> Waiting | None:
        masks, values = read_masks(warp), [read(warp) for read in reads]
        if warp.active != warp.live or masks.tobytes() != everyone:
            return in_groups(warp, masks, values)
        conclude(warp, warp.active, *values)
        return None

    return run


@instruction("bar.warp.sync")
def _sync_warp(op: Instruction) -> Run:
    return _collective(op, lambda warp, members: None)


@instruction("shfl.sync")
def _shuffle(op: Instruction) -> Run:
    mode, type_ = op.need("idx", "up", "down", "bfly"), op.type()
    writes = list(op.operands[0]) if isinstance(op.operands[0], list) else [op.operands[0], "_"]
    write, write_in_range = op.target(writes[0], type_), op.target(writes[1], "pred")
    read_lane, read_limits = (op.source(x, "s32") for x in op.operands[2:4])

    def conclude(warp: Warp, members: int, values: np.ndarray) -> None:
        sources, in_range = _sources(mode, read_lane(warp).tobytes(), read_limits(warp).tobytes())
        if members != ALL_LANES:
            values = np.where(flags_of(members), values, _NO_VALUE)
        write(warp, values.take(sources))
        write_in_range(warp, in_range)

    return _collective(op, conclude, op.source(op.operands[1], type_))


@functools.lru_cache(1024)
def _sources(mode: str, lanes: bytes, limits: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The lane that each lane reads, and whether the one that it asked for is in its segment."""
    given, fields = np.frombuffer(lanes, np.int32) & 31, np.frombuffer(limits, np.int32)
    segment = fields >> 8 & 31
    first = _LANES & segment
    bound = first | fields & 31 & ~segment
    asked = {
        "up": _LANES - given,
        "down": _LANES + given,
        "bfly": _LANES ^ given,
        "idx": first | given & ~segment,
    }[mode]
    in_range = asked >= bound if mode == "up" else asked <= bound
    return np.where(in_range, asked, _LANES).astype(np.intp), in_range


@instruction("vote.sync")
def _vote(op: Instruction) -> Run:
    counts: dict[str, Callable[[int, int], int]] = {
        "ballot": lambda ayes, members: ayes,
        "all": lambda ayes, members: ayes == members,
        "any": lambda ayes, members: ayes != 0,
        "uni": lambda ayes, members: ayes in (0, members),
    }
    count, type_ = counts[op.need(*counts)], op.type()
    write = op.target(op.operands[0], type_)

    def conclude(warp: Warp, members: int, votes: np.ndarray) -> None:
        write(warp, in_every_lane(int(count(mask_of(votes) & members, members)), DTYPES[type_]))

    return _collective(op, conclude, op.source(op.operands[1], "pred"))


@instruction("match")
def _match(op: Instruction) -> Run:
    op.need("sync")
    needs_all = op.need("any", "all") == "all"
    results = list(op.operands[0]) if isinstance(op.operands[0], list) else [op.operands[0], "_"]
    write, write_all_match = op.target(results[0], "b32"), op.target(results[1], "pred")

    def conclude(warp: Warp, members: int, values: np.ndarray) -> None:
        alike = np.packbits(values[:, None] == values, axis=1, bitorder="little")
        masks = alike.view(_U32)[:, 0] & np.uint32(members)
        write(warp, masks * (masks == members) if needs_all else masks)
        write_all_match(warp, masks == members)

    return _collective(op, conclude, op.source(op.operands[1], op.type()))


@instruction("redux.sync", types=("s32", "u32", "b32"))
def _reduce(op: Instruction) -> Run:
    combine, type_ = REDUCTIONS[op.need("add", "min", "max", "and", "or", "xor")], op.type()
    write = op.target(op.operands[0], type_)

    def conclude(warp: Warp, members: int, values: np.ndarray) -> None:
        write(warp, np.full(WARP_SIZE, functools.reduce(combine, values.take(lanes_of(members)))))

    return _collective(op, conclude, op.source(op.operands[1], type_))


@instruction("elect.sync")
def _elect(op: Instruction) -> Run:
    write_leader, write_won = map(op.target, op.operands[0], ("u32", "pred"))

    def conclude(warp: Warp, members: int) -> None:
        write_leader(warp, in_every_lane(first_lane(members), _U32))
        write_won(warp, flags_of(members & -members))

    return _collective(op, conclude)


@instruction("activemask")
def _active_mask(op: Instruction) -> Run:
    write = op.target(op.operands[0], op.type())
    return lambda warp: write(warp, in_every_lane(warp.active, _U32))
