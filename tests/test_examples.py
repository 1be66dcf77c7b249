"""The demo, the examples, and the code in the README and the docs."""

import re

import jax
import pytest

from tests.helpers import ROOT, needs_cuda_tools, run_python


def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def test_demo():
    printed = run_python("import runpy; runpy.run_path('examples/demo.py', run_name='__main__')")
    assert f"    {'cuda' if on_hopper() else 'xla'}: " in printed
    assert printed.count("agrees with jax.numpy") == (1 if on_hopper() else 3)
    assert on_hopper() or printed.count("pallas: asked for by name; it is interpreted") == 2
    assert "TFLOP/s" in printed


@needs_cuda_tools
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/[0-9]*.py")))
def test_example(name):
    printed = run_python(f"""
        import runpy, warnings
        warnings.filterwarnings("error", "NVRTC")
        runpy.run_path("examples/{name}", run_name="__main__")
    """)
    assert ("agrees with jax.numpy" if on_hopper() else "sm_90a, but did not run") in printed


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/pallas_*.py")))
def test_pallas_example(name):
    printed = run_python(f"import runpy; runpy.run_path('examples/{name}', run_name='__main__')")
    assert "agrees with jax.numpy" in printed


@needs_cuda_tools
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "matmul"),
        ("docs/api.md", "matmul"),
        ("docs/autotune.md", "matmul"),
        ("docs/fused.md", "gated_matmul"),
        ("docs/pallas.md", ""),
        ("docs/ragged.md", "ragged_dot"),
    ],
)
def test_code_in_the_manual_runs(page, printed):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    assert blocks
    assert printed in run_python("\n".join(blocks))
