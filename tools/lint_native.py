"""Runs clang-format and clang-tidy on the C++ and CUDA sources."""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from header_dirs import header_dirs

from jax_gpumem._card import Card
from jax_gpumem._core.op import modules_by_family

ROOT = Path(__file__).resolve().parents[1]
TOOLS = Path(sys.executable).parent


def kernel_source(arch: str) -> str:
    card = Card.from_arch(arch)
    pieces = (x for family in modules_by_family("instances.{}") for x in family.sources(card))
    # Every GEMM defines the same two names, which a number keeps apart.
    source = "".join(re.sub(r"\b(Config|Kernel)\b", rf"\g<1>{i}", x) for i, x in enumerate(pieces))
    headers = (*ROOT.glob("ffi/include/gpumem/*.cuh"), *ROOT.glob("ffi/kernels/**/*.cuh"))
    includes = "".join(f'#include "{header}"\n' for header in sorted(headers))
    return f"// NOLINTBEGIN\n{includes}{source}// NOLINTEND\n"


def main() -> int:
    sources = [
        path
        for folder in ("ffi", "tests")
        for path in sorted((ROOT / folder).rglob("*"))
        if path.suffix in (".cc", ".h", ".cu", ".cuh")
    ]
    xla, cuda = header_dirs()
    tidy = [TOOLS / "clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    folders = [f"-I{ROOT / 'ffi' / folder}" for folder in ("include", "kernels", "launcher")]
    host = ["-std=c++20", *folders, f"-isystem{xla}", f"-isystem{cuda}"]
    with tempfile.TemporaryDirectory() as scratch:
        # clang's CUDA wrapper includes this header, which is in a wheel that we do not need.
        Path(scratch, "curand_mtgp32_kernel.h").touch()
        kernels = {arch: Path(scratch, f"{arch}.cu") for arch in ("sm_90a", "sm_100a")}
        for arch, path in kernels.items():
            path.write_text(kernel_source(arch), encoding="utf-8")
        device = [
            *("-std=c++20", "-xcuda", "--cuda-device-only", "-nocudalib"),
            *(f"--cuda-path={cuda.parent}", f"-isystem{scratch}", "-Wno-unknown-cuda-version"),
            *folders,
        ]
        commands = [
            [TOOLS / "clang-format", "--dry-run", "--Werror", *sources],
            *([*tidy, path, "--", *device, f"--cuda-gpu-arch={x}"] for x, path in kernels.items()),
            *([*tidy, path, "--", *host] for path in sources if path.suffix == ".cc"),
        ]
        with ThreadPoolExecutor(2) as pool:
            return int(any(list(pool.map(subprocess.call, commands))))


if __name__ == "__main__":
    sys.exit(main())
