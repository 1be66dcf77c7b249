"""Writes docs/signatures.md from the device library's headers. With --check, it only compares."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/signatures.md"
COMMAND = "python tools/write_signatures.py"
INTRODUCTION = f"""\
# Signatures

This page has every public name of the [device library](primitives.md), by header. All are in
namespace `gpumem`. Leave a `Target` parameter at its default: it only checks the architecture.
Leave a `SourceLocation` too, which [names your line](inspecting.md#hangs) when a wait times out.

`{COMMAND}` writes the page from the headers, and `make lint` checks it.
"""

# The grammar knows neither our two macros nor CUDA's forms of asm, which stand only in bodies.
_QUALIFIER = re.compile(rb"(?<!define )\bGPUMEM_(?:DEVICE|CONSTEXPR)\b")
_ASM = re.compile(rb'\basm(?: volatile)?\((?:"(?:\\.|[^"\\])*"|[^;"])*;')
_RECORDS = {"class_specifier", "struct_specifier", "union_specifier"}
_VERBATIM = {
    *("alias_declaration", "concept_definition", "declaration", "enum_specifier"),
    *("field_declaration", "using_declaration", "preproc_def"),
}
_LEFT_OUT = {"static_assert_declaration", "preproc_include", "preproc_call", "preproc_function_def"}
_CONDITIONALS = {"preproc_if", "preproc_ifdef", "preproc_else"}
_LINTER_COMMENT = re.compile(r"\s*// (?:NOLINT|clang-format).*")


class Header:
    def __init__(self, name: str, source: bytes) -> None:
        self._name, self._source = name, source
        # The text keeps its length, so that the tree's offsets hold in the source.
        plain = _QUALIFIER.sub(lambda match: b"inline".ljust(len(match[0])), source)
        plain = _ASM.sub(lambda match: re.sub(rb"[^\\\n]", b" ", match[0][:-1]) + b";", plain)
        self._root = Parser(Language(tree_sitter_cpp.language())).parse(plain).root_node

    def section(self) -> str:
        summary = self._source.decode().partition("#pragma once")[0]
        code = "\n".join(self._scope(self._root, is_public=True)).strip()
        return f"\n## `{self._name}`\n\n```cpp\n{summary}\n{code}\n```\n"

    def _scope(self, scope: Node, is_public: bool) -> Iterator[str]:
        """Each public declaration with the comments above it. Those with comments stand apart."""
        comments: list[str] = []
        last_row, is_apart = -1, False
        for node in _members(scope):
            starts_line = node.start_point.row > last_row
            if node.start_point.row > last_row + 1:
                comments, is_apart = [], last_row >= 0
            last_row = node.end_point.row - (node.end_point.column == 0)
            if node.type == "access_specifier":
                is_public = node.text == b"public"
            elif node.type == "comment":
                if starts_line and self._text(node):
                    comments.append(self._indent(node) + self._text(node))
            else:
                if is_public and (text := self._declaration(node)):
                    yield from [""] * is_apart + comments
                    yield self._indent(node) + text + self._comment_after(node)
                    is_apart = False
                comments = []

    def _declaration(self, node: Node) -> str | None:
        inner, body = node.named_children[-1:], node.child_by_field_name("body")
        if node.type in ("template_declaration", "friend_declaration"):
            return self._text(node, until=inner[0]) + (self._declaration(inner[0]) or "")
        if node.type == "namespace_definition" and body:
            name = node.child_by_field_name("name")
            is_ours = name is not None and name.text == b"gpumem"
            return "\n".join(self._scope(body, is_public=True)).strip() if is_ours else None
        if node.type == "function_definition" and body:
            initializers = (x for x in node.children if x.type == "field_initializer_list")
            return self._text(node, until=next(initializers, body)).rstrip() + ";"
        if node.type in _RECORDS and body:
            members = "\n".join(self._scope(body, is_public=node.type != "class_specifier"))
            label = f"\n{self._indent(node)} public:" * (node.type == "class_specifier")
            inside = f"{label}\n{members.strip('\n')}\n{self._indent(node)}" if members else ""
            return f"{self._text(node, until=body)}{{{inside}}};"
        nested = node.child_by_field_name("type")
        if nested and nested.type in _RECORDS and not node.child_by_field_name("declarator"):
            return self._declaration(nested)
        if node.type == "preproc_def":
            return self._text(node).strip()
        if node.type in _VERBATIM | _RECORDS | {"function_definition"}:
            return self._text(node).removesuffix(";") + ";"
        if node.type in _LEFT_OUT:
            return None
        raise ValueError(f"{self._name}:{node.start_point.row + 1}: cannot read this {node.type}")

    def _text(self, node: Node, until: Node | None = None) -> str:
        text = self._source[node.start_byte : until.start_byte if until else node.end_byte].decode()
        return _LINTER_COMMENT.sub("", text)

    def _indent(self, node: Node) -> str:
        line = self._source[node.start_byte - node.start_point.column : node.start_byte]
        return " " * (len(line) - len(line.lstrip()))

    def _comment_after(self, node: Node) -> str:
        match = re.match(rb";?( +// (?!NOLINT|namespace).*)", self._source[node.end_byte :])
        return match[1].decode() if match else ""


def _members(scope: Node) -> Iterator[Node]:
    """The nodes of a scope, with those in each branch of an `#if`."""
    condition = scope.child_by_field_name("condition") or scope.child_by_field_name("name")
    for node in scope.named_children:
        if node.type in _CONDITIONALS:
            yield from _members(node)
        elif node != condition:
            yield node


def page() -> str:
    paths = sorted((ROOT / "ffi/include/gpumem").glob("*.cuh"))
    return INTRODUCTION + "".join(Header(x.name, x.read_bytes()).section() for x in paths)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page():
        print(f"{PAGE.relative_to(ROOT)} is out of date; run `{COMMAND}`", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
