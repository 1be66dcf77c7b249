import functools
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from jax_gpumem._cuda import resources


@functools.cache
def cuda_tool(name):
    import nvidia

    wheels = [str(Path(folder, "cu13/bin")) for folder in nvidia.__path__]
    return shutil.which(name, path=":".join(wheels)) or name


def compile_with_nvcc(source, arch, folder):
    """Returns the object file, so that the host pass has to accept the source too."""
    (folder / "source.cu").write_text(source)
    includes = [f"-I{path}" for path in resources.source_dirs()]
    target = f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}"
    flags = ["-std=c++20", target, "-Werror=all-warnings", "-c"]
    subprocess.run([cuda_tool("nvcc"), *flags, *includes, "source.cu"], cwd=folder, check=True)
    return (folder / "source.o").read_bytes()


class Disassembly(NamedTuple):
    sass: str
    usage: str


def opcodes_in(sass):
    return re.findall(r"\*/\s+(?:@\S+ )?([A-Z0-9]+)", sass)


def descriptors_moved(sass):
    """Counts the moves to uniform registers between two wgmmas, each of which delays the second.

    ptxas needs them where it cannot prove that a warp's lanes run together.
    """
    opcodes = " ".join(opcodes_in(sass))
    gaps = [x.split() for x in opcodes.split("HGMMA")[1:-1]]
    return sum(gap.count("R2UR") for gap in gaps if len(gap) < 20)


def sass_in(cubin, folder):
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    # Its analysis of data flow only annotates jumps, and takes a third of the time.
    return subprocess.check_output([cuda_tool("nvdisasm"), "-c", "--no-dataflow", path], text=True)


def disassembled(cubin, folder):
    """Fails if the kernel spills."""
    sass, path = sass_in(cubin, folder), folder / "kernel.cubin"
    usage = subprocess.check_output([cuda_tool("cuobjdump"), "-res-usage", path], text=True)
    assert "STACK:0 " in usage
    assert not re.search(r"\b(STL|LDL)\b", sass)
    return Disassembly(sass, usage)
