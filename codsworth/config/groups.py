"""The files under conf/, composed by Hydra.

This uses Hydra's compose interface and not @hydra.main, which gives each rank an output folder of its own and accepts
any key that starts with +.
"""

import builtins
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from codsworth.config import yaml_files
from codsworth.config.interpolation import escaped
from codsworth.config.keys import SECTIONS, Tree, by_key
from codsworth.errors import UserError, one_line, suggest

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout and a snapshot have it beside.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"
GROUPS = ("experiment", "model", "data", "optim", "cluster")
# In a checkout, people put their own experiments beside these.
SHIPPED_EXPERIMENTS = ("demo", "shakespeare", "124m", "350m", "staged", "124m-chat")


@dataclass(frozen=True)
class Files:
    """What the chosen groups and experiment say."""

    tree: Tree
    own_keys: list[str]  # those that the user's own files set
    warnings: list[str]
    keys_by_file: dict[str, list[str]]  # by names such as optim/adamw, for each file that was read


def choices(group: str, config_dir: Path = Path("conf")) -> list[str]:
    folders = (CONF / group, config_dir / group)
    return sorted({str(path.relative_to(f).with_suffix("")) for f in folders for path in f.glob("**/*.yaml")})


@contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra keeps its state in singletons. We work on copies, so that a caller's own Hydra app finds them unchanged."""
    plugins = {Plugins: Plugins.instance()}  # Hydra would otherwise search for them anew, and miss any added by hand.
    state = Singleton.get_state()
    originals = {kind: kind() for kind in state["instances"]}
    Singleton.set_state(state | {"instances": state["instances"] | plugins})
    try:
        GlobalHydra.instance().clear()
        Plugins.instance().register(_CheckedFiles)
        # Hydra's own configs stand in for a main folder, because without one it reads the source of every caller.
        with hydra.initialize_config_module("hydra.conf", job_name="codsworth", version_base="1.3"):
            yield
    finally:
        Singleton.set_state(state | {"instances": originals | plugins})


def compose_files(chosen: Mapping[str, str], config_dir: Path) -> Files:
    """Call it inside own_hydra()."""
    warnings = [warning for group, name in chosen.items() for warning in _check_choice(group, name, config_dir)]
    groups = [group for group in chosen if group != "experiment"]
    overrides = [f"{group}={chosen[group]}" for group in groups]
    plain = _compose(overrides, config_dir)
    if not (experiment := chosen.get("experiment")):
        return replace(plain, warnings=warnings)

    whole = _compose([*overrides, f"+experiment={experiment}"], config_dir)

    def outside_groups(keys: list[str]) -> list[str]:
        return [key for key in keys if key.partition(".")[0] not in groups]

    # In Hydra an experiment's inline values beat a group chosen on the command line. Here the command line wins.
    tree = whole.tree | {group: plain.tree.get(group, {}) for group in groups}
    own_keys = plain.own_keys + outside_groups(whole.own_keys)
    keys_by_file = {
        file: plain.keys_by_file.get(file, outside_groups(keys)) for file, keys in whole.keys_by_file.items()
    }
    name, usual_name = (by_key(one).get("run.name", "demo") for one in (tree, plain.tree))
    if name == usual_name and isinstance(run := tree.setdefault("run", {}), dict):
        run["name"] = escaped(experiment)
    return Files(tree, own_keys, warnings, keys_by_file)


def _check_choice(group: str, name: str, config_dir: Path) -> Iterator[str]:
    """Yields what is worth a warning."""
    shipped, own = (folder / group / f"{name}.yaml" for folder in (CONF, config_dir))
    if name not in choices(group, config_dir):
        hint = suggest(name, choices(group, config_dir))
        raise UserError(f"There is no {group} called {name!r}. {hint} Your own goes in {own}.")
    path = shipped if shipped.exists() else own
    text = yaml_files.read_text(path)
    if group == "experiment" and _package(text) != "_global_":
        raise UserError(f"{path} would be ignored. Make '# @package _global_' its first line.")
    if own.exists() and _without_comments(yaml_files.read_text(own)) != _without_comments(text):
        yield f"{own} has no effect, because Codsworth has its own {group} of that name. Rename your file."


def _compose(overrides: list[str], config_dir: Path) -> Files:
    primary = OmegaConf.load(CONF / "config.yaml")
    folders = [folder.resolve() for folder in (CONF, config_dir) if folder.is_dir()]
    primary.hydra = {"searchpath": [escaped(f"{_CheckedFiles.scheme()}://{folder}") for folder in folders]}
    ConfigStore.instance().store("codsworth", primary)
    _CheckedFiles.own_keys.clear()
    _CheckedFiles.keys_by_file.clear()
    try:
        composed = hydra.compose("codsworth", overrides)
    except UserError:
        raise
    except Exception as error:  # Hydra answers a malformed defaults list with errors of many kinds.
        raise UserError(f"The config cannot be composed: {one_line(error)}. Check your files under conf/.") from error
    tree = cast(Tree, OmegaConf.to_container(composed))
    return Files(tree, list(_CheckedFiles.own_keys), [], dict(_CheckedFiles.keys_by_file))


def _without_comments(text: str) -> list[str]:
    return [line for line in re.sub(r"(^|\s)#.*", "", text).splitlines() if line.strip()]


def _package(text: str) -> str | None:
    header = re.search(r"^(?:---)?[ \t]*#[ \t]*@package[ \t]+(\S+)", text, re.MULTILINE)
    return header[1] if header else None


class _CheckedFiles(ConfigSource):
    """A folder of YAML files. Hydra's own would retype values, miss a header under `---`, and let an empty section
    wipe out a group."""

    own_keys: ClassVar[list[str]] = []  # Hydra makes the instances, so what they learn is collected here.
    keys_by_file: ClassVar[dict[str, list[str]]] = {}

    @staticmethod
    def scheme() -> str:
        return "codsworth"

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        text = yaml_files.read_text(path)
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        package = _package(text) or (group if group in SECTIONS else "_global_")
        section = "" if package == "_global_" else package
        tree = yaml_files.parse(path, text, lambda text: OmegaConf.to_container(OmegaConf.create(text)), section)
        if not section:
            tree = {key: node for key, node in tree.items() if node is not None or key not in (*SECTIONS, "defaults")}
        values = {key: node for key, node in tree.items() if key != "defaults"}
        keys = self.keys_by_file[f"{group}/{name}"] = list(by_key({section: values} if section else values))
        if Path(self.path) != CONF.resolve() or (group == "experiment" and name not in SHIPPED_EXPERIMENTS):
            self.own_keys.extend(keys)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(tree), {"package": _package(text)})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        return sorted(path.stem for path in Path(self.path, config_path).glob("*.yaml"))

    def _file(self, config_path: str) -> Path:
        return Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")
