"""The Hugging Face hub from a node that may have no internet: the local cache first, and a quick failure.

Whatever was downloaded once is used from then on without asking the hub, which pins its revision.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from codsworth.errors import UserError, first_line

T = TypeVar("T")
PATIENCE_SECONDS = 10
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.py", "*.jinja"]


def ask(what: str, question: Callable[[], T]) -> T:
    """A small request, with a deadline. Behind a firewall that drops packets, the client would retry for minutes."""
    outcome: list[Any] = []

    def run() -> None:
        try:
            outcome.append(question())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    if outcome and not isinstance(outcome[0], Exception):
        return outcome[0]
    raise unavailable(what, first_line(outcome[0]) if outcome else f"no answer in {PATIENCE_SECONDS} s")


def unavailable(what: str, cause: str) -> UserError:
    return UserError(
        f"{what} is not on this machine, and the hub did not provide it ({cause[:200]}). Check the name. If this node "
        "has no internet, run `codsworth fetch` with the same overrides on one that has."
    )


def model_folder(name: str, need: Literal["tokenizer", "weights"]) -> Path:
    """A local folder as it is, or a hub model's folder in the cache."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"There is no folder {name}. Give a folder that exists, or a hub name like owner/model.")
    import huggingface_hub as client

    with suppress(ValueError):  # not a valid hub name, which the request below reports
        for known in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            cached = client.try_to_load_from_cache(name, known)
            if isinstance(cached, str) and _is_complete(Path(cached).parent, need):
                return Path(cached).parent
    files = ask(name, lambda: client.list_repo_files(name))
    weights = ["*.safetensors"] if any(file.endswith(".safetensors") for file in files) else ["pytorch_model*.bin"]
    wanted = _SMALL_FILES + (weights if need == "weights" else [])
    try:
        return Path(client.snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:
        raise unavailable(name, first_line(error)) from error


def _is_complete(folder: Path, need: str) -> bool:
    def has(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if need == "tokenizer":
        return has("tokenizer.json", "*.model", "vocab.*")
    shards = list(folder.glob("*-of-*.safetensors"))
    whole = bool(shards) and len(shards) == int(shards[0].stem.rsplit("-", 1)[1])
    return whole or has("model.safetensors", "pytorch_model.bin")
