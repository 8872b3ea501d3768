"""Rewrites the list of keys at the end of docs/configuration.md from the schema. `make docs` runs it."""

import json
from pathlib import Path

from codsworth.config.keys import KEYS

PAGE = Path(__file__).resolve().parents[2] / "docs/configuration.md"
KINDS = {
    "recipe": "These decide the result. They name the run folder, and a resume must match them.",
    "corpus": "These decide the tokens. They name the run folder, and a resume checks the store's fingerprint instead.",
    "rounding": "These change the result by rounding only. With `train.bitwise=true` they are recipe keys.",
    "execution": "These never change the weights. Change them freely between resumes.",
}


def line(key, field):
    most = field.metadata["bounds"].get("le")
    limit = "" if most is None else f" (≤{most:,})"
    default = json.dumps(field.default).strip('"')
    return f"- `{key}` (`{default}`): {field.metadata['doc']}{limit}\n"


def key_list():
    return "\n".join(
        f"## {kind.capitalize()} keys\n\n{meaning}\n\n"
        + "".join(line(key, field) for key, field in KEYS.items() if field.metadata["kind"] == kind)
        for kind, meaning in KINDS.items()
    )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition("## Recipe keys")[0] + key_list(), encoding="utf-8")
