import tomllib

import jax_gpumem as gm
from jax_gpumem._cuda import launcher
from tests.helpers import ROOT, needs_cuda_tools, run_python


@needs_cuda_tools
def test_import_loads_the_launcher_and_nothing_of_cuda():
    printed = run_python(
        """
        import pathlib, sys
        import jax_gpumem
        from jax._src import xla_bridge

        libraries = pathlib.Path("/proc/self/maps").read_text()
        print(xla_bridge.backends_are_initialized(), "cuda.bindings" in sys.modules)
        print(bool({"jax.experimental.pallas", "jax_gpumem._simulator"} & sys.modules.keys()))
        print(*(name in libraries for name in ("libgpumem_launcher", "libcuda.so", "libnvrtc")))
        """
    )
    assert printed.split() == ["False", "False", "False", "True", "False", "False"]
    assert launcher.register() is None


def test_public_names():
    assert gm.pallas.load_AB
    for module in (gm, gm.pallas):
        names = {name for name in vars(module) if not name.startswith("_")}
        assert names - {"bench", "qualify", "selftest"} == set(module.__all__)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert gm.__version__ == project["version"]


def test_jax_s_private_names_are_needed_only_by_their_features():
    printed = run_python(
        """
        import pkgutil, warnings
        import jax, jax.numpy as jnp

        def without_private_names(name, resolve=pkgutil.resolve_name):
            return resolve(name + "_renamed" * name.startswith("jax._src"))

        pkgutil.resolve_name = without_private_names
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            import jax_gpumem as gm

        print(any("so checkify does not see" in str(x.message) for x in seen))
        x, layer = jnp.ones((8, 8)), lambda x: jax.nn.relu(x @ x).sum()
        print(jax.jit(gm.accelerate(jax.grad(layer)))(x)[0, 0], gm.matmul(x, x)[0, 0])
        try:
            gm.accelerate(jax.jit(layer))
        except gm.UnsupportedError as error:
            print(error)
        """
    )
    assert printed.split()[:3] == ["True", "16.0", "8.0"]
    assert "no jax._src.pjit._cpp_pjit, so accelerate cannot take a jitted function" in printed


def test_no_module_imports_jax_s_private_ones():
    sources = (ROOT / "jax_gpumem").rglob("*.py")
    assert [x.name for x in sources if "jax._src" in x.read_text()] == ["_jax_private.py"]


def test_tracing_starts_no_backend():
    """A program may trace before `jax.distributed.initialize`, or before it sets its devices."""
    run_python("""
import jax, jax_gpumem as gm
x = jax.ShapeDtypeStruct((8, 8), "bfloat16")
jax.eval_shape(lambda x: gm.transpose(gm.fused_matmul(gm.matmul(x, x), x, abs)), x)
jax.eval_shape(gm.accelerate(jax.grad(lambda x: (jax.nn.softmax(x @ x.T) @ x).sum())), x)
x, ids = jax.ShapeDtypeStruct((8, 4096), "bfloat16"), jax.ShapeDtypeStruct((4096,), "int32")
w, sizes = jax.ShapeDtypeStruct((2, 4096, 8), "bfloat16"), jax.ShapeDtypeStruct((2,), "int32")
jax.eval_shape(gm.accelerate(lambda x, i, *r: jax.lax.ragged_dot(x[i], *r)), x, ids, w, sizes)
# It still rewrites for the card that may come.
w = jax.ShapeDtypeStruct((4096, 4096), "int8")
traced = jax.make_jaxpr(gm.accelerate(lambda x, w: x @ w.astype(x.dtype)))(x, w)
assert "gpumem_quantized" in str(traced)
jax.config.update("jax_num_cpu_devices", jax.config.jax_num_cpu_devices + 1)
""")
