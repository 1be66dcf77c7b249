import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import compiler
from tests.simulator.in_jax import only_without_a_gpu


@pytest.fixture(
    params=[
        pytest.param("simulated", marks=only_without_a_gpu),
        pytest.param("on the card", marks=pytest.mark.gpu),
    ]
)
def place(request, monkeypatch):
    """Where the CUDA kernels run. The test names them through the options."""

    def without_warnings(*arguments, compile_=compiler.compile_cached):
        compiled = compile_(*arguments)
        assert compiled.log == ""  # ptxas reports serialised wgmma only here.
        return compiled

    if request.param == "simulated":
        monkeypatch.setattr(compiler, "compile_cached", without_warnings)
    with gm.options(implementation="cuda", interpret=request.param == "simulated"):
        yield request.param
