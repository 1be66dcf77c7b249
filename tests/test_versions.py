"""An NVRTC or a driver that is too old, and the advice on what to install."""

import importlib.util

import jax
import pytest

import jax_gpumem as gm
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core import choice, kernel_op, target
from jax_gpumem._cuda import nvrtc, versions
from tests.helpers import launches_in, needs_cuda_tools, spec

pytestmark = needs_cuda_tools

LARGE = spec(4096, 4096)


@pytest.fixture
def install(monkeypatch):
    """Pretends to be a machine with an H100 and these versions."""

    def install(compiler, driver, plugins=("cuda13",)):
        modules, real = {f"jax_{x}_plugin" for x in plugins}, importlib.util.find_spec

        def find_spec(name, *args):
            return name in modules if name.startswith("jax_cuda") else real(name, *args)

        monkeypatch.setattr(importlib.util, "find_spec", find_spec)
        monkeypatch.setattr(nvrtc, "version", lambda: compiler)
        monkeypatch.setattr(versions, "driver_version", lambda: driver)
        monkeypatch.setattr(target, "_cards", lambda _: [Card(HOPPER, name="H100")])

    kernel_op._warn_once.cache_clear()
    yield install
    kernel_op._warn_once.cache_clear()


def lower(fn, *args):
    return jax.jit(lambda *args: fn(*args)).trace(*args).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(
    ("compiler", "driver", "plugins", "message"),
    [
        ((12, 8), (12, 8), ["cuda12"], r"NVRTC is 12\.8, .* need 12\.9 .* \[cuda12\] extra"),
        ((12, 6), None, ["cuda12", "cuda13"], r"NVRTC is 12\.6, .* \[cuda13\] extra"),
        ((12, 6), None, [], r"NVRTC is 12\.6, .* \[cuda13\] extra"),
        ((13, 0), (12, 9), ["cuda12"], r"CUDA 12\.9, .* need 13\.0 .* only its \[cuda12\] extra"),
        ((12, 9), (12, 2), ["cuda12"], r"CUDA 12\.2, .* need 12\.4 or later; update the driver\."),
    ],
)
def test_too_old_is_one_warning_by_default_and_an_error_by_name(
    install, compiler, driver, plugins, message
):
    install(compiler, driver, plugins)
    with pytest.warns(UserWarning, match=message) as caught:
        texts = [lower(gm.matmul, x, x).as_text() for x in (spec(512, 512), spec(256, 256))]
    assert len(caught) == 1
    assert not any(map(launches_in, texts))
    with pytest.raises(gm.UnsupportedError, match=message):
        lower(lambda x: gm.matmul(x, x, implementation="cuda"), LARGE)
    with pytest.raises(gm.UnsupportedError, match=message):
        lower(gm.cuda_kernel("__global__ void f(void*) {}", out_shape=LARGE, grid=1, block=1))


@pytest.mark.parametrize(
    ("compiler", "driver"),
    [((12, 9), (12, 4)), ((12, 9), (13, 0)), ((13, 5), (13, 0)), ((13, 0), None)],
)
def test_versions_that_work_together(install, compiler, driver):
    install(compiler, driver)
    choice.require_components(Card(HOPPER, name="H100"))


def test_the_driver_here_does_not_matter_to_a_card_that_is_named(install):
    install((13, 0), (12, 2))
    with gm.options(arch="sm_90a"):
        assert gm.explain(gm.matmul, LARGE, LARGE)[0].implementation == "cuda"


def test_a_card_that_is_newer_than_nvrtc():
    with gm.options(arch="sm_990"), pytest.raises(gm.UnsupportedError, match="for sm_990a; inst"):
        lower(lambda x: gm.matmul(x, x, implementation="cuda"), LARGE)


@pytest.mark.gpu
def test_the_driver_s_version_is_that_which_cuda_s_bindings_report():
    from cuda.bindings import driver

    major, minor = versions.driver_version()
    assert 1000 * major + 10 * minor == driver.cuDriverGetVersion()[1]
