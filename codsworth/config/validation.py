"""From plain values to a checked Config, before any work starts."""

import codecs
import difflib
import math
import operator
import re
from collections.abc import Mapping
from dataclasses import Field, asdict, fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from codsworth.config.schema import Config, DataConfig
from codsworth.errors import UserError

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
_OTHER_NAMES = {  # as other trainers call them
    "batch_size": "train.global_batch",
    "learning_rate": "optim.lr",
    "max_steps": "train.steps",
    "block_size": "train.seq_len",
}
_MISMATCH = object()


def _keys(section: Any, prefix: str = "") -> dict[str, Field]:
    found: dict[str, Field] = {}
    for field in fields(section):
        name = prefix + field.name
        found |= _keys(field.type, name + ".") if is_dataclass(field.type) else {name: field}
    return found


KEYS = _keys(Config)
# Keys that hold a dict, whose sub-keys are the user's to choose.
OPEN_KEYS = tuple(
    key for key, field in KEYS.items() if dict in map(get_origin, get_args(field.type)[:1]) and field.default is None
)


def owner(key: str) -> str | None:
    """The schema's key that `key` is, or lies under: model.factory for model.factory.width."""
    return key if key in KEYS else next((known for known in OPEN_KEYS if key.startswith(f"{known}.")), None)


def build(values: Mapping[str, Any]) -> Config:
    """Check nested values against the schema and each other. Missing keys take their defaults."""
    config: Config = build_section(Config, values)
    model, train = config.model, config.train
    if model.heads % model.kv_heads:
        raise UserError(f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}. Change one of them.")
    if model.head_dim % 2:
        raise UserError(f"model.head_dim={model.head_dim} must be even, because rotary positions turn pairs.")
    if model.name and config.data.mask_documents:
        raise UserError("data.mask_documents needs our own model. With model=pretrained, use data.packing=padded.")
    if model.name and model.factory:
        raise UserError("model.factory and model.name each say which model to train. Remove one of them.")
    if model.weights == "fresh" and not model.name:
        raise UserError("model.weights=fresh needs an architecture. Write model=stock model.name=NAME.")
    if train.bitwise and train.precision == "fp16":
        raise UserError("train.bitwise cannot scale the loss, as fp16 must. Set train.precision to fp32 or bf16.")
    targets = {"model.factory": model.factory, "optim.factory": config.optim.factory}
    for key, node in (targets | {f"callbacks.{name}": node for name, node in (config.callbacks or {}).items()}).items():
        if node is not None and not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
            raise UserError(f"{key} does not say what to call. Add +{key}._target_=package.Name.")
    if train.bitwise and train.reduce_dtype != "fp32":
        raise UserError("train.bitwise sums gradients as integers. Remove train.reduce_dtype=bf16.")
    if config.init.state == "all" and not config.init.checkpoint:
        raise UserError("init.state=all needs a checkpoint to branch from. Set init.checkpoint.")
    if train.memory_limit:
        parse_size(train.memory_limit, "train.memory_limit")
    for data, _ in corpora(config.data):
        try:
            codecs.lookup(data.encoding)
        except LookupError:
            raise UserError(f"data.encoding={data.encoding} is not an encoding. Try utf-8 or cp1252.") from None
    if train.tokens:
        steps = math.ceil(train.tokens / (train.global_batch * train.seq_len))
        config = replace(config, train=replace(train, steps=steps, tokens=None))
    return config


def build_section(section: Any, values: Any, prefix: str = "") -> Any:
    if not isinstance(values, Mapping):
        raise UserError(
            f"{prefix[:-1]} is a section, not a value. Set a key in it, such as {prefix}{fields(section)[0].name}."
        )
    known = {field.name: field for field in fields(section)}
    checked = {}
    for name, value in values.items():
        if name not in known:
            raise unknown_key(f"{prefix}{name}", value)
        field = known[name]
        if is_dataclass(field.type):
            checked[name] = build_section(field.type, value, f"{prefix}{name}.")
        else:
            checked[name] = _check(prefix + name, field, value)
    return section(**checked)


