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
        print(*(name in libraries for name in ("libgpumem_launcher", "libcuda.so", "libnvrtc")))
        """
    )
    assert printed.split() == ["False", "False", "True", "False", "False"]
    assert launcher.register() is None


def test_public_names():
    assert {name for name in vars(gm) if not name.startswith("_")} - {"bench"} == set(gm.__all__)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert gm.__version__ == project["version"]
