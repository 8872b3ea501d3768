"""Reading a saved config of any release. It is data: this resolves no interpolation and imports no target."""

from dataclasses import replace
from pathlib import Path

from codsworth.checkpoint.migrate import upgrade_config
from codsworth.config.checks import build, corpora
from codsworth.config.keys import SECTIONS, flatten, leaves
from codsworth.config.schema import Config
from codsworth.config.yaml_files import read_yaml
from codsworth.errors import UserError


def read_config(path: Path) -> Config:
    """Keys and values that only an edited Codsworth allows are set aside in `foreign`."""
    tree, header = read_yaml(path)
    if wrong := [name for name in SECTIONS if not isinstance(tree.get(name, {}), dict)]:
        raise UserError(f"{path}: {wrong[0]} is a section, not a value. Put its keys under it.")
    values, foreign = flatten(upgrade_config(tree)), {}
    for key in list(values):
        try:
            corpora(build({key: values[key]}).data)
        except UserError:
            foreign[key] = values.pop(key)
    return replace(build(values), foreign=foreign, command=header.get("command"))


def describe_foreign(config: Config) -> str:
    return ", ".join(f"{key}={item}" for key, item in leaves(config.foreign).items())
