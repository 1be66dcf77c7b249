"""Checks the options that a user gives to NVRTC. NVRTC itself rejects those that it lacks."""

import re
from collections.abc import Sequence

from jax_gpumem._ops.user_kernel.sizes import is_list

_EXAMPLE = '["--use_fast_math", "-DTILE=128"]'
_REFUSED = {
    r"--gpu-architecture|-arch": "the card decides it; to name another, use options(arch=...)",
    r"--include-path|-I.*": "list the folder in include_dirs",
    r"--std|-std": "a kernel is always compiled as C++20",
    r"--dlink-time-opt|-dlto|--relocatable-device-code|-rdc|--device-c|-dc|--?optix-ir"
    r"|--extensible-whole-program|-ewp": "a kernel is compiled whole, and is never linked",
    r"--?(?:create-|use-)?pch.*": "the cache could not tell when a precompiled header changes",
}


def checked_options(options: Sequence[str]) -> tuple[str, ...]:
    if not is_list(options) or not all(isinstance(x, str) and x.strip() for x in options):
        raise TypeError(
            f"compiler_options must be a list of NVRTC's options, as in {_EXAMPLE}; got {options!r}"
        )
    for option in options:
        for names, reason in _REFUSED.items():
            if re.fullmatch(names, re.split(r"[=\s]", option.strip())[0]):
                raise ValueError(f"compiler_options cannot have {option!r}: {reason}")
    return tuple(options)
