"""The schema as text, for --help and for docs/configuration.md."""

import json

from codsworth.config.groups import GROUPS, choices
from codsworth.config.keys import KEYS
from codsworth.config.versions import LATEST, default_of


def help_text(sections: tuple[str, ...]) -> str:
    groups = [f"  {'+' * (group == 'experiment')}{group}={' | '.join(choices(group))}" for group in GROUPS]
    keys = [
        f"  {f'{key}={_show(_for_a_new_run(key))}':<38} {field.metadata['doc']}"
        for key, field in KEYS.items()
        if key.startswith(sections)
    ]
    return "\n".join(["groups:", *groups, "", "keys, with their defaults:", *keys])


def markdown_table() -> str:
    rows = [
        f"| `{key}` | `{_show(_for_a_new_run(key))}` | {field.metadata['kind']} | {field.metadata['doc']} |"
        for key, field in KEYS.items()
    ]
    return "\n".join(["| Key | Default | Kind | Meaning |", "|---|---|---|---|", *rows]) + "\n"


def _for_a_new_run(key: str) -> object:
    return LATEST if key == "recipe" else default_of(key)


def _show(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
