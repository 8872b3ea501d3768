"""The Hugging Face hub from a node that may have no internet: the local cache first, and a quick failure.

Whatever was downloaded once is used from then on without asking the hub, which pins its revision.
"""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Literal, TypeVar

from loguru import logger

from codsworth import bucket
from codsworth.errors import DISK_FULL, UserError, causes, first_line

T = TypeVar("T")
PATIENCE_SECONDS = 10
RETRIES = 5
MOST_WAITING_SECONDS = 480  # for one request in all: above the hub's five-minute window, and below dist.timeout
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.py", "*.jinja"]


class Unavailable(UserError):
    """Nothing is wrong with what is on this machine, and the same command may work later."""


def request(what: str, call: Callable[[], T]) -> T:
    """Tries again when the hub is busy, after as long as it asks for. Its client does so for only some requests."""
    attempt = 0
    waited = 0.0
    while True:
        try:
            return call()
        except Exception as error:
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise OSError(error.errno, error.strerror, "The hub's cache in HF_HOME") from error
            status, asked = busy_answer(error)
            waited += (seconds := 2.0**attempt if asked is None else asked)
            if not status or attempt == RETRIES or waited > MOST_WAITING_SECONDS:
                raise unavailable(what, error) from error
        logger.info(f"The hub answered {status}. Trying again in {seconds:.0f} s.")
        time.sleep(seconds)
        attempt += 1


def ask(what: str, call: Callable[[], T]) -> T:
    """A small request, with a deadline. Behind a firewall that drops packets, the client would retry for minutes."""
    with ThreadPool(1) as pool:  # Unlike an executor's thread, this one does not hold up the exit.
        return request(what, lambda: pool.apply_async(call).get(PATIENCE_SECONDS))


def busy_answer(error: BaseException) -> tuple[int | None, float | None]:
    """The status of a 429 or 5xx, however the libraries have wrapped it, and the seconds that the hub asks for."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if response is not None and ((status := response.status_code) == 429 or status >= 500):
            # Retry-After holds seconds or a date. The hub's own RateLimit holds the seconds left of its window.
            if (after := response.headers.get("Retry-After", "").strip()).isdecimal():
                return status, float(after)
            with suppress(ValueError):
                return status, max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
            window = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
            return status, float(window[1]) if window and status == 429 else None
    return None, None


def unavailable(what: str, error: BaseException) -> Unavailable:
    status, seconds = busy_answer(error)
    if status:
        state = "is limiting this address's requests; `hf auth login` raises the limit" if status == 429 else "is down"
        when = f"in {seconds:.0f} s" if seconds else "later"
        return Unavailable(
            f"{what} could not be had: the hub answers {status}, so it {state}. Run the same command {when}; "
            "finished files are kept."
        )
    if is_gated(error):
        return Unavailable(f"{what} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN.")
    return Unavailable(
        f"{what} is not on this machine, and the hub did not provide it ({first_line(error)[:200]}). Check the name. "
        "If this node has no internet, run `codsworth fetch` with the same overrides on one that has."
    )


def is_gated(error: BaseException) -> bool:
    """By the text, since datasets drops the hub client's own error."""
    return any(re.search("gated (repo|dataset)", str(cause)) for cause in causes(error))


def no_model_in(name: str) -> UserError:
    return UserError(
        f"{name} holds no model, since it has no config.json. Name a run folder, a checkpoint such as "
        "RUN/checkpoints/latest, or a transformers model. An adapter, such as LoRA, must be merged into its base."
    )


def model_folder(name: str, need: Literal["tokenizer", "weights"]) -> Path:
    """A local folder as it is, or a hub model's folder in the cache."""
    if (folder := bucket.local(name)).is_dir():
        if need == "weights" and not (folder / "config.json").exists():
            raise no_model_in(name)
        return bucket.fetch(folder, "(?!optimizer)[^/]*" if need == "weights" else r"[^/]*\.(json|txt|model|py|jinja)")
    if bucket.url_of(folder):
        raise UserError(f"There is nothing at {folder}. Check the URL.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"There is no folder {name}. Give a folder that exists, or a hub name like owner/model.")
    import huggingface_hub as client

    with suppress(ValueError):  # not a valid hub name, which the request below reports
        for known in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            cached = client.try_to_load_from_cache(name, known)
            if isinstance(cached, str) and _is_complete(Path(cached).parent, need):
                return Path(cached).parent
    try:
        files = [file.rfilename for file in ask(name, lambda: client.model_info(name)).siblings or ()]
    except Unavailable as error:
        if "/" in name and folder.parent.is_dir():
            raise Unavailable(f"{folder.parent} has no folder {folder.name}. As a hub name: {error}") from error
        raise
    weights = ["*.safetensors"] if any(file.endswith(".safetensors") for file in files) else ["pytorch_model*.bin"]
    wanted = _SMALL_FILES + (weights if need == "weights" else [])
    return Path(request(name, lambda: client.snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])))


def _is_complete(folder: Path, need: str) -> bool:
    if need == "tokenizer":
        return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*.model", "vocab.*"))
    if shards := list(folder.glob("*-of-*.safetensors")):
        return len(shards) == int(shards[0].stem.rsplit("-", 1)[1])
    return (folder / "model.safetensors").exists() or (folder / "pytorch_model.bin").exists()


def end_ids(settings: dict[str, Any]) -> list[int]:
    """A config.json or a generation_config.json names one, several, or none."""
    named = settings.get("eos_token_id")
    return named if isinstance(named, list) else [] if named is None else [named]
