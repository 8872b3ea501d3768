"""From overrides to a Config. Hydra composes: the schema's defaults, then groups, an experiment, and single keys."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from codsworth.config.checks import build, check
from codsworth.config.keys import (
    KEYS,
    MAX_DEPTH,
    Tree,
    differing_keys,
    flatten,
    holds_text,
    owner,
    recipe_keys,
    scalars,
    to_dict,
    unknown_key,
    value,
)
from codsworth.config.schema import Config
from codsworth.config.sizing import SHAPE_KEYS
from codsworth.config.yaml_files import CONF, CheckedFiles, ConfFolders, read_yaml
from codsworth.errors import UserError, first_line, one_line, suggest
from codsworth.files import digest

# Hydra wants a main folder, and gets its own. Our conf/ and the user's follow it on the search path, as ConfFolders.
MAIN = "pkg://hydra.conf"
MAX_RUNS = 1000  # of a sweep; also the most that a Slurm job array takes by default
# In a checkout, people put their own experiments beside these.
SHIPPED_EXPERIMENTS = ("demo", "shakespeare", "124m", "350m", "staged", "124m-chat")
_FROM_ENV = re.compile(r"\$\{\s*oc\.env\s*:")
# In the name of a factory's argument, or of its variable.
_SECRET = re.compile(r"(?i)(token|key|secret|password|auth|credentials?)(?![a-z])")


class Loaded(NamedTuple):
    config: Config
    # What the user gave, typed or in their own files: a key, or a choice such as model=124m with its keys.
    typed: dict[str, list[str]]
    warnings: list[str]
    values: Tree  # by dotted key, before they were checked
    is_whole: bool = False  # It began from a saved config, so none of its values is a default.


@contextmanager
def own_hydra(folders: Sequence[str | Path] = (CONF, "conf"), help_text: str = "") -> Iterator[None]:
    """Hydra keeps its state in singletons. We work on copies, so that a caller's own Hydra app finds them unchanged."""
    plugins = {Plugins: Plugins.instance()}  # Hydra would otherwise search for them anew, and miss any added by hand.
    state = Singleton.get_state()
    originals = {kind: kind() for kind in state["instances"]}
    Singleton.set_state(state | {"instances": state["instances"] | plugins})
    try:
        GlobalHydra.instance().clear()
        CheckedFiles.history.clear()
        Plugins.instance().register(CheckedFiles)
        Plugins.instance().register(ConfFolders)
        ConfFolders.folders = list(dict.fromkeys(Path(one).resolve() for one in folders if Path(one).is_dir()))
        # Plain values, and not a structured config: OmegaConf knows no Literal, and 1e4 is no int to it.
        store("schema", to_dict(Config()) | {"hydra": {"help": {"header": help_text.replace("$", "$$")}}})
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        hint = suggest(name, error.options) if error.options else ""
        raise UserError(
            f"There is no {group or 'config'} called {name!r}. {hint} Yours goes in {Path('conf', group, name)}.yaml."
        ) from error
    except UserError:
        raise
    except (HydraException, OmegaConfBaseException, ValueError, RecursionError) as error:
        if (found := re.match(r"Could not (?:override|delete from config\.) '(.+?)'", str(error))) and (
            owner(found[1]) not in (*KEYS, "experiment") and not found[1].startswith("hydra")
        ):
            raise unknown_key(found[1]) from error
        raise UserError(f"{one_line(error)} {first_line(error.__cause__) if error.__cause__ else ''}") from error
    finally:
        ConfFolders.folders = []
        Singleton.set_state(state | {"instances": originals | plugins})


def store(name: str, tree: Tree, group: str | None = None) -> None:
    ConfigStore.instance().store(name, tree, group, package="_global_")


def initialized() -> Any:
    """A context for hydra.compose()."""
    return hydra.initialize_config_module(MAIN.removeprefix("pkg://"), job_name="codsworth", version_base="1.3")


def escaped(node: Any, but_for_env: bool = False) -> Any:
    """With every ${ made literal, for values that were resolved once already."""
    if isinstance(node, Mapping):
        return {name: escaped(item, but_for_env) for name, item in node.items()}
    if isinstance(node, list | tuple):
        return [escaped(item, but_for_env) for item in node]
    if but_for_env and _FROM_ENV.search(str(node)):
        return node
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", node) if isinstance(node, str) else node


