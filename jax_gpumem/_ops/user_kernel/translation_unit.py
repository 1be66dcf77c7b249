"""A program with its headers. NVRTC finds those, and reports what it read."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jax_gpumem._cuda import nvrtc, resources
from jax_gpumem._ops.user_kernel import mirror, standard_headers
from jax_gpumem._ops.user_kernel.files import Source
from jax_gpumem._ops.user_kernel.outline import Outline
from jax_gpumem._ops.user_kernel.program import UserProgram


class TranslationUnit:
    digest: str
    """A hash of every line that the compiler reads, and of which lines it skips."""
    files: list[str]
    """Every header that it reads, but the stand-ins for standard ones."""
    own_headers: dict[str, Source]
    """The user's own headers, by path."""
    outline: Outline

    def __init__(self, program: UserProgram, flags: tuple[str, ...], scratch: Path) -> None:
        self.program, self._flags, self._scratch = program, flags, scratch
        standard = scratch / "standard"
        standard_headers.write(standard)
        self.installed_dirs = (
            *resources.source_dirs(),
            *map(Path, nvrtc.cuda_header_dirs()),
            standard,
        )
        self._mirror = ""  # Its root, which goes before each of the user's paths.
        self._mirrored: dict[str, Source] = {}
        self._tested = self._constants_tested_in(Outline([program.source.text]))
        errors = self._read()
        # A header can call for a macro or a mirror, and either can change which headers are read.
        while self._update_tested() | self._update_mirror():
            errors = self._read()
        if errors:
            raise nvrtc.CompileError(f"NVRTC could not compile {program.source.file}:\n{errors}")

    def text(self, entry: str) -> str:
        return self.program.text(entry, self._tested)

    def compile(self, entry: str) -> nvrtc.Compiled:
        return nvrtc.compile_cubin(self.text(entry), *self._arguments(), entry)

    def compile_to_ptx(self, entry: str, option: str) -> nvrtc.Compiled:
        """Compiles with one more option, and stops before ptxas."""
        file, flags, headers = self._arguments()
        virtual = [
            x.replace("--gpu-architecture=sm_", "--gpu-architecture=compute_") for x in flags
        ]
        return nvrtc.compile_cubin(self.text(entry), file, [*virtual, option], headers, entry)

    def is_unchanged(self) -> bool:
        return self._digest_of(self._preprocess()) == self.digest

    def _read(self) -> str:
        """Runs the preprocessor, records what it read, and returns its errors."""
        output = self._preprocess()
        self.digest = self._digest_of(output)
        paths = (path.removeprefix(self._mirror) for path in output.files)
        self.files = [path for path in paths if not path.startswith(str(self._scratch))]
        installed = tuple(f"{folder}{os.sep}" for folder in self.installed_dirs)
        own = (path for path in self.files if not path.startswith(installed))
        self.own_headers = {path: Source.read(Path(path)) for path in own}
        self.outline = Outline(x.text for x in (self.program.source, *self.own_headers.values()))
        return output.errors

    def _update_tested(self) -> bool:
        """Returns whether more constants have become macros."""
        more = self._constants_tested_in(self.outline) - self._tested
        self._tested |= more
        return bool(more)

    def _update_mirror(self) -> bool:
        """Returns whether there is a new mirror. Once there is one, it has every header read."""
        if self.own_headers.keys() <= self._mirrored.keys():
            return False
        if not (self._mirror or any(map(mirror.is_needed_for, self.own_headers.values()))):
            return False
        self._mirrored |= self.own_headers
        self._mirror = str(self._scratch / f"mirror{len(self._mirrored)}")
        searched = self.program.source.file.parent.resolve(), *self.program.include_dirs
        mirror.create(self._mirror, self._mirrored.values(), searched)
        return True

    def _constants_tested_in(self, outline: Outline) -> set[str]:
        return outline.tested_names() & {constant.name for constant in self.program.constants}

    def _preprocess(self) -> nvrtc.Preprocessed:
        # If the caller named no kernel, it is found later, in what has been read.
        return nvrtc.preprocess(self.text(self.program.entry or ""), *self._arguments())

    def _digest_of(self, output: nvrtc.Preprocessed) -> str:
        # The scratch folder has another name each time.
        return hashlib.sha256(output.listing.replace(self._scratch.name.encode(), b"")).hexdigest()

    def _arguments(self) -> tuple[str, list[str], list[tuple[str, str]]]:
        """NVRTC's file name, flags and headers in memory."""
        own_dirs = (f"{self._mirror}{folder}" for folder in self.program.include_dirs)
        includes = [f"--include-path={folder}" for folder in (*own_dirs, *self.installed_dirs)]
        # Otherwise a plain constexpr function counts as host code, which NVRTC refuses.
        flags = [*self._flags, "--device-as-default-execution-space", *includes]
        file = f"{self._mirror}{self.program.source.file}"
        return file, flags, mirror.redirections(self._mirror, self._mirrored)


@contextlib.contextmanager
def read(program: UserProgram, flags: tuple[str, ...]) -> Iterator[TranslationUnit]:
    """The unit can be compiled within the context."""
    with tempfile.TemporaryDirectory(prefix="jax_gpumem_") as scratch:
        yield TranslationUnit(program, flags, Path(scratch))
