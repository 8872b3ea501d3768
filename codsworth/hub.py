"""The Hugging Face hub from a node that may have no internet: the local cache first, and a quick failure.

Whatever was downloaded once is used from then on without asking the hub, which pins its revision.
"""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Literal, TypeVar

from loguru import logger

from codsworth.errors import UserError, first_line

T = TypeVar("T")
PATIENCE_SECONDS = 10
TRIES = 6
MOST_WAITING_SECONDS = 480  # for one request in all: above the hub's five-minute window, and below dist.timeout
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.py", "*.jinja"]


class Unavailable(UserError):
    """Nothing is wrong with what is on this machine, and the same command may work later."""


def ask(what: str, question: Callable[[], T]) -> T:
    """A small request, with a deadline. Behind a firewall that drops packets, the client would retry for minutes."""

    def with_deadline() -> T:
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(question())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([answer], PATIENCE_SECONDS).done:
            raise TimeoutError(f"no answer in {PATIENCE_SECONDS} s")
        return answer.result()

    try:
        return retrying(with_deadline)
    except Exception as error:
        raise unavailable(what, error) from error


def retrying(request: Callable[[], T]) -> T:
    """Tries again when the hub is busy, after as long as it asks for. Its client does so for only some requests."""
    waited = 0.0
    for attempt in range(TRIES - 1):
        try:
            return request()
        except Exception as error:
            if not (busy := _busy_answer(error)):
                raise
            status, headers = busy
            asked = _asked_wait(status, headers)
            seconds = 2.0**attempt if asked is None else asked
            if (waited := waited + seconds) > MOST_WAITING_SECONDS:
                raise
        logger.info(f"The hub answered {status}. Trying again in {seconds:.0f} s.")
        time.sleep(seconds)
    return request()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _busy_answer(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """The status and headers of a 429 or 5xx, however the libraries have wrapped it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if response is not None and (response.status_code == 429 or response.status_code >= 500):
            return response.status_code, response.headers
    return None


def _asked_wait(status: int, headers: Mapping[str, str]) -> float | None:
    """Retry-After holds seconds or a date. The hub's own RateLimit holds the seconds left of its window."""
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    window = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return float(window[1]) if window and status == 429 else None


def is_busy(error: BaseException) -> bool:
    return _busy_answer(error) is not None


def is_network_error(error: BaseException) -> bool:
    return any(type(cause).__module__.startswith(("huggingface_hub", "httpx")) for cause in _causes(error))


def unavailable(what: str, error: BaseException) -> Unavailable:
    if busy := _busy_answer(error):
        state = "is limiting this address's requests; `hf auth login` raises the limit" if busy[0] == 429 else "is down"
        when = f"in {seconds:.0f} s" if (seconds := _asked_wait(*busy)) else "later"
        return Unavailable(
            f"{what} could not be had: the hub answers {busy[0]}, so it {state}. Run the same command {when}; "
            "finished files are kept."
        )
    return Unavailable(
        f"{what} is not on this machine, and the hub did not provide it ({first_line(error)[:200]}). Check the name. "
        "If this node has no internet, run `codsworth fetch` with the same overrides on one that has."
    )


def no_model_in(name: str) -> UserError:
    return UserError(
        f"{name} holds no model, since it has no config.json. Name a run folder, a checkpoint such as "
        "RUN/checkpoints/latest, or a transformers model."
    )


def model_folder(name: str, need: Literal["tokenizer", "weights"]) -> Path:
    """A local folder as it is, or a hub model's folder in the cache."""
    if (folder := Path(name).expanduser()).is_dir():
        if need == "weights" and not (folder / "config.json").exists():
            raise no_model_in(name)
        return folder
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
    try:
        return Path(retrying(lambda: client.snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])))
    except Exception as error:
        raise unavailable(name, error) from error


def _is_complete(folder: Path, need: str) -> bool:
    def has(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if need == "tokenizer":
        return has("tokenizer.json", "*.model", "vocab.*")
    shards = list(folder.glob("*-of-*.safetensors"))
    whole = bool(shards) and len(shards) == int(shards[0].stem.rsplit("-", 1)[1])
    return whole or has("model.safetensors", "pytorch_model.bin")
