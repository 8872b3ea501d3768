"""Conversations about Python code, drawn from its docstrings: chat data that needs no download."""

import ast
import zlib
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from codsworth.config.schema import DataConfig
from codsworth.prepare.records import Record
from codsworth.prepare.streams import Input

QUESTIONS = ("What does {} do?", "What is {} for?", "Explain {}.", "Tell me about {}.")
LONGEST_ANSWER = 240  # characters, so that a conversation fits a short context
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def read_docstrings(source: Input, data: DataConfig) -> Iterator[Record]:
    """For each public function, class and method, a question that the first paragraph of its docstring answers."""
    path = Path(source.name)
    packages = takewhile(lambda folder: (folder / "__init__.py").exists(), path.absolute().parents)
    module = ".".join(reversed([path.stem, *(folder.name for folder in packages)])).removesuffix(".__init__")
    if "._" in f".{module}":
        return
    for name, definition in _public(ast.parse(path.read_bytes()), module):
        summary = " ".join((ast.get_docstring(definition) or "").split("\n\n")[0].split())
        if summary.endswith(".") and len(summary) <= LONGEST_ANSWER and summary.isprintable():
            question = QUESTIONS[zlib.crc32(name.encode()) % len(QUESTIONS)].format(name)
            messages: list[object] = [{"role": "user", "content": question}, {"role": "assistant", "content": summary}]
            yield Record(definition.lineno, messages)


def _public(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, Definition]]:
    for node in scope.body:
        if isinstance(node, Definition) and not node.name.startswith("_"):
            yield f"{prefix}.{node.name}", node
            if isinstance(node, ast.ClassDef):
                yield from _public(node, f"{prefix}.{node.name}")
