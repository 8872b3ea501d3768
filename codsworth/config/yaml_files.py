"""Reading a YAML file so that it means what its author wrote.

YAML 1.1 reads 4:00:00 as 14400, 010 as 8, 1.10 as 1.1 and no as false. A file is therefore read twice, once with
types and once as mere text, and refused where the two part.
"""

import re
from collections.abc import Callable
from pathlib import Path

import yaml

from codsworth.config import limits
from codsworth.config.coercion import as_number
from codsworth.config.keys import KEYS, Tree, holds_text, owner
from codsworth.errors import UserError, one_line


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(limits.FILE_BYTES + 1)
        if len(content) > limits.FILE_BYTES:
            raise UserError(f"{path} is over the limit of 1 MiB {limits.WHERE}. Name a config file.")
        return content.decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as a config: {one_line(error)}. Name a UTF-8 YAML file.") from error


def parse(path: Path, text: str, load: Callable[[str], object], package: str = "") -> Tree:
    """`load` gives the values their types. `package` is the section that the file's keys belong to, if any."""
    try:
        as_written = yaml.load(text, yaml.BaseLoader) or {}
        if not isinstance(as_written, dict):
            raise UserError(f"{path} is not a config. Write one key to a line, as in `seed: 1`.")
        limits.check_tree(as_written, path)
        tree = load(text) if as_written else {}
        limits.check_tree(tree, path)
    except RecursionError:
        raise limits.too_deep(path) from None
    except UserError:
        raise
    except Exception as error:  # A bad tag or date reaches us as whatever its constructor raises.
        raise UserError(f"{path} cannot be read as a config: {one_line(error)}. Correct its YAML.") from error
    assert isinstance(tree, dict)
    written = dict(limits.scalars(as_written, path))
    for place, value in limits.scalars(tree, path):
        key = ".".join(name for name in (package, *place) if name and isinstance(name, str))
        if not isinstance(value, str | int | float | None):
            raise UserError(f"{path}: YAML reads {key} as a {type(value).__name__}. Write it as text, in quotes.")
        if place in written and _is_retyped(key, str(written[place]), value):
            raise UserError(
                f"{path}: YAML reads `{key}: {written[place]}` as {value!r}. "
                f'Put "{written[place]}" in quotes if you mean it as written, or write {str(value).lower()}.'
            )
    return tree


def _is_retyped(key: str, written: str, value: object) -> bool:
    key = re.sub(r"^data\.mixture\.", "data.", key)
    if value is None or isinstance(value, str) or not owner(key):
        return False
    wants_text = holds_text(key) or key == "eval.tasks"
    if isinstance(value, bool):  # `tied: no` is plain, but nothing says whether a sub-key's `no` is false or Norway.
        return wants_text or (key not in KEYS and written.lower() not in ("true", "false"))
    if wants_text or key.startswith("cluster.sbatch."):
        return written != str(value)
    return bool(re.fullmatch(r"[-+]?(0[\d_]+|[\d_]+:[\d_:.]+)", written)) and as_number(written) != value