def quoted(word: str, multirun: bool = False) -> str:
    """The one pass before Hydra, whose grammar stumbles over commas, accents and brackets in a path, and reads the
    tag 1.10 as a number. The schema says which keys hold text, and their values are put in quotes."""
    # Hydra neither deletes a key that is null, nor adds a sub-key that a saved config has already.
    if word[:1] == "~" and word[1:] in KEYS and KEYS[word[1:]].default is None:
        return f"{word[1:]}=null"
    word = re.sub(r"^\+(?=(callbacks|\w+\.\w+)\.)", "++", word)
    key, equals, text = word.partition("=")
    name = key.lstrip("+")
    if not (equals or word.startswith("~")):
        raise UserError(f"{word!r} is not an override. Write key=value, as in data.source=FILE, or see --help.")
    # The parsers of Hydra and OmegaConf take minutes on deep text, and Python reads no number of thousands of digits.
    depths = accumulate((letter in "[{(") - (letter in "]})") for letter in text)
    if max([key.count("."), *depths]) > MAX_DEPTH or re.search(r"\d{400}", text):
        raise UserError(f"{name[:80]} is over the limit of {MAX_DEPTH} levels or 400 digits. Simplify it.")
    is_list = text.startswith(("[", "{")) and (name not in KEYS or KEYS[name].type not in (str, str | None))
    if not equals or is_list or re.fullmatch(r"null|'.*'|\".*\"", text, re.DOTALL):
        return word
    try:
        is_sweep = parse([f"key={text}"])[0].is_sweep_override()
        if not holds_text(name) or (multirun and is_sweep and "(" in text):
            return word
    except OverrideParseException:
        is_sweep = True  # if it has commas
    pieces = text.split(",") if multirun and is_sweep else [text]
    return f"{key}=" + ",".join(
        one if one == "null" else QuotedString(one, Quote.single).with_quotes() for one in pieces
    )


def parse(overrides: Sequence[str]) -> list[Override]:
    hydra_now = GlobalHydra.instance().hydra  # Only glob() needs it.
    return OverridesParser.create(hydra_now.config_loader if hydra_now else None).parse_overrides(list(overrides))


def expand(overrides: Sequence[str]) -> list[list[str]]:
    """The overrides of each run, as Hydra's basic sweeper lists them."""
    parsed = parse(overrides)
    runs = 1
    for override in filter(Override.is_discrete_sweep, parsed):
        if isinstance(span := override.value(), RangeSweep):
            span.shuffle = False  # That would list all of it, before it has been measured.
            if not span.step:
                raise UserError(f"{override.input_line} has no end. Give range() a step other than 0.")
        runs *= len(list(islice(override.sweep_string_iterator(), MAX_RUNS + 1)))
    if not 0 < runs <= MAX_RUNS:
        raise UserError(f"A sweep needs a run, and has a limit of {MAX_RUNS:,}. Check its range(), or split it up.")
    return BasicSweeper.split_arguments(parsed, None)[0]


def without_hydra(cfg: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(cfg, [str(name) for name in cfg if name != "hydra"]) if "hydra" in cfg else cfg


def resolved(cfg: DictConfig) -> Tree:
    """By dotted key, and without Hydra's own section."""
    if dotted := [name for name in map(str, cfg) if "." in name]:
        raise UserError(f"{dotted[0]} has a dot in one name. In a file, put each key inside its section.")
    cfg = deepcopy(without_hydra(cfg))
    raw: Any = OmegaConf.to_container(cfg)
    try:
        # A secret stays a reference until its object is made. The recipe must hold a factory's other values.
        for path, text in scalars(raw, "The config"):
            key = ".".join(map(str, path))
            is_private = path[0] == "callbacks" or (".factory." in key and _SECRET.search(f"{key} {text}"))
            if is_private and isinstance(text, str) and _FROM_ENV.search(text):
                if re.search(r"\$\{(?!\s*oc\.(env|decode))[^}]*\$\{\s*oc\.env", text):
                    raise UserError(
                        f"{key} has oc.env inside another resolver, which would save its value. Take it out."
                    )
                OmegaConf.update(cfg, key, re.sub(r"(?<!\\)(?=\$\{\s*oc\.(env|decode)\s*:)", r"\\", text))
        return flatten(OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True, enum_to_str=True))
    except (OmegaConfBaseException, RecursionError) as error:
        raise UserError(
            f"{getattr(error, 'full_key', None) or 'The config'} cannot be resolved: {first_line(error)}. Refer to a "
            "key as ${train.steps} and to a variable as ${oc.env:NAME}, or write \\${ for those very characters."
        ) from error


