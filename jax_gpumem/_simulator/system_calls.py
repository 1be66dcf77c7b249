"""The functions that the driver supplies: those behind `printf` and `assert`."""

import re
import struct
import sys
from collections.abc import Callable

from jax_gpumem._simulator import memory
from jax_gpumem._simulator.decoding import Instruction, Run
from jax_gpumem._simulator.faults import Fault, lacking
from jax_gpumem._simulator.lanes import lanes_of
from jax_gpumem._simulator.ptx import Variable
from jax_gpumem._simulator.warp import Warp

_CONVERSION = re.compile(r"%([-+ #0]*(?:\d+|\*)?(?:\.(?:\d*|\*))?)(hh?|ll?|z|)([a-zA-Z%])")


class _Thread:
    """One thread's view of memory."""

    def __init__(self, warp: Warp, lane: int) -> None:
        self.warp, self.lane = warp, lane

    def indices(self, address: int, size: int) -> tuple:
        region, offset = memory.span(self.warp, None, address, size, 1)
        if region is self.warp.stack:
            return region.data, self.warp.stack.bytes_at(offset, size, lanes_of(1 << self.lane))[0]
        return region.data, slice(offset, offset + size)

    def bytes_at(self, address: int, size: int) -> bytes:
        data, indices = self.indices(address, size)
        return data[indices].tobytes()

    def string_at(self, address: int) -> str:
        text = b""
        while (letter := self.bytes_at(address + len(text), 1)) != b"\0":
            text += letter
        return text.decode(errors="replace")


def _printf(thread: _Thread, format_: int, arguments: int) -> int:
    """Its arguments are packed as in a struct, after C's promotions. It returns their count."""
    count = 0

    def take(code: str) -> int:
        nonlocal arguments, count
        size = struct.calcsize(code)
        arguments, count = -(-arguments // size) * size + size, count + 1
        return struct.unpack(code, thread.bytes_at(arguments - size, size))[0]

    def convert(match: re.Match[str]) -> str:
        flags, length, kind = match.groups()
        flags = re.sub(r"\*", lambda _: str(take("i")), flags)
        if kind in "dicouxX":
            code = "q" if length[:1] in ("l", "z") else "i"
            return f"%{flags}{kind}" % take(code if kind in "di" else code.upper())
        if kind in "eEfFgG":
            return f"%{flags}{kind}" % take("d")
        if kind in "sp":
            return f"%{flags}s" % (thread.string_at(take("Q")) if kind == "s" else hex(take("Q")))
        if kind == "%":
            return kind
        raise lacking(f"printf's {match[0]}")

    sys.stdout.write(_CONVERSION.sub(convert, thread.string_at(format_)))
    return count


def _assert_fail(thread: _Thread, message: int, file: int, line: int, *_: int) -> int:
    place = f"{thread.string_at(file)}:{line}"
    raise Fault(f"the assertion `{thread.string_at(message)}` failed at {place}", lane=thread.lane)


_FUNCTIONS: dict[str, Callable[..., int]] = {"vprintf": _printf, "__assertfail": _assert_fail}


def decode(op: Instruction, name: str, arguments: list[Variable], results: list[Variable]) -> Run:
    if name not in _FUNCTIONS:
        raise lacking(f"the function {name}")

    def run(warp: Warp) -> None:
        def address(variable: Variable) -> int:
            return warp.stack.start + warp.frame.start + op.program.offsets[variable]

        for lane in lanes_of(warp.active).tolist():
            thread = _Thread(warp, lane)
            values = (
                int.from_bytes(thread.bytes_at(address(x), x.size), "little") for x in arguments
            )
            returned = _FUNCTIONS[name](thread, *values)
            for result in results:
                data, indices = thread.indices(address(result), result.size)
                data[indices] = list(returned.to_bytes(result.size, "little"))

    return run