def unknown_key(key: str, value: Any = None) -> UserError:
    while isinstance(value, Mapping) and value:
        inner, value = next(iter(value.items()))
        key = f"{key}.{inner}"
    leaf = key.split(".")[-1]
    same_leaf = [known for known in KEYS if known.split(".")[-1] == leaf]
    close = (
        [_OTHER_NAMES[leaf]] if leaf in _OTHER_NAMES else difflib.get_close_matches(key, [*KEYS, "+experiment"], 1, 0.8)
    )
    if likely := same_leaf if len(same_leaf) == 1 else close:
        return UserError(f"{key} is not a config key. Did you mean {likely[0]}?")
    return UserError(
        f"{key} is not a config key. --help lists them; a new one needs a line in codsworth/config/schema.py."
    )


def options(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _plain(key: str, value: Any) -> Any:
    """As a saved config will hold it, so that every spelling gives one Config and one run name."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if hasattr(value, "__fspath__"):
        return str(value)
    if type(value) not in (NoneType, bool, int, float, str) or value != value:
        raise UserError(f"{key}={value!r} cannot be saved in a config. Use numbers, text, lists and dicts of them.")
    return value


def _check(key: str, field: Field, value: Any) -> Any:
    if key in OPEN_KEYS and isinstance(value, Mapping):
        node = _plain(key, value)
        return {name: item for name, item in node.items() if item is not None or key != "callbacks"} or None
    for option in options(field.type):
        if (converted := _convert(option, value)) is not _MISMATCH:
            break
    else:
        raise UserError(f"{key}={value!r} must be {' or '.join(map(_describe, options(field.type)))}.")
    if isinstance(converted, int | float):
        for bound, (holds, words) in _BOUNDS.items():
            if bound in field.metadata and not holds(converted, field.metadata[bound]):
                raise UserError(f"{key}={value} must be {words} {field.metadata[bound]}.")
    return converted


def _convert(kind: Any, value: Any) -> Any:
    origin = get_origin(kind)
    if origin is Literal:
        return value if value in get_args(kind) else _MISMATCH
    if origin is tuple:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        items = [_convert(get_args(kind)[0], item) for item in (value if isinstance(value, list | tuple) else [value])]
        return _MISMATCH if _MISMATCH in items else tuple(items)
    if kind in (int, float) and not isinstance(value, bool):
        try:
            number = float(value)  # YAML reads 1e4 as text, and Hydra reads it as a float
        except (TypeError, ValueError):
            return _MISMATCH
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            return _MISMATCH
        return value if type(value) is kind else kind(number)
    if kind is str and (type(value) in (int, float) or hasattr(value, "__fspath__")):
        return str(value)
    return value if type(value) is (origin or kind) else _MISMATCH


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    return _TYPE_NAMES.get(kind, "a list, as --help shows")


def corpora(data: DataConfig) -> list[tuple[DataConfig, float]]:
    """Each corpus of a mixture with its weight. An entry overrides the data keys around it."""
    if not data.mixture:
        return [(data, 1.0)]
    shared = asdict(replace(data, source=None, val_source=None, dir=None, mixture=()))
    found = []
    for entry in data.mixture:
        own = dict(entry)
        weight = _convert(float, own.pop("weight", 1))
        if weight is _MISMATCH or weight <= 0 or not own.keys() & {"source", "dir"}:
            raise UserError(f"The data.mixture entry {entry} needs a source or a dir, and a weight above 0.")
        found.append((build_section(DataConfig, shared | own, "data."), weight))
    return found


def parse_size(text: str, key: str) -> int:
    """Bytes in a size such as 3GiB or 500MB. A bare G or M is binary, as in Slurm."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?B)?|B)?", text.strip().upper())
    if not match or not float(match[1]):
        raise UserError(f"{key}={text} is not a size. Write it like 3GiB or 512MiB.")
    base = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * base ** " KMGT".index(match[2] or " "))


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
