"""The shared drivers find each family's cases through the registry."""

import subprocess
import sys

import pytest

from jax_gpumem._core.op import OPS, Op, modules_by_family
from tests.helpers import ROOT


def test_a_registered_family_must_have_cases(monkeypatch):
    newcomer = type("Newcomer", (Op,), {"__module__": "jax_gpumem._ops.newcomer.op"})
    monkeypatch.setitem(OPS, "its primitive", newcomer())
    with pytest.raises(ModuleNotFoundError, match=r"tests\.soak\.families\.newcomer"):
        modules_by_family("tests.soak.families.{}")


@pytest.mark.slow
def test_importing_the_package_loads_no_cases():
    code = "import sys, jax_gpumem; print([x for x in sys.modules if x.endswith('cases')])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"
