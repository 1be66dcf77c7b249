"""Vector clocks, which say whether one access to shared memory is ordered before another.

Each warp of a cluster is an agent, and its asynchronous operations are a second. An access leaves a
stamp: the agent's time, the statement and the agent, from the high bits to the low. A clock holds,
for each agent, the latest stamp that its owner has synchronised with.
"""

import numpy as np

Clock = np.ndarray

_AGENT_BITS, _STATEMENT_BITS = 10, 22
_AGENT_MASK = 2**_AGENT_BITS - 1
TICK = 1 << _AGENT_BITS + _STATEMENT_BITS
# No clock reaches this time, which is that of a write that has yet to land.
NEVER = TICK << 30


def new_clock(agents: int) -> Clock:
    return np.zeros(agents, np.int64)


def merge(clock: Clock, other: Clock) -> None:
    np.maximum(clock, other, out=clock)


def stamp(time: int, statement: int, agent: int) -> int:
    """`time` is a multiple of `TICK`."""
    return time | statement << _AGENT_BITS | agent


def end_of(time: int) -> int:
    """A clock's entry that covers every stamp of that time."""
    return time + TICK - 1


def statement_and_agent(stamp: int) -> tuple[int, int]:
    return stamp % TICK >> _AGENT_BITS, stamp & _AGENT_MASK


def unordered(stamps: np.ndarray, clock: Clock) -> np.ndarray:
    return stamps > clock.take(stamps & _AGENT_MASK)
