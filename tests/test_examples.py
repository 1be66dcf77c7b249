"""The demo, the examples, and the code in the README and the docs."""

import re
import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import ROOT, needs_cuda_tools, run_python


def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


@pytest.mark.slow
@needs_cuda_tools
def test_demo():
    printed = run_python("import runpy; runpy.run_path('examples/demo.py', run_name='__main__')")
    assert f"    {'cuda' if on_hopper() else 'xla'}: " in printed
    assert printed.count("agrees with jax.numpy") == (1 if on_hopper() else 3)
    assert on_hopper() or printed.count("cuda: asked for by name; it is interpreted") == 2
    assert "TFLOP/s" in printed


@pytest.mark.slow
def test_without_nvrtc_the_demo_interprets_the_pallas_kernel():
    printed = run_python("""
        import runpy, sys
        sys.modules["cuda.bindings"] = None
        import jax.numpy as jnp, jax_gpumem as gm
        a = jnp.ones((128, 128), jnp.bfloat16)
        with gm.options(interpret=True):
            runpy.run_path("examples/demo.py")["check_without_the_card"]("Hopper", a, a)
    """)
    assert "NVRTC cannot be loaded" in printed
    assert "pallas: asked for by name; it is interpreted" in printed
    assert "agrees with jax.numpy" in printed


@pytest.mark.slow
@needs_cuda_tools
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/[0-9]*.py")))
def test_example(name, capsys, simulated_kernels):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "NVRTC")
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert "agrees with jax.numpy" in capsys.readouterr().out
    assert bool(simulated_kernels) != on_hopper()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/pallas_*.py")))
def test_pallas_example(name):
    printed = run_python(f"import runpy; runpy.run_path('examples/{name}', run_name='__main__')")
    assert "agrees with jax.numpy" in printed


@pytest.mark.slow
@needs_cuda_tools
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="there it trains the full model")
def test_training_with_and_without_accelerate():
    printed = run_python("""
        import runpy, sys
        sys.path.insert(0, "examples")
        sys.argv = ["train.py", "decode"]
        runpy.run_path("examples/train.py", run_name="__main__")
    """)
    assert "8 gated_matmul on cuda" in printed
    plain, ours = np.array(re.findall(r"loss (.+) plain, (.+) accelerated", printed), float).T
    assert len(plain) == 6
    np.testing.assert_allclose(ours, plain, rtol=1e-2)


def test_the_expert_layer_learns(capsys):
    runpy.run_path(str(ROOT / "examples/expert_layer.py"), run_name="__main__")
    losses = [float(x) for x in re.findall(r"loss (.+)", capsys.readouterr().out)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 10


def test_the_expert_layer_and_its_gradients_equal_a_dense_one_s():
    example = runpy.run_path(str(ROOT / "examples/expert_layer.py"))

    def dense(weights, x):
        logits = x @ weights.router
        shares = jax.nn.softmax(logits, where=logits >= logits.sort()[:, -example["TOP_K"], None])
        hidden = jax.nn.silu(x @ weights.gate) * (x @ weights.up)
        return jnp.einsum("te,etw->tw", shares, hidden @ weights.down)

    def with_gradients(layer, weights, x, cotangent):
        y, pull_back = jax.vjp(layer, weights, x)
        return y, pull_back(cotangent)

    random = np.random.default_rng(0)
    weights = example["initial_weights"](random)
    x, cotangent = random.standard_normal((2, 30, example["WIDTH"]), np.float32)
    run = jax.jit(with_gradients, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        results = [run(layer, weights, x, cotangent) for layer in (example["expert_layer"], dense)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), *results)


@pytest.mark.slow
@needs_cuda_tools
@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "fused_matmul"),
        ("docs/accelerate.md", "gated_matmul"),
        ("docs/api.md", "matmul"),
        ("docs/attention.md", "cuda: for the gradients"),
        ("docs/autotune.md", "matmul"),
        ("docs/comparing.md", "results are equal in every element"),
        ("docs/convolution.md", "weight gradient"),
        ("docs/fp8.md", "quantize"),
        ("docs/frameworks.md", "eqx.nn.Linear"),
        ("docs/fused.md", "gated_matmul"),
        ("docs/inspecting.md", "registers"),
        ("docs/interpret.md", "races with an earlier"),
        ("docs/loss.md", "in 2 chunks of 8192 rows"),
        ("docs/pallas.md", ""),
        ("docs/quantized.md", "-384"),
        ("docs/ragged.md", "ragged_dot"),
        ("docs/sharding.md", "one device's"),
        ("docs/stream_k.md", "stream_k=3"),
        ("docs/tutorials/kernel.md", "a wait is missing"),
        ("docs/tutorials/model.md", "linear_cross_entropy"),
    ],
)
def test_code_in_the_manual_runs(page, printed):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )
    assert blocks
    assert printed in run_python("\n".join(blocks))
