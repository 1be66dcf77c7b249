"""Reads what `ptxas --verbose` adds to the compiler's log."""

import re
from typing import NamedTuple

FLAG = "--ptxas-options=--verbose"

# Other `info` lines, such as the one about serialised wgmma, are warnings in all but name.
_STATISTIC = re.compile(
    r"^ptxas +(?:info +: (?:\d+ bytes gmem|Compiling entry function|Function properties for|Used \d"
    r"|Compile time|Overriding maximum )|\. +\d+ bytes stack frame).*\n?",
    re.M,
)


class Usage(NamedTuple):
    """What one kernel takes of an SM. All but the shared memory is for each thread."""

    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    static_shared_bytes: int


def usage_by_symbol(log: str) -> dict[str, Usage]:
    # Each kernel's section also covers the functions that it calls.
    _, *parts = re.split(r"Compiling entry function '(.+?)'", "".join(_STATISTIC.findall(log)))
    return {symbol: _usage(text) for symbol, text in zip(parts[::2], parts[1::2], strict=True)}


def without_statistics(log: str) -> str:
    return _STATISTIC.sub("", log).strip()


def _usage(section: str) -> Usage:
    def numbers(unit: str) -> list[int]:
        return [int(number) for number in re.findall(rf"(\d+) {unit}", section)]

    return Usage(
        registers=max(numbers("registers")),
        spill_store_bytes=sum(numbers("bytes spill stores")),
        spill_load_bytes=sum(numbers("bytes spill loads")),
        stack_bytes=max(numbers("bytes (?:stack frame|cumulative stack size)")),
        static_shared_bytes=sum(numbers("bytes smem")),
    )
