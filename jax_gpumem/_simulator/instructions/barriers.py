"""The named barriers of a CTA, and the barrier of a cluster."""

from collections.abc import Callable

from jax_gpumem._simulator import ordering
from jax_gpumem._simulator.decoding import Instruction, Run, instruction
from jax_gpumem._simulator.dtypes import DTYPES
from jax_gpumem._simulator.faults import Fault
from jax_gpumem._simulator.instructions import collectives
from jax_gpumem._simulator.lanes import ALL_LANES, WARP_SIZE, in_every_lane, mask_of
from jax_gpumem._simulator.machine import Cluster, Cta
from jax_gpumem._simulator.warp import Waiting, Warp

_BARRIERS_IN_CTA = 16
_TALLIES: dict[str, Callable[[int, int], int]] = {
    "popc": lambda ayes, voters: ayes,
    "and": lambda ayes, voters: ayes == voters,
    "or": lambda ayes, voters: ayes > 0,
}


class _Round:
    """One use of a barrier."""

    def __init__(self, owner: Cta | Cluster, cluster: Cluster, threads: int | None) -> None:
        """With no count of `threads`, it waits for all of the owner's that have not exited."""
        self._owner, self._cluster, self.threads = owner, cluster, threads
        self._arrived: set[Warp] = set()
        self._arrivals, self._clock = 0, cluster.new_clock()
        self._has_everyone = False
        self.ayes = self.voters = 0

    def arrive(self, warp: Warp) -> None:
        self._arrived.add(warp)
        self._arrivals += WARP_SIZE  # However many of its lanes are left.
        ordering.merge(self._clock, warp.publish())
        self.is_complete()  # Warps that exit from now on must not count.

    def is_complete(self) -> bool:
        if self.threads is not None:
            return self._arrivals >= self.threads
        if not self._has_everyone and self._owner.live_warps <= self._arrived:
            self._has_everyone = True
            ordering.merge(self._clock, self._cluster.exits_clock)
        return self._has_everyone

    def wait(self, warp: Warp, name: str) -> Waiting:
        while not self.is_complete():
            yield name
        warp.acquire(self._clock)


class _Rounds(dict[int, _Round]):
    """The latest round of each barrier of a CTA or a cluster."""

    def __init__(self, owner: Cta | Cluster) -> None:
        self._owner = owner

    def arrive(self, warp: Warp, number: int, threads: int | None) -> _Round:
        if number not in self or self[number].is_complete():
            self[number] = _Round(self._owner, warp.cluster, threads)
        if threads and threads != (self[number].threads or threads):
            raise Fault(
                f"barrier {number} is given {threads} threads, while others wait there for"
                f" {self[number].threads}"
            )
        self[number].arrive(warp)
        return self[number]


@instruction("bar", "barrier")
def _named_barrier(op: Instruction) -> Run:
    op.ignore("cta", "aligned")
    kind, operands = op.need("sync", "arrive", "red"), op.operands
    votes = []
    if kind == "red":
        tally, type_ = _TALLIES[op.need(*_TALLIES)], op.type()
        result, *operands, vote = operands
        write, votes = op.target(result, type_), [op.source(vote, "pred")]
    read_number, *read_threads = map(op.uniform, operands)

    def run(warp: Warp) -> Waiting:
        number, threads = read_number(warp), read_threads[0](warp) if read_threads else None
        if number >= _BARRIERS_IN_CTA or (threads or 0) % WARP_SIZE:
            raise Fault(
                f"a barrier has a number below {_BARRIERS_IN_CTA} and counts whole warps, but this"
                f" is barrier {number} for {threads} threads"
            )
        meeting = collectives.arrive(warp, f"bar {number}", ALL_LANES, [x(warp) for x in votes])
        yield from collectives.wait(warp, meeting)
        if meeting.outcome is None:
            meeting.outcome = warp.cta.state(_Rounds).arrive(warp, number, threads or None)
            if votes:
                meeting.outcome.ayes += (mask_of(meeting.values[0]) & meeting.arrived).bit_count()
                meeting.outcome.voters += meeting.arrived.bit_count()
        round_: _Round = meeting.outcome
        if kind != "arrive":
            yield from round_.wait(warp, f"barrier {number} of its block")
        if votes:
            write(warp, in_every_lane(int(tally(round_.ayes, round_.voters)), DTYPES[type_]))

    return run


class _Arrivals(list[_Round]):
    """The round of the cluster's barrier that a warp has arrived at, and has yet to wait for."""

    def __init__(self, warp: Warp) -> None:
        super().__init__()


@instruction("barrier.cluster")
def _cluster_barrier(op: Instruction) -> Run:
    op.ignore("aligned", "release", "relaxed", "acquire")
    kind = op.need("arrive", "wait")

    def run(warp: Warp) -> Waiting:
        meeting = collectives.arrive(warp, f"cluster {kind}", ALL_LANES)
        yield from collectives.wait(warp, meeting)
        if meeting.outcome is None:
            pending = warp.state(_Arrivals)
            if bool(pending) != (kind == "wait"):
                raise Fault("a warp must arrive at the cluster's barrier and wait for it by turns")
            if kind == "arrive":
                pending.append(warp.cluster.state(_Rounds).arrive(warp, 0, None))
            meeting.outcome = pending.pop() if kind == "wait" else pending[0]
        if kind == "wait":
            yield from meeting.outcome.wait(warp, "the cluster's barrier")

    return run
