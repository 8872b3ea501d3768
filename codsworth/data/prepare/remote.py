"""Hub datasets. `datasets` says which files make up a config and split; our own readers then read them.

The answer is pinned in the cache on first use, so that it holds from then on and needs no network.
"""

import os
import re
from pathlib import Path
from typing import IO, Any

from loguru import logger

from codsworth import hub
from codsworth.config.schema import DataConfig
from codsworth.errors import UserError, first_line, require, suggest
from codsworth.files import digest, read_json, write_json

_URL = re.compile(r"hf://datasets/(?P<repo_id>[^@]+)@(?P<revision>[^/]+)/(?P<filename>.+)")
BYTES_PER_TOKEN_AT_MOST = 16  # in a file, with its other columns; decides how much a capped fetch downloads


def files(source: str, data: DataConfig) -> list[tuple[str, int]]:
    """The URL or path, and the size, of each file."""
    return resolve(
        source.removeprefix("hf://").removeprefix("datasets/"), data.hub_config, data.hub_split, data.hub_revision
    )


def resolve(name: str, config: str | None, split: str, revision: str | None = None) -> list[tuple[str, int]]:
    if os.path.isdir(name):  # As in datasets, a local folder in the hub's layout wins.
        return [(path, os.path.getsize(path)) for path in _data_files(name, config, split, None)]
    import huggingface_hub as client
    from huggingface_hub.constants import HF_HOME

    pin = Path(HF_HOME, "codsworth", f"{digest([name, config, split, revision])[:16]}.json")
    if not pin.exists():
        info = hub.ask(f"The dataset {name}", lambda: client.dataset_info(name, revision=revision))
        urls, filesystem = _data_files(name, config, split, info.sha), client.HfFileSystem()
        pin.parent.mkdir(parents=True, exist_ok=True)
        write_json(pin, {"format": 1, "name": name, "files": [(url, filesystem.size(url)) for url in urls]})
        logger.info(f"Pinned {name} at revision {info.sha} in {pin}.")
    return [(url, size) for url, size in read_json(pin)["files"]]


def _data_files(name: str, config: str | None, split: str, revision: str | None) -> list[str]:
    datasets = require("datasets", "data", "A hub dataset")
    try:
        splits = datasets.load_dataset_builder(name, config, revision=revision).config.data_files
    except Exception as error:
        raise UserError(
            f"The dataset {name} does not load: {first_line(error)}. Check it and data.hub_config."
        ) from error
    if split not in splits:
        raise UserError(
            f"The dataset {name} has no split {split}. Set data.hub_split. {suggest(split, map(str, splits))}"
        )
    return [str(file) for file in splits[split]]


def local_path(name: str) -> Path | None:
    """Where a file lies on this machine; None for a hub file that has not been fetched."""
    if not (url := _URL.fullmatch(name)):
        return Path(name)
    import huggingface_hub as client

    cached = client.try_to_load_from_cache(
        url["repo_id"], url["filename"], revision=url["revision"], repo_type="dataset"
    )
    return Path(cached) if isinstance(cached, str) else None


def stream(url: str) -> IO[bytes]:
    import huggingface_hub as client

    return hub.ask(url, lambda: client.HfFileSystem(skip_instance_cache=True).open(url, "rb"))


def download(found: list[tuple[str, int]], max_tokens: int | None = None) -> None:
    """Into the hub's cache, which keeps whatever an interrupted call finished."""
    import huggingface_hub as client

    total = 0
    for name, size in found:
        if max_tokens and total >= max_tokens * BYTES_PER_TOKEN_AT_MOST:
            return
        total += size
        if (url := _URL.fullmatch(name)) and not local_path(name):
            stream(name).close()  # fails fast without a network
            where: dict[str, Any] = url.groupdict()
            try:
                client.hf_hub_download(**where, repo_type="dataset")
            except Exception as error:
                raise hub.unavailable(name, first_line(error)) from error
