"""Stand-ins for the standard headers that kernels include by habit, and that NVRTC lacks.

Their functions, such as `printf`, `assert` and `sqrtf`, are built in.
"""

from pathlib import Path

# The 64-bit types are those that CUDA's own headers declare under NVRTC.
_INTEGERS = "".join(
    f"using int{bits}_t = signed {name}; using uint{bits}_t = unsigned {name};\n"
    f"namespace std {{ using ::int{bits}_t; using ::uint{bits}_t; }}\n"
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
)
_INTEGERS += "using intptr_t = long long; using uintptr_t = unsigned long long;\n"
_LIMITS = "".join(
    f"#define INT{bits}_MAX {2 ** (bits - 1) - 1}\n#define INT{bits}_MIN (-INT{bits}_MAX - 1)\n"
    f"#define UINT{bits}_MAX {2**bits - 1}{'U' * (bits >= 32)}\n"
    for bits in (8, 16, 32, 64)
)
_TEXTS = {
    "assert": "",
    "stdio": "",
    "stddef": "namespace std { using ::size_t; using ::ptrdiff_t; }\n",
    # libcu++ would define the limits again, in other words.
    "stdint": f"{_INTEGERS}#if __has_include(<cuda/std/cstdint>)\n#include <cuda/std/cstdint>\n"
    f"#else\n{_LIMITS}#endif\n",
    "float": "#define FLT_MAX 0x1.fffffep127f\n#define FLT_MIN 0x1p-126f\n"
    "#define FLT_EPSILON 0x1p-23f\n",
    "math": "#define INFINITY __builtin_bit_cast(float, 0x7F800000)\n"
    "#define NAN __builtin_bit_cast(float, 0x7FC00000)\n#define M_PI 3.14159265358979323846\n",
}

_HEADERS = {
    **{f"{name}.h": f"#pragma once\n{text}" for name, text in _TEXTS.items()},
    **{f"c{name}": f'#include "{name}.h"\n' for name in _TEXTS},
}


def write(folder: Path) -> None:
    """They go in files, since a header in NVRTC's memory would hide a user's of the same name."""
    folder.mkdir()
    for name, text in _HEADERS.items():
        (folder / name).write_text(text)
