"""Hub datasets. `datasets` says which files make up a config and split; our own readers then read them.

The answer is pinned in the cache on first use, so that it holds from then on and needs no network.
"""

import os
import re
from functools import cache, partial
from pathlib import Path
from typing import IO

import huggingface_hub as client  # It loads its parts on first use.
from huggingface_hub.constants import HF_HOME
from loguru import logger

from codsworth import hub
from codsworth.config.schema import DataConfig
from codsworth.errors import UserError, first_line, require, suggest
from codsworth.files import Json, digest, read_json, write_json

_URL = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")
PATHS_PER_REQUEST = 200
BYTES_PER_TOKEN_AT_MOST = 8  # of text; decides how much a capped fetch downloads


def files(source: str, data: DataConfig) -> list[tuple[str, int]]:
    """The URL or path, and the size, of each file."""
    return resolve(re.sub("^hf://(datasets/)?", "", source), data.hub_config, data.hub_split, data.hub_revision)


def resolve(name: str, config: str | None, split: str, revision: str | None = None) -> list[tuple[str, int]]:
    if os.path.isdir(name):  # As in datasets, a local folder in the hub's layout wins.
        return [(path, os.path.getsize(path)) for path in _data_files(name, config, split, None)]
    pin = Path(HF_HOME, "codsworth", f"{digest([name, config, split, revision])[:16]}.json")
    if not pin.exists():
        info = hub.ask(f"The dataset {name}", lambda: client.dataset_info(name, revision=revision))
        urls = _data_files(name, config, split, info.sha)
        sizes: Json = {}
        for start in range(0, len(urls), PATHS_PER_REQUEST):  # The hub limits calls to its API.
            (repo, *_), (commit, *_), paths = zip(*map(_parts, urls[start : start + PATHS_PER_REQUEST]))
            request = partial(client.get_paths_info, repo, list(paths), revision=commit, repo_type="dataset")
            sizes |= {file.path: getattr(file, "size", 0) for file in hub.request(f"The dataset {repo}", request)}
        write_json(pin, {"format": 1, "name": name, "files": [(url, sizes[_parts(url)[2]]) for url in urls]})
        logger.info(f"Pinned {name} at revision {info.sha} in {pin}.")
    return [(url, size) for url, size in read_json(pin)["files"]]


def _data_files(name: str, config: str | None, split: str, revision: str | None) -> list[str]:
    datasets = require("datasets", "data", "A hub dataset")
    try:
        builder = hub.request(
            f"The dataset {name}", partial(datasets.load_dataset_builder, name, config, revision=revision)
        )
    except hub.Unavailable as error:
        if hub.busy_answer(error)[0] or hub.is_gated(error):
            raise
        cause = first_line(error.__cause__ or error)
        raise UserError(f"The dataset {name} does not load: {cause}. Check it and data.hub_config.") from None
    splits = builder.config.data_files
    if split not in splits:
        raise UserError(
            f"The dataset {name} has no split {split}. Set data.hub_split. {suggest(split, map(str, splits))}"
        )
    return [str(file) for file in splits[split]]


def _parts(url: str) -> tuple[str, str, str]:
    """The repository, the revision and the path."""
    if not (found := _URL.fullmatch(url)):
        raise UserError(f"{url} is not a file on the hub. Download it, and name the copy in data.source.")
    return found[1], found[2], found[3]


def local_path(name: str) -> Path | None:
    """Where a file lies on this machine; None for a hub file that has not been fetched."""
    if not _URL.fullmatch(name):
        return Path(name)
    repo, revision, path = _parts(name)
    cached = client.try_to_load_from_cache(repo, path, revision=revision, repo_type="dataset")
    return Path(cached) if isinstance(cached, str) else None


def stream(url: str, size: int) -> IO[bytes]:
    """The hub limits calls to its API. Told the size, the client makes none for the file itself."""
    return hub.ask(url, lambda: _filesystem(os.getpid()).open(url, "rb", size=size))


@cache
def _filesystem(process: int) -> "client.HfFileSystem":
    """One for each process. It asks once about a repository or a folder, and remembers."""
    return client.HfFileSystem(skip_instance_cache=True)


def download(found: list[tuple[str, int]], max_tokens: int | None = None, field: str = "text") -> None:
    """Into the hub's cache, which keeps whatever an interrupted call finished."""
    total = 0
    for name, size in found:
        if max_tokens and total >= max_tokens * BYTES_PER_TOKEN_AT_MOST:
            return
        if not local_path(name):
            stream(name, size).close()  # fails fast without a network
            repo, revision, path = _parts(name)
            hub.request(name, partial(client.hf_hub_download, repo, path, revision=revision, repo_type="dataset"))
        if max_tokens:
            total += (name.endswith(".parquet") and _column_bytes(name, field)) or size // 2  # with its other fields


def _column_bytes(name: str, field: str) -> int:
    table = require("pyarrow.parquet", "data", "A Parquet file").read_metadata(local_path(name)).to_dict()
    columns = (column for group in table["row_groups"] for column in group["columns"])
    return sum(column["total_uncompressed_size"] for column in columns if column["path_in_schema"] == field)
