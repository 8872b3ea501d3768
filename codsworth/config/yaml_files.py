"""YAML files, read so that they mean what their author wrote, for us and for Hydra.

YAML 1.1 reads 4:00:00 as 14400, 010 as 8, 1.10 as 1.1 and no as false. A file is therefore read twice, once with
types and once as mere text, and refused where the two part.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from codsworth.config.keys import KEYS, SECTIONS, Tree, as_number, flatten, holds_text, scalars, to_dict
from codsworth.config.schema import Config
from codsworth.errors import UserError, one_line

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout and a snapshot have it beside.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
LADDER = "ladder.yaml"  # marks the folder of a ladder, whose runs lie in folders under it
MAX_BYTES = 2**20


def to_yaml(config: Config) -> str:
    header = f"# @command {config.command}\n" if config.command else ""
    return header + yaml.safe_dump(to_dict(config), sort_keys=False, allow_unicode=True)


def read_yaml(path: Path, group: str | None = None) -> tuple[Tree, dict[str, str]]:
    """Its values, and its header lines such as `# @package _global_`. `group` is given for a file under conf/."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 MiB. Name a config file.")
        as_text = yaml.load(text, yaml.BaseLoader) or {}
        written = dict(scalars(as_text, path))
        if not isinstance(as_text, dict):
            raise UserError(f"{path} is not a config. Write one key to a line, as in `seed: 1`.")
        tree: Any = {}
        if as_text:  # Hydra's files are OmegaConf's dialect, in which 1e-3 is a number.
            tree = yaml.safe_load(text) if group is None else OmegaConf.to_container(OmegaConf.create(text))
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{path} is nested beyond the limit. Flatten it.") from None
    except Exception as error:  # A bad tag or date reaches us as whatever its constructor raises.
        raise UserError(f"{path} cannot be read as a config: {one_line(error)}. Name a UTF-8 YAML file.") from error

    header = dict(re.findall(r"^(?:---)?[ \t]*#[ \t]*@(\w+)[ \t]+(\S+)", text, re.MULTILINE))
    for place, item in scalars(tree, path):
        key = ".".join(name for name in (header.get("package", group), *place) if name and isinstance(name, str))
        key = key.removeprefix("_global_.").replace("data.mixture.", "data.")
        if place in written and _is_retyped(key, str(written[place]), item):
            raise UserError(
                f"{path}: YAML reads `{key}: {written[place]}` as {item!r}. "
                f'Put "{written[place]}" in quotes if you mean it as written, or write {str(item).lower()}.'
            )
    # A section with nothing under it is null, which would wipe out its group.
    return {
        name: node for name, node in tree.items() if node is not None or name not in (*SECTIONS, "defaults")
    }, header


def _is_retyped(key: str, written: str, item: object) -> bool:
    if item is None or isinstance(item, str):
        return False
    if isinstance(item, bool):  # `tied: no` is plain, but nothing says whether a sub-key's `no` is false or Norway.
        return holds_text(key) or (key not in KEYS and written.lower() not in ("true", "false"))
    if holds_text(key) or key.startswith("cluster.sbatch."):
        return written != str(item)
    return bool(re.fullmatch(r"[-+]?(0[\d_]+|[\d_]+:[\d_:.]+)", written)) and as_number(written) != item


class CheckedFiles(FileConfigSource):
    """A folder on Hydra's search path, read by read_yaml. Hydra's own reader also misses a header under `---`."""

    # Hydra does not say where a value came from. So each file's path and values, in the order of their last reading.
    history: ClassVar[dict[str, tuple[Path, Tree]]] = {}

    @staticmethod
    def scheme() -> str:
        return "codsworth"

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removesuffix(".yaml")
        path = Path(self.path, f"{name}.yaml")
        group = name.rpartition("/")[0]
        tree, header = read_yaml(path, group)
        package = header.get("package", group).replace("_global_", "")
        values = {key: node for key, node in tree.items() if key != "defaults"}
        self.history.pop(name, None)
        self.history[name] = path, flatten({package: values} if package else values)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(tree), {"package": header.get("package")})


class ConfFolders(SearchPathPlugin):
    """Puts our conf/ and the user's on the search path. A plugin cannot be unregistered, so `folders` is emptied."""

    folders: ClassVar[list[Path]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.append("codsworth", f"codsworth://{folder}")
