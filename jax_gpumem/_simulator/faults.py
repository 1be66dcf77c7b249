"""What an instruction raises, and how a place in the source is shown."""

import linecache
from collections.abc import Iterable

from jax_gpumem._simulator.ptx import Statement


class Fault(Exception):
    """The warp that meets it adds its own place, and raises a `KernelError`.

    Attributes:
      lane: the lane to blame, if it is not the whole warp.
      other: describes the other party to a race.
    """

    def __init__(self, message: str, *, lane: int | None = None, other: str = "") -> None:
        super().__init__(message)
        self.lane, self.other = lane, other


def lacking(what: str) -> Fault:
    return Fault(f"the simulator lacks {what}")


def describe(who: str, statements: Iterable[Statement]) -> str:
    """Lists the kernel's own line, then those of the functions that it calls, and then the PTX.

    `statements` are the calls that were not inlined, and last the instruction itself.
    """
    lines = [f"{who} at"]
    for statement in statements:
        for file, line in statement.lines:
            lines.append(f"  {file}:{line}  {linecache.getline(file, line).strip()}".rstrip())
    instruction = " ".join(statement.text.split())
    lines.append(f"  {instruction if len(instruction) < 100 else instruction[:96] + ' ...'}")
    return "\n".join(lines)
