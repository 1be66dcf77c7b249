"""Answers two questions from a kernel's PTX: where an address came from, and what is sure to run.

Each answer errs on the side of knowing nothing.
"""

import collections
import functools
import re
from typing import NamedTuple

# A label, or an instruction. Our own markers are comments that are written like instructions.
_STATEMENT = re.compile(
    r"^[\s{}]*(?:(?P<label>\$\w+):|(?:// (?=gpumem\.))?(?:@!?(?P<guard>[%\w]+)\s+)?"
    r"(?P<opcode>[a-z][\w.:]*)(?<!:)(?P<operands>\s[^;]*|);)",
    re.M,
)
_NAME = re.compile(r"(?<![\w.])[%$a-zA-Z_][\w.$]*")
_COPIES = {"mov", "cvta", "selp"}
_ARITHMETIC = {
    *("mov", "cvt", "add", "sub", "mul", "mad", "div", "rem", "min", "max", "shl", "shr", "bfe"),
    *("and", "or", "xor", "not", "setp", "selp", "shfl"),
}
_THREAD_INDICES = {"%tid.x", "%tid.y", "%tid.z", "%laneid"}


class Instruction(NamedTuple):
    guard: str | None
    opcode: str
    operands: str

    @property
    def kind(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def written(self) -> list[str]:
        """The first operand's registers, unless it is an address or the instruction a marker."""
        if self.kind == "gpumem" or self.operands.startswith("["):
            return []
        first = self.operands.partition("}" if self.operands.startswith("{") else ",")[0]
        return _NAME.findall(first)

    @property
    def read(self) -> list[str]:
        return _NAME.findall(self.operands)[len(self.written) :]


def text_of(ptx: str, symbol: str) -> str:
    """The kernel's own PTX, without that of other kernels and of the functions that it calls."""
    from_entry = re.split(rf"\.entry\s+{re.escape(symbol)}\b", ptx)[-1]
    return re.split(r"^\.(?:visible|weak|entry|func|section)\b", from_entry, flags=re.M)[0]


class KernelBody:
    def __init__(self, ptx: str, symbol: str) -> None:
        self._parameter = re.compile(rf"{re.escape(symbol)}_param_(\d+)")
        self.instructions: list[Instruction] = []
        self._labels: dict[str, int] = {}
        self._writers: dict[str, list[Instruction]] = collections.defaultdict(list)
        for match in _STATEMENT.finditer(text_of(ptx, symbol)):
            if match["label"]:
                self._labels[match["label"]] = len(self.instructions)
                continue
            instruction = Instruction(match["guard"], match["opcode"], match["operands"].strip())
            self.instructions.append(instruction)
            for register in instruction.written:
                self._writers[register].append(instruction)

    def parameters_at(self, register: str) -> set[int | None]:
        """The parameters whose address the register may hold. None stands for any other value."""
        found: set[int | None] = set()
        seen, pending = set(), [register]
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            if match := self._parameter.fullmatch(name):
                found.add(int(match[1]))
            elif name not in self._writers:
                found.add(None)
            for writer in self._writers.get(name, ()):
                if writer.kind in _COPIES:
                    pending += (x.strip() for x in writer.operands.split(",")[1:3])
                else:
                    found.add(None)
        return found

    def is_sure_to_run(self, place: int) -> bool:
        """Whether some thread gets to this instruction, whatever the arguments and the block."""
        if not self._is_by_thread(self.instructions[place].guard):
            return False
        # A branch on data counts only if both of its ways lead there.
        excluded: set[int] = set()
        while True:
            leading = self._leading_to(place, excluded)
            escapes = {
                branch
                for branch in leading - {place}
                if not leading.issuperset(self._successors[branch])
                and not self._is_by_thread(self.instructions[branch].guard)
            }
            if not escapes:
                return 0 in leading
            excluded |= escapes

    def _leading_to(self, place: int, excluded: set[int]) -> set[int]:
        leading, pending = set(), [place]
        while pending:
            if (current := pending.pop()) not in leading and current not in excluded:
                leading.add(current)
                pending += self._predecessors[current]
        return leading

    @functools.cached_property
    def _successors(self) -> list[list[int]]:
        """For each instruction, those that can follow it. The end of the list means an exit."""
        end = len(self.instructions)

        def after(place: int, instruction: Instruction) -> list[int]:
            # A label that is not the compiler's is within one asm statement.
            if instruction.kind == "bra" and instruction.operands in self._labels:
                target = self._labels[instruction.operands]
            elif instruction.kind in ("ret", "exit", "trap", "brx"):
                target = end
            else:
                return [place + 1]
            return [target, place + 1] if instruction.guard else [target]

        return [after(*pair) for pair in enumerate(self.instructions)]

    @functools.cached_property
    def _predecessors(self) -> dict[int, list[int]]:
        predecessors = collections.defaultdict(list)
        for place, successors in enumerate(self._successors):
            for successor in successors:
                predecessors[successor].append(place)
        return predecessors

    def _is_by_thread(self, register: str | None) -> bool:
        """Whether its value follows from the thread's index alone, as a warp's role does."""
        seen, pending = set(), [register] if register else []
        while pending:
            if (name := pending.pop()) in seen or name in _THREAD_INDICES:
                continue
            seen.add(name)
            writers = self._writers.get(name, [])
            if writers and all(writer.kind == "elect" for writer in writers):
                continue
            if len(writers) != 1 or writers[0].guard or writers[0].kind not in _ARITHMETIC:
                return False
            pending += writers[0].read
        return True
