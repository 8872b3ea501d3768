"""The code that a checkpoint of an edited model carries, so that it runs where that edit was never made."""

import ast
import runpy
from collections.abc import Callable
from pathlib import Path

from torch import nn

from codsworth.config.schema import ModelConfig

MODEL_FILE, ADAPTER_FILE = "transformer.py", "modeling_codsworth.py"
_HERE = Path(__file__).parent
# As imported, whatever happens to the files during the run.
_SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in _HERE.glob("*.py")}


def write(folder: Path) -> dict[str, object]:
    """Returns the entries of config.json that lead transformers to this code."""
    # Annotations stay text, so that those which name our config class need no import of it.
    source = "from __future__ import annotations\n\n" + _standing_alone("transformer", set())
    (folder / MODEL_FILE).write_text(source, encoding="utf-8")
    adapter = _SOURCES["modeling_codsworth"].replace("from codsworth.model.transformer ", "from .transformer ")
    (folder / ADAPTER_FILE).write_text(adapter, encoding="utf-8")
    module = Path(ADAPTER_FILE).stem
    return {
        "model_type": "codsworth-edited",
        "architectures": ["EditedForCausalLM"],
        "auto_map": {"AutoConfig": f"{module}.EditedConfig", "AutoModelForCausalLM": f"{module}.EditedForCausalLM"},
    }


def model_class(folder: Path) -> Callable[[ModelConfig, int], nn.Module]:
    """This runs the file."""
    return runpy.run_path(str(folder / MODEL_FILE))["Transformer"]


def _standing_alone(module: str, included: set[str]) -> str:
    """A module of this package, with those that it imports from the package written out in place of the imports."""
    if module in included:
        return ""
    included.add(module)
    lines = _SOURCES[module].splitlines(keepends=True)
    for node in ast.parse(_SOURCES[module]).body:
        if not isinstance(node, ast.ImportFrom) or any(name.asname for name in node.names):
            continue
        package, _, imported = (node.module or "").rpartition(".")
        if package == "codsworth.model":
            replacement = f"\n{_standing_alone(imported, included)}\n"
        elif node.module in ("__future__", "codsworth.config.schema"):
            replacement = ""
        else:
            continue
        span = range(node.lineno - 1, node.end_lineno or node.lineno)
        lines[span.start : span.stop] = [replacement] + [""] * (len(span) - 1)
    return "".join(lines)
