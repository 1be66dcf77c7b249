import ctypes
import json
import os
import subprocess
import sys

import jax
import pytest

from jax_gpumem._cuda import launcher
from tests.helpers import ROOT

ERRORS = {"CUDA_ERROR_OUT_OF_MEMORY": 2, "CUDA_ERROR_UNKNOWN": 999}


class FakeDriver:
    def __init__(self, path):
        self._library = ctypes.CDLL(str(path))
        self._library.fake_take_calls.restype = ctypes.c_char_p
        self.handler = self._library.fake_launch
        # XLA's CPU runtime has no prepare stage, so the fake's handler runs that one too.
        self.stages = {
            "instantiate": launcher.stages(self._library)["instantiate"],
            "execute": jax.ffi.pycapsule(self.handler),
        }
        launcher.register_state_type(self._library, "cpu")
        jax.ffi.register_ffi_target(launcher.TARGET, self.stages, "cpu")

    def fail(self, call, error="CUDA_ERROR_UNKNOWN"):
        self._library.fake_fail(call.encode(), ERRORS[error])

    def run_as_kernel(self, body):
        """At each launch `body`, unless it is None, gets the addresses of the arguments."""
        self._body = body and ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))(body)
        self._library.fake_run(self._body)

    def skip_prepare(self, skip):
        self._library.fake_skip_prepare(skip)

    def stall(self, device):
        self._library.fake_stall(device)

    def take_calls(self):
        """The calls made since this was last asked, by name."""
        calls = {}
        for call in map(json.loads, self._library.fake_take_calls().splitlines()):
            calls.setdefault(call.pop("call"), []).append(call)
        return calls


def build_library(path):
    headers = subprocess.check_output([sys.executable, ROOT / "tools/header_dirs.py"], text=True)
    includes = [f"-I{folder}" for folder in (ROOT / "ffi/launcher", *headers.splitlines())]
    # As one translation unit, the launcher parses XLA's headers once.
    whole = path.with_suffix(".cc")
    whole.write_text("".join(f'#include "{x}"\n' for x in (ROOT / "ffi/launcher").glob("*.cc")))
    sources = whole, ROOT / "tests/launcher/fake_driver.cc"
    compiler = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
    ]
    subprocess.run([*compiler, "-w", *includes, *sources, "-ldl", "-o", path], check=True)
    return path


@pytest.fixture(scope="session")
def loaded_driver(tmp_path_factory):
    # Bazel builds the library itself.
    prebuilt = os.environ.get("FAKE_DRIVER_LIBRARY")
    return FakeDriver(prebuilt or build_library(tmp_path_factory.mktemp("driver") / "fake.so"))


@pytest.fixture
def driver(loaded_driver):
    loaded_driver.fail("")
    loaded_driver.run_as_kernel(None)
    loaded_driver.skip_prepare(False)
    loaded_driver.take_calls()
    with jax.default_device(jax.devices("cpu")[0]):
        yield loaded_driver
