"""Families plug their parts into the GEMMs, which know nothing of them."""

import re

import pytest

from jax_gpumem._cuda import compiler, nvrtc, resources
from tests.gemm_kernels import planned
from tests.helpers import needs_cuda_tools


def test_a_header_includes_only_shared_headers_and_its_own_family():
    """Each is named from its root, which is how the cache's key finds it."""
    roots = resources.source_dirs()
    for path in (path for root in roots for path in root.rglob("*.cuh")):
        allowed = {"", "gpumem", "gemm", path.parent.name}
        for name in re.findall(r'#include "(.+)"', path.read_text()):
            assert any((root / name).is_file() for root in roots), path
            assert (name.split("/")[0] if "/" in name else "") in allowed, path


@needs_cuda_tools
@pytest.mark.parametrize(
    ("part", "member"), [("Operands", "reader"), ("MainLoop", "run"), ("Epilogue", "drain")]
)
def test_a_part_that_lacks_a_member_fails_its_concept(part, member):
    source = re.sub(
        rf"using {part} = (.+);", rf"using {part} = Without<\1>;", planned(arch="sm_90a").source()
    )
    without = f"template <class T> struct Without : T {{ using T::T; void {member}() = delete; }};"
    with pytest.raises(nvrtc.CompileError, match="constraint"):
        compiler.compile_uncached("gemm", f"{without}\n{source}", "sm_90a")