def load(cfg: DictConfig, overrides: Sequence[str], config_name: str, saved: Config | None) -> Loaded:
    """Check what Hydra has just composed. `saved` is the config that it started from, if any."""
    given: Tree = {}
    for override in parse(overrides):
        if not override.is_delete():
            given |= flatten({override.key_or_group: override.value()})
    primary = config_name.removesuffix(".yaml")  # Each composition reads this first.
    files = list(dropwhile(lambda name: name != primary, CheckedFiles.history))
    typed, warnings = _typed(cfg, given, files)

    if "experiment" in given and "run.name" not in typed and OmegaConf.select(cfg, "run.name") == Config.run.name:
        OmegaConf.update(cfg, "run.name", given["experiment"])
    values = resolved(cfg)
    if values.get("model.size"):  # Other keys may refer to ${model.width}.
        shaped = build(
            {key: values[key] for key in values if key in ("model.size", "ladder.predict", *SHAPE_KEYS)}, typed
        )
        for key in SHAPE_KEYS:
            OmegaConf.update(cfg, key, value(shaped, key), force_add=True)
        values = resolved(cfg)
        for word, keys in typed.items():
            if "=" in word and keys and set(keys) <= set(SHAPE_KEYS):
                warnings.append(f"{word} has no effect: model.size stands in for its shape.")
    if "train.steps" in given and values.pop("train.tokens", None) and "train.tokens" in given:
        raise UserError("train.tokens stands in for train.steps. Give only one of them.")
    if "train.steps" in typed and values.get("train.tokens") and "train.tokens" not in given:
        warnings.append("train.steps has no effect: train.tokens stands in for it. Keep one of them.")
    if "model.name" in typed and not (saved or "model/pretrained" in files or values.get("model.weights") == "fresh"):
        warnings.append("model.name alone keeps the optimizer settings of pretraining. Add model=pretrained.")
    if not saved:
        return Loaded(finish(values, typed), typed, warnings, values)

    foreign = {key: values.pop(key) for key, item in saved.foreign.items() if values.get(key, ...) == item}
    config = replace(finish(values, typed), foreign=foreign)
    command = digest([saved.command, config.command])[:8]
    # It is still the command that made the saved config, unless it changes the recipe.
    config = replace(config, command=command if differing_keys([saved, config]) else saved.command)
    return Loaded(config, typed, warnings, values, is_whole=True)


def _typed(cfg: DictConfig, given: Tree, files: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """What the user gave, in overrides and in their own files, and the warnings about those files."""
    typed = {key: [key] for key, item in given.items() if item is not None and key != "saved"}
    warnings = []
    for name in files:
        path, values = CheckedFiles.history[name]
        group, _, choice = name.partition("/")
        for key, item in values.items():
            # To OmegaConf, the schema's default fills a ???.
            if item == "???" and key not in given and OmegaConf.select(cfg, key) == value(Config(), key):
                raise UserError(f"This config needs a value for {key}. Add {key}=... to the command.")
        if not path.is_relative_to(CONF) or (group == "experiment" and choice not in SHIPPED_EXPERIMENTS):
            typed |= {key: [key] for key, item in values.items() if item is not None}
        if given.get(group) == choice:
            typed[f"{group}={choice}"] = [] if group == "experiment" else list(values)
            del typed[group]
        if group == "experiment" and (kept := [key for key in values if key.partition(".")[0] in given.keys() - {key}]):
            warnings.append(f"{name} sets {', '.join(kept)}, which in Hydra wins over a group on the command line.")
        for other in (folder / f"{name}.yaml" for folder in ConfFolders.folders):
            if choice and other.is_file() and other != path and read_yaml(other, group) != read_yaml(path, group):
                warnings.append(f"{other} has no effect, because {path} comes first. Rename one of them.")
    return typed, warnings


def finish(values: Tree, typed: Mapping[str, list[str]]) -> Config:
    """`values` is by dotted key."""
    list(scalars(values, "The config"))
    config = build(values, typed)
    check(config)
    deciding = recipe_keys(config)
    asked = [word for word in typed if "=" in word or word.startswith("ladder.") or owner(word) in deciding]
    return replace(config, command=digest({word: str(values.get(owner(word))) for word in asked})[:8])
