"""Reads a user's source, and turns their files into text."""

import dataclasses
import functools
import inspect
import linecache
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

PathLike = str | os.PathLike[str]
_PACKAGE = str(Path(__file__).parents[2]) + os.sep


@dataclasses.dataclass(frozen=True)
class Source:
    text: str
    file: Path
    """Where the text stands, as an absolute path. Its headers are looked for beside this."""
    line: int = 1

    @classmethod
    def read(cls, file: Path) -> Self:
        # Only comments and strings can hold anything but ASCII, so Latin-1 does no harm.
        return cls(file.read_text(encoding="utf-8-sig", errors="replace"), file)

    def __post_init__(self) -> None:
        if "\0" in self.text:
            raise ValueError(
                f"{self.file} has NUL bytes, as UTF-16 and binary files do; save it as UTF-8 text"
            )

    def with_origin(self) -> str:
        """The text, after a `#line` that makes errors point at where it stands."""
        return f'#line {self.line} "{_escaped(self.file)}"\n{self.text}\n'


def code_or_path(source: PathLike) -> Source | Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be CUDA code or a path; got {type(source).__name__}")
    if isinstance(source, str) and not source.strip():
        raise ValueError("source is empty; it must be CUDA code, or the path of a file of it")
    if isinstance(source, str) and re.search(r"[\n{#]|__global__", source) and not _is_file(source):
        text = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
        return Source(text, *_origin(text))
    path = Path(os.path.realpath(os.path.expanduser(source)))
    if os.path.isdir(path):
        raise IsADirectoryError(f"source must be CUDA code or a file, and {path} is a folder")
    if not os.path.exists(path):
        raise FileNotFoundError(f"source has no kernel in it, and there is no file {path}")
    return path


def folders(include_dirs: PathLike | Iterable[PathLike]) -> tuple[Path, ...]:
    is_list = isinstance(include_dirs, Iterable) and not isinstance(include_dirs, str)
    listed: Any = include_dirs if is_list else [include_dirs]
    found = []
    for folder in listed:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"include_dirs must be the paths of folders; got {include_dirs!r}")
        if not (path := Path(folder).expanduser()).is_dir():
            raise NotADirectoryError(f"include_dirs has {path}, which is not a folder")
        found.append(path.resolve())
    return tuple(found)


def _is_file(text: str) -> bool:
    return "\n" not in text and os.path.isfile(text)


def _escaped(path: Path) -> str:
    return re.sub(r'["\\]', r"\\\g<0>", str(path).encode(errors="replace").decode())


def _origin(text: str) -> tuple[Path, int]:
    """Where a string literal stands in the calling code, if it stands there verbatim."""
    for file in dict.fromkeys(_calling_files()):
        if line := _line_in(file, text):
            return Path(file).absolute(), line
    return Path.cwd() / "<string>", 1


def _calling_files() -> Iterator[str]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            yield frame.f_code.co_filename


@functools.lru_cache(maxsize=4096)
def _line_in(file: str, text: str) -> int | None:
    before, found, _ = "".join(linecache.getlines(file)).partition(text)
    return before.count("\n") + 1 if found else None
