"""Prints the two include folders that the launcher is built with: XLA's FFI, then CUDA's."""

import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path


def package_dirs(name: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        return []
    return list(spec.submodule_search_locations or []) if spec else []


def include_dir_with(header: str, roots: Iterable[str], requirement: str) -> Path:
    for root in roots:
        if (Path(root) / "include" / header).is_file():
            return Path(root) / "include"
    sys.exit(
        f"{header} was not found. Install it with: {sys.executable} -m pip install {requirement}"
    )


def header_dirs() -> tuple[Path, Path]:
    cuda_roots = [*package_dirs("nvidia.cu13"), os.environ.get("CUDA_HOME", "/usr/local/cuda")]
    return (
        include_dir_with("xla/ffi/api/ffi.h", package_dirs("jaxlib"), "jaxlib"),
        include_dir_with("cuda.h", cuda_roots, "'cuda-toolkit[cudart]==13.*'"),
    )


if __name__ == "__main__":
    print(*header_dirs(), sep="\n")
