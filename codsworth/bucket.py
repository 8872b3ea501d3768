"""Local copies of what lies in a bucket, so that the rest of the code sees only files.

s3://lab/run has its copy in .buckets/reading/s3-lab/run, which holds only what has been asked for. A job that makes
that run, or a store, works in .buckets/writing/ instead, where no reader disturbs it. Given an ordinary path, nothing
here does anything.
"""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory

from codsworth import bucket_client as client
from codsworth.errors import UserError
from codsworth.files import Json

COPIES = Path(".buckets")
LEASE = ".lease"
# The small files that say what a run, a checkpoint, a store or a ladder is. Every copy has these.
METADATA = (
    r"(.*/)?((config|ladder)\.(yaml|json)|(provenance|summary|plan|state|store|origin)\.json|evaluations\.jsonl"
    r"|chat_template\.jinja|\.lease)"
)
_listings: dict[Path, dict[str, Json]] = {}  # of the copies that this process has refreshed, the latest last


def is_url(name: object) -> bool:
    return bool(re.match(r"(?!hf:)[a-zA-Z]\w+://", str(name)))


def check_url(url: str) -> None:
    """A URL is written to configs and logs. The message leaves out what may be a secret."""
    if re.search(r"//[^/]*:[^/]*@|\?.*=|::|/\.\.(/|$)", url):
        raise UserError(
            f"{url.partition('//')[0]}//... is a URL with a password, a query, :: or .. in it. Give it plainly, with "
            "any credentials in the provider's environment variables."
        )


def to_url(text: object) -> str:
    """With the URL in place of each copy's path."""
    return _copy_prefix(os.getcwd()).sub(r"\1://", str(text))


@cache
def _copy_prefix(cwd: str) -> re.Pattern[str]:
    """Cached, since every log line and every file of a source is matched against it."""
    roots = (os.path.realpath(COPIES), os.path.join(cwd, COPIES), str(COPIES))
    return re.compile(rf"(?:{'|'.join(map(re.escape, roots))})/\w+/(\w+)-")


def url_of(path: object) -> str | None:
    return url if is_url(url := to_url(path)) else None


def resolve(path: Path) -> str:
    """A name for it that holds in any working directory."""
    return url_of(path) or str(path.resolve())


def copy_of(name: str | os.PathLike[str], tree: str = "writing") -> Path:
    """Where its copy belongs. The path is relative, and so the same on every node."""
    if not (url := url_of(name)):
        return Path(os.path.expanduser(name))
    check_url(url)
    return COPIES / tree / url.replace("://", "-", 1)


def local(name: str | os.PathLike[str]) -> Path:
    """A path to read it at. For a URL, that has today's metadata, and a checkpoint has its run's around it."""
    if not is_url(name):
        return fetch(Path(os.path.expanduser(name)), METADATA)
    path = copy_of(name, "reading")
    refresh(Path(re.sub(r"/(checkpoints/[^/]+|config\.yaml)$", "", str(path))))
    if path.match("checkpoints/latest"):  # A bucket has no links.
        return max(path.parent.glob("step_*"), default=path)
    return fetch(path)


def refresh(folder: Path) -> None:
    """Delete whatever the bucket does not hold, or holds otherwise, and fetch the metadata."""
    if not (url := url_of(folder)):
        return
    listed = client.listing(url)
    for name in list(listed):  # A checkpoint counts once its state.json is there. `aws s3 sync` copies the link.
        found = re.match(".*/checkpoints/(latest|step_[0-9]+)/", name)
        if found and (found[1] == "latest" or f"{found[0]}state.json" not in listed):
            del listed[name]
    _listings.pop(folder, None)
    _listings[folder] = listed
    with _lock():
        for path in sorted([folder, *folder.rglob("*")], reverse=True):
            with suppress(OSError):
                if path.is_dir() and not path.is_symlink():
                    path.rmdir()  # if it is empty
                elif path.name != "lock" and path.lstat().st_mtime != client.version(listed.get(to_url(path), {})):
                    path.unlink()
    fetch(folder, METADATA)


def objects(path: Path) -> dict[str, Json]:
    """Those at or under a copy's path, as they were last listed. By the rest of their names, which is '' for a file."""
    if not (url := url_of(path)):
        return {}
    own = COPIES / os.path.relpath(path.resolve(), COPIES.resolve())
    if own.parts[1] == "reading" and not any(map(own.is_relative_to, _listings)):
        refresh(own)
    listed = next((_listings[root] for root in reversed(list(_listings)) if own.is_relative_to(root)), {})
    return {name[len(url) + 1 :]: info for name, info in listed.items() if f"{name}/".startswith(f"{url}/")}


def fetch(path: Path, pattern: str = "") -> Path:
    """Download a file, or those in a folder whose names match a regular expression, unless they are here."""
    wanted = {path / name: info for name, info in objects(path).items() if re.fullmatch(pattern, name)}
    if not all(map(Path.exists, wanted)):
        with _lock(), ThreadPool(8) as pool:  # One rank downloads, and the others of its node then find it all.
            pool.starmap(client.download, [(to_url(file), file, wanted[file]) for file in wanted if not file.exists()])
    return path


def size(file: Path) -> int:
    """In bytes, fetched or not. -1 if there is no such file."""
    return file.stat().st_size if file.exists() else objects(file).get("", {"size": -1})["size"]


def entries(folder: Path) -> set[str]:
    """The names in a folder, fetched or not."""
    names = objects(folder) if url_of(folder) else os.listdir(folder) if folder.is_dir() else ()
    return {name.partition("/")[0] for name in names}


@contextmanager
def outline(name: str) -> Iterator[Path]:
    """A path at which a source can be listed, globs and all. For a URL, its files have the right sizes and no data."""
    if not is_url(name):
        yield Path(os.path.expanduser(name))
        return
    COPIES.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=COPIES) as folder:
        tree = os.path.basename(folder)
        for url, info in client.listing(re.sub(r"/[^/]*[*?[].*|/+$", "", name)).items():
            file = copy_of(url, tree)
            file.parent.mkdir(parents=True, exist_ok=True)
            # The first says which files are data. The second is what `datasets` lists them in.
            file.write_bytes(client.read(url) if file.name in ("dataset_dict.json", "state.json") else b"")
            os.truncate(file, info["size"])
            os.utime(file, (0, client.version(info)))
        yield copy_of(name, tree)


def _lock() -> AbstractContextManager:
    from filelock import FileLock

    return FileLock(COPIES / "lock")
