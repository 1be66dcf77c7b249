"""What a child process does: run the family that is named, or else describe the machine."""

import json
import platform
import subprocess
import sys

import jax

import jax_gpumem as gm
from jax_gpumem._card import Card
from jax_gpumem._cases.selftest import WrongValues
from jax_gpumem._cuda import launcher, nvrtc
from jax_gpumem._errors import MissingComponent
from jax_gpumem.selftest._families import FAMILIES


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.check_output(query, text=True, timeout=20).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def _nvrtc() -> str:
    try:
        return ".".join(map(str, nvrtc.version()))
    except MissingComponent as missing:
        return str(missing)


def describe() -> None:
    card = Card.present()
    facts = {
        "device": jax.local_devices()[0].device_kind,
        "architecture": f"{card.arch}, {card.sm_count} SMs" if card else "not an NVIDIA GPU",
        "driver": _driver(),
        "NVRTC": _nvrtc(),
        "launcher": launcher.register() or "loaded",
        "jax_gpumem": gm.__version__,
        "JAX": jax.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
    }
    supported = [name for name, family in FAMILIES.items() if card and family.runs_on(card)]
    print(json.dumps({"facts": facts, "supported": supported}))


def run(name: str) -> None:
    try:
        FAMILIES[name].run()
    except (WrongValues, gm.UnsupportedError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    run(sys.argv[1]) if sys.argv[1:] else describe()
