"""From plain values to a checked Config, before any work starts."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from typing import TypeVar

from codsworth.config import limits, mixture
from codsworth.config.coercion import coerce
from codsworth.config.keys import KEYS, by_key, by_section, unknown_key
from codsworth.config.schema import Config, DataConfig, ModelConfig
from codsworth.config.sizing import SHAPE_KEYS, shape_for
from codsworth.config.stages import check_stages, steps_for, typed_entries
from codsworth.config.versions import changes
from codsworth.errors import UserError

__all__ = ["KEYS", "build", "build_section", "corpora", "format_size", "parse_size", "settled"]

Section = TypeVar("Section")


def build(values: Mapping[str, object]) -> Config:
    """Check nested values against the schema and each other. Missing keys take their defaults."""
    limits.check_tree(values, "The config")
    config = settled(build_section(Config, with_shape(values)))
    _check_model(config)
    _check_training(config)
    _check_targets(config)
    for data, _ in corpora(config.data):
        _check_encoding(data.encoding)
    check_stages(config)
    _check_paths(by_key(values))
    return config


def build_section(section: type[Section], values: object, prefix: str = "") -> Section:
    """Check each value by itself."""
    if not isinstance(values, Mapping):
        raise unknown_key(prefix[:-1])
    assert is_dataclass(section)
    known = {field.name: field for field in fields(section)}
    checked: dict[str, object] = {}
    for name, value in values.items():
        if name not in known:
            raise unknown_key(f"{prefix}{name}", value)
        field = known[name]
        if not (isinstance(field.type, type) and is_dataclass(field.type)):
            checked[name] = coerce(prefix + name, field, value)
        elif value is not None:  # YAML reads a section with nothing under it as null.
            checked[name] = build_section(field.type, value, f"{prefix}{name}.")
    return section(**checked)


def version_named(values: Mapping[str, object], otherwise: str) -> str:
    return str(coerce("recipe", KEYS["recipe"], values.get("recipe", otherwise)))


def under_version(values: Mapping[str, object], otherwise: str) -> Mapping[str, object]:
    """Nested values over the defaults of the recipe version that they name, or else of `otherwise`."""
    values, version = with_shape(values), version_named(values, otherwise)
    beneath = by_section({"recipe": version, **changes(version, by_key(values)).defaults})
    merged = dict(values)
    for name, node in beneath.items():
        given = values.get(name)
        if given is None:
            merged[name] = node
        elif isinstance(given, Mapping) and isinstance(node, Mapping):
            merged[name] = {**node, **given}
    return merged


def with_shape(values: Mapping[str, object]) -> Mapping[str, object]:
    """With model.size replaced by the shape that it stands for, around those keys of the shape that `values` has."""
    given = values.get("model")
    if not isinstance(given, Mapping) or given.get("size") is None:
        return values
    model = build_section(ModelConfig, given, "model.")
    if model.name or model.factory:
        other = "model.name" if model.name else "model.factory"
        raise UserError(f"model.size shapes Codsworth's own model, and {other} names another. Remove one of them.")
    assert model.size
    fixed = {name: getattr(model, name) for name in given if f"model.{name}" in SHAPE_KEYS}
    return {**values, "model": {**given, **asdict(shape_for(model.size, **fixed)), "size": None}}


def settled(config: Config) -> Config:
    """Where two spellings mean one recipe, the one that is saved and hashed."""
    train = replace(config.train, stages=typed_entries(config.train.stages))
    if train.tokens:
        steps = steps_for(replace(config, train=train), train.tokens)
        limits.check_number("train.steps", steps)
        train = replace(train, steps=steps, tokens=None)
    return replace(
        config,
        train=train,
        model=replace(config.model, factory=config.model.factory or None),
        optim=replace(config.optim, factory=config.optim.factory or None),
        callbacks={name: node for name, node in (config.callbacks or {}).items() if node is not None} or None,
    )


def _check_model(config: Config) -> None:
    model = config.model
    if model.heads % model.kv_heads:
        raise UserError(f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}. Change one of them.")
    if model.head_dim % 2:
        raise UserError(f"model.head_dim={model.head_dim} must be even, because rotary positions turn pairs.")
    if model.name and model.factory:
        raise UserError("model.factory and model.name each say which model to train. Remove one of them.")
    if model.weights == "fresh" and not model.name:
        raise UserError("model.weights=fresh needs an architecture. Write model=stock model.name=NAME.")


def _check_training(config: Config) -> None:
    train = config.train
    if train.bitwise and train.precision == "fp16":
        raise UserError("train.bitwise cannot scale the loss, as fp16 must. Set train.precision to fp32 or bf16.")
    if train.bitwise and train.reduce_dtype != "fp32":
        raise UserError("train.bitwise sums gradients as integers. Remove train.reduce_dtype=bf16.")
    if train.bitwise and (train.shard is True or train.shard not in ("auto", False, 1)):
        raise UserError("train.bitwise needs the whole gradient on each rank. Remove train.shard, or train.bitwise.")
    if config.init.state == "all" and not config.init.checkpoint:
        raise UserError("init.state=all needs a checkpoint to branch from. Set init.checkpoint.")
    if config.init.continue_data and not config.init.checkpoint:
        raise UserError("init.continue_data needs a checkpoint to branch from. Set init.checkpoint.")
    if train.memory_limit:
        parse_size(train.memory_limit, "train.memory_limit")


def _check_targets(config: Config) -> None:
    """Only that one is named. Importing it would run its code, which is for training to do."""
    nodes = {"model.factory": config.model.factory, "optim.factory": config.optim.factory}
    nodes |= {f"callbacks.{name}": node for name, node in (config.callbacks or {}).items()}
    for key, node in nodes.items():
        if node is not None and not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
            raise UserError(f"{key} does not say what to call. Add +{key}._target_=package.Name.")


def _check_paths(values: Mapping[str, object]) -> None:
    for place, text in limits.scalars(values, "The config"):
        key, name = place[0], str(place[-1]).rpartition(".")[2]
        if not isinstance(text, str) or name == "separator":
            continue
        if "\0" in text:
            raise UserError(f"{key} holds a NUL character, which no name or path can. Remove it.")
        if name.endswith(("dir", "checkpoint", "model")) and os.path.expanduser(text).startswith("~"):
            raise UserError(f"{key}={text} begins with the home of a user who does not exist. Write ~/ for your own.")


def _check_encoding(name: str) -> None:
    try:
        b"text".decode(name, "replace")  # Python also has codecs, such as hex, that do not give text.
    except (LookupError, ValueError):
        raise UserError(f"data.encoding={name} is not an encoding of text. Try utf-8 or cp1252.") from None


def corpora(data: DataConfig) -> list[tuple[DataConfig, float]]:
    """Each corpus of a mixture with its weight. An entry overrides the data keys around it."""
    if not data.mixture:
        return [(data, 1.0)]
    shared = asdict(replace(data, source=None, val_source=None, dir=None, mixture=()))
    found = []
    for entry, weight in zip(data.mixture, mixture.weights(data)):
        own = {name: value for name, value in entry.items() if name not in mixture.OWN_KEYS}
        if not own.keys() & {"source", "dir"}:
            raise UserError(f"The data.mixture entry {entry} needs a source or a dir.")
        found.append((build_section(DataConfig, shared | own, "data."), weight))
    return found


def parse_size(text: str, key: str) -> int:
    """Bytes in a size such as 3GiB or 500MB. A bare G or M is binary, as in Slurm."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?B)?|B)?", text.strip().upper())
    if not match or not float(match[1]):
        raise UserError(f"{key}={text} is not a size. Write it like 3GiB or 512MiB.")
    limits.check_number(key, float(match[1]))
    base = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * base ** " KMGT".index(match[2] or " "))


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
