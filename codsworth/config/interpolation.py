"""OmegaConf's ${...}, with one ${now:...} for a whole launch."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from codsworth.config.keys import SECTIONS, Tree, owner
from codsworth.config.schema import Config
from codsworth.config.validation import build
from codsworth.errors import UserError, first_line

# The time of a launch, given its config as it would be at ANY_TIME. That config is equal on all ranks and after a
# requeue, so it can say how the ranks meet and under which name the time is kept.
Clock = Callable[[Config], datetime]
ANY_TIME = datetime(2001, 1, 1, 1, 1, 1)


def resolve(trees: Sequence[DictConfig], clock: Clock | None) -> list[Tree]:
    """Replaces the resolver for `now`, so call it inside groups.own_hydra()."""
    asked = []
    moment = ANY_TIME

    def now(pattern: str) -> str:
        asked.append(pattern)
        return moment.strftime(str(pattern))

    OmegaConf.register_new_resolver("now", now, replace=True)
    values = [resolved(tree) for tree in trees]
    if not asked:
        return values
    moment = clock(build(values[0])) if clock else datetime.now()
    return [resolved(tree) for tree in trees]


def resolved(tree: DictConfig) -> Tree:
    with _explained():
        return cast(Tree, OmegaConf.to_container(tree, resolve=True, throw_on_missing=True, enum_to_str=True))


def resolved_key(tree: DictConfig, key: str) -> object:
    with _explained():
        return OmegaConf.select(tree, key, throw_on_missing=True)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MissingMandatoryValue as error:
        key = error.full_key
        raise UserError(f"This config needs a value for {key}. Add {key}=... to the command.") from error
    except (OmegaConfBaseException, RecursionError) as error:
        raise UserError(
            f"{getattr(error, 'full_key', None) or 'The config'} cannot be resolved: {first_line(error)}. "
            "Refer to a key as ${train.steps}, and to a variable that is set as ${oc.env:NAME}."
        ) from error


def first_unknown(text: str) -> str | None:
    """What the first ${...} that could not resolve holds, such as the HOME of a shell's ${HOME}."""
    for match in re.finditer(r"(?<!\\)(?:\\\\)*\$\{(?=([^}]*)(\}?))", text):
        inside, closed = match.groups()
        resolver, colon, _ = inside.partition(":")
        if colon:
            is_known = OmegaConf.has_resolver(resolver.strip())
        else:
            is_known = bool(owner(inside.strip())) or inside in SECTIONS or inside.startswith(".")
        if not (closed and is_known):
            return inside or " "
    return None


def escaped(value: object) -> object:
    """The value with every ${ in its text made literal."""
    if isinstance(value, str):
        return re.sub(r"(?<!\\)(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return {key: escaped(item) for key, item in value.items()} if isinstance(value, dict) else value
