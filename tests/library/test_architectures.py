"""On a card that is too old for it, a primitive is a static_assert, not an error from ptxas."""

import re

import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import compiler, nvrtc
from tests.helpers import needs_cuda_tools
from tests.library.snippets import PRELUDE, kernel
from tests.library.test_instructions import CASES

pytestmark = [needs_cuda_tools, pytest.mark.slow]

CODES = list(dict.fromkeys(code for cases in CASES.values() for code in cases))


def refused_among(cases, arch):
    """Some of the cases that break a static_assert, or none if they all compile and assemble."""
    kernels = (f'\n#line 1 "case_{i}"{kernel(f"case_{i}", CODES[i])}' for i in sorted(cases))
    flags = *compiler.flags_for(arch), "--device-as-default-execution-space"
    try:
        nvrtc.compile_cubin(
            PRELUDE + "".join(kernels), "cases.cu", [*flags, f"-I{gm.include_dir()}"], ()
        )
    except gm.CompileError as error:
        log = str(error)
        errors = re.findall(r"\berror\b *:.*", log)
        assert [x for x in errors if "static assertion failed" not in x] == []
        refused = set(map(int, re.findall(r"\bcase_(\d+)", log)))
        assert refused, log
        return refused
    return set()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_whatever_passes_the_checks_assembles(arch, edit_header):
    # A template's static_assert fires only once. With the assertion moved from each check to its
    # callers, a few compilations find every case. `edit_header` has made these headers a copy.
    text = (gm.include_dir() / "gpumem/detail/require.cuh").read_text()
    answers = re.sub(r'static_assert\(([^"]+),\s+"[^"]+"\);', r"return \1;", text)
    edit_header("require.cuh", text, answers.replace("void require_", "bool require_"))
    checks = "|".join(re.findall(r"void (require_\w+)", text))
    call = rf"((?:\w+::)*(?:{checks})<[^;]+>\(\));"
    for path in gm.include_dir().rglob("*.cuh"):
        path.write_text(re.sub(call, r"static_assert(\1);", path.read_text()))
    cases = set(range(len(CODES)))
    while refused := refused_among(cases, arch):
        cases -= refused
    assert 0 < len(cases) < len(CODES)
