"""The state of one cluster, and how a warp steps through its instructions."""

import collections
import dataclasses
import functools

import numpy as np

LANES = np.arange(32, dtype=np.uint64)
ALL = np.ones(32, bool)
POISON = 0xFF  # NaN in every float type
# As on an H100: the rank is in the top byte, and the first kilobyte is the system's.
RANK_SHIFT, SHARED_BASE = 24, 0x400
BUFFER_SHIFT = 40
PARAMETER_STRIDE = 4096

INSTRUCTIONS = {}
# By the first parts of an opcode: those that the whole warp must reach together.
CONVERGENT = set()


class Fault(Exception):
    pass


class Blocked(Exception):
    """The instruction cannot go on yet, and will be tried again."""


def instruction(*names, convergent=False):
    """Registers `run(warp, opcode, *operands)` for the opcodes that start with one of `names`."""

    def register(run):
        for name in names:
            INSTRUCTIONS[tuple(name.split("."))] = run
        if convergent:
            CONVERGENT.add(run)
        return run

    return register


@functools.cache
def _handler(opcode):
    for length in range(len(opcode), 0, -1):
        if opcode[:length] in INSTRUCTIONS:
            return INSTRUCTIONS[opcode[:length]]
    raise NotImplementedError(f"the simulator lacks {'.'.join(opcode)}")


@functools.cache
def _constant(value):
    return np.full(32, value, np.uint64)


@dataclasses.dataclass
class Cta:
    rank: int
    shared: np.ndarray
    names: dict[str, int]
    """Special registers and symbols that are the same for all its threads."""
    live_warps: int
    mbarriers: dict = dataclasses.field(default_factory=dict)


class Cluster:
    def __init__(self, buffers, parameters):
        self.buffers = buffers
        self.parameters = parameters
        self.ctas = []
        self.arrivals = collections.Counter()
        """By barrier: the warps that have ever arrived."""
        self.in_flight = []
        """TMA loads, each a function that lands it."""

    def locate(self, space, addresses, size):
        """The memory that holds aligned accesses of `size` bytes, and their bytes' indices."""
        addresses = np.asarray(addresses, np.int64)
        if space == "global":
            number = int(addresses.flat[0]) >> BUFFER_SHIFT
            memory = self.buffers[number - 1] if 0 < number <= len(self.buffers) else ()
            offsets = addresses - (number << BUFFER_SHIFT)
        else:
            cta = self.cta_at(int(addresses.flat[0]))
            memory, offsets = cta.shared, addresses - (cta.rank << RANK_SHIFT) - SHARED_BASE
        if offsets.min() < 0 or offsets.max() + size > len(memory):
            raise Fault(f"an access to {space} memory is out of bounds")
        if (offsets % size).any():
            raise Fault(f"an access to {space} memory is misaligned")
        return memory, offsets[..., None] + np.arange(size)

    def cta_at(self, address):
        rank = address >> RANK_SHIFT
        if rank >= len(self.ctas) or not self.ctas[rank].live_warps:
            raise Fault(f"CTA {rank} has exited, or is not in the cluster")
        return self.ctas[rank]


class Warp:
    def __init__(self, program, cluster, cta, index):
        self.program, self.cluster, self.cta, self.index = program, cluster, cta, index
        self.registers = {name: _constant(value) for name, value in cta.names.items()}
        self.registers["%tid.x"] = LANES + np.uint64(32 * index)
        self.paths = {0: ALL}
        """The lanes that stand at each instruction."""
        self.active = ALL
        self.state = collections.defaultdict(list)
        """Whatever an instruction has to remember, by topic."""

    def __getitem__(self, operand):
        if isinstance(operand, int):
            return _constant(operand)
        if operand[0] == "!":
            return self[operand[1:]] ^ np.uint64(1)
        return self.registers.get(operand, _constant(2**64 - 1))

    def __setitem__(self, name, values):
        values = values.astype(np.uint64, copy=False)
        self.registers[name] = (
            values if self.active is ALL else np.where(self.active, values, self[name])
        )

    def addresses(self, address):
        """Those of the active lanes."""
        return self[address.base][self.active].astype(np.int64) + address.offset

    def scalar(self, operand):
        """The value in the only active lane, or the one that all of them have."""
        values = self[operand][self.active]
        assert (values == values[0]).all(), "the simulator takes one value for the whole warp"
        return int(values[0])

    def step(self):
        """Runs one instruction, on the earliest path that can go on. False if none can."""
        for at in sorted(self.paths):
            try:
                self._run(at)
            except Blocked:
                continue
            except Fault as fault:
                raise Fault(f"{fault}: {self}, at {self.program[at].text}") from None
            return True
        return False

    def _run(self, at):
        _, guard, opcode, operands = self.program[at]
        lanes = self.active = self.paths[at]
        if guard:
            self.active = lanes & (self[guard] != 0)
        branches = opcode[0] in ("bra", "ret")
        if not branches and (self.active is ALL or self.active.any()):
            run = _handler(opcode)
            if run in CONVERGENT and lanes is not ALL:
                raise Blocked
            run(self, opcode, *operands)
        del self.paths[at]
        self._join(at + 1, lanes & ~self.active if branches else lanes)
        if opcode[0] == "bra":
            self._join(operands[0], self.active)

    def _join(self, at, lanes):
        if lanes is not ALL:
            if not lanes.any():
                return
            lanes = lanes | self.paths.get(at, False)
        self.paths[at] = ALL if lanes is ALL or lanes.all() else lanes

    def __str__(self):
        return f"warp {self.index} of CTA {self.cta.rank}"
