"""Making a token store, on every core of every task, in steps that a killed job never has to repeat."""

import itertools
import os
import re
import shutil
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from loguru import logger

from codsworth import bucket, hub
from codsworth.config.checks import corpora
from codsworth.config.schema import Config, DataConfig
from codsworth.data import lineage, store
from codsworth.data.chat import Chat
from codsworth.data.store import Origin, Store, is_finished
from codsworth.data.templates import TEMPLATE_FILE
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.distributed.lease import Lease, leased
from codsworth.distributed.lock import Busy, locked
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import digest, revalidate, sha256, write_json, write_text
from codsworth.prepare import health, messages, origin, parts, remote, shards, vocabulary
from codsworth.prepare.pool import run_jobs, stop_if_signalled
from codsworth.prepare.sources import Found

WORK = ".parts"  # the folder, inside an unfinished store, of what has been done so far
FEW_VAL_TOKENS = 1000
_say_once = cache(logger.info)


def ensure_stores(cfg: Config, owner: str | None, world: World) -> list[Path]:
    """The folder of a finished and fresh store for each corpus. Every rank must call this."""
    folders: list[Path] = []
    mixture = corpora(cfg.data)
    while len(folders) < len(mixture):
        data, folder = world.on_main(_next_store, cfg, mixture, owner, folders)
        with ExitStack() as held:
            own = bucket.copy_of(folder)
            while (state := world.on_main(_claim, data, folder, cfg.run.lease, world, held)) == "busy":
                stop_if_signalled(world, own / WORK)
            if state not in ("finished", "taken"):
                if not world.on_main(is_finished, own):  # A copy may lack only its upload.
                    _prepare(data, own, world)
                if isinstance(state, Lease):
                    world.on_main(_publish, data, folder, state)
        if state != "taken":
            folders.append(folder)
    return folders


def prepared_folders(cfg: Config) -> list[Path]:
    """The stores' folders if all are finished and fresh, and none if any is yet to be made."""
    folders: list[Path] = []
    owner = lineage.tokenizer_owner(cfg)
    for _ in (mixture := corpora(cfg.data)):
        data, folder = _next_store(cfg, mixture, owner, folders)
        if not is_finished(folder):
            origin.find_inputs(data)  # Reports a wrong path now.
            return []
        origin.check_fresh(folder, data)
        folders.append(folder)
    return folders


def _next_store(
    cfg: Config, mixture: list[DataConfig], owner: str | None, earlier: list[Path]
) -> tuple[DataConfig, Path]:
    data = lineage.next_corpus(mixture, owner, earlier)
    if cfg.data.mixture and not data.source:
        Store(str(data.dir))  # A mistyped folder must not become the default corpus.
    if data.tokenizer in lineage.UNNAMED:
        data = vocabulary.choose_tokenizer(data, cfg, owner)
    return data, origin.store_path(data, cfg.run.dir)


def _claim(data: DataConfig, folder: Path, seconds: float, world: World, held: ExitStack) -> str | Lease:
    """Whether the store is "finished", "busy" with another job, or "ours" to make for as long as `held` is open.

    Its name is "taken" if that job has meanwhile made it with another template or other marks. In a bucket, the lease
    stands for "ours".
    """
    own = bucket.copy_of(folder)
    work = own / WORK
    lease = None
    revalidate(folder)
    if not is_finished(bucket.to_url(folder)):
        names = bucket.entries(folder)
        others = sorted(name for name in names - {"lock"} if not name.startswith("."))
        if others and not names & {WORK, bucket.LEASE} and not is_finished(folder):  # Another job may just have ended.
            raise UserError(f"data.dir={folder} holds {others[0]} and is not a token store. Choose an empty folder.")
        # Refused input must leave nothing behind. This runs last of all, once the lock has gone.
        held.callback(_remove_if_empty, [path for path in (work, *work.parents) if not path.exists()])
        try:
            with ExitStack() as locks:
                locks.enter_context(locked(own, world))
                if own != folder:
                    lease = locks.enter_context(leased(own, seconds))
                held.push(locks.pop_all())
        except Busy:
            held.pop_all()
            _say_once(f"Waiting for the job that is preparing {folder}.")
            time.sleep(1)
            return "busy"
    if not is_finished(bucket.to_url(folder)):
        work.mkdir(exist_ok=True)  # This marks the folder as no part of a source that it may lie in.
        return lease or "ours"
    shutil.rmtree(work, ignore_errors=True)  # Its job may have been killed at the last moment.
    if not (data.dir or origin.suits(folder, data)):
        return "taken"
    origin.check_fresh(folder, data)
    return "finished"


def _publish(data: DataConfig, folder: Path, lease: Lease) -> None:
    """Upload a finished store, its manifest last, and keep its files as the copy for reading."""
    own = bucket.copy_of(folder)
    logger.info(f"Uploading {folder}.")
    files = sorted(set(own.glob("[!.]*")) - {own / "lock"}, key=lambda file: file.name == store.MANIFEST)
    for file in files:
        lease.upload(file, is_final=True)
    for file in reversed(files):
        os.renames(file, folder / file.name)
    origin.check_fresh(folder, data)


def _prepare(data: DataConfig, folder: Path, world: World) -> None:
    work = folder / WORK
    planned, found = world.on_main(_begin, data, folder)
    revalidate(work)
    # Other nodes may not see the folder. `replace` sets up again what pickling has lost, such as the word cache.
    tokenizer = replace(world.on_main(load_tokenizer, folder)).with_marks(data)
    # The tokenizer's tables are built and its template is compiled here, once, and not in every worker.
    tokenizer.weight(np.array([tokenizer.end_id]))
    chat = Chat(tokenizer) if tokenizer.template else None
    try:
        summaries = _tokenize(planned, data, tokenizer, chat, work, world)
        blocks = []
        lines = 0  # of a part's file, before that part
        for part, summary in zip(planned, summaries):
            lines = lines if part.inputs[0].start else 0
            blocks += [shards.Block(work / name, lines) for name in summary["blocks"]]
            lines += summary["lines"]
        layout = world.on_main(shards.plan_shards, blocks, data, tokenizer, folder)
    except UserError as error:
        # Mended input is tokenized afresh, so the parts are of no use. Other ranks may still be writing theirs.
        if world.world_size == 1 and not isinstance(error, hub.Unavailable):
            _discard(folder)
        raise
    jobs = {name: partial(shards.write_shard, shard, tokenizer.end_id, folder / name) for name, shard in layout.items()}
    checksums = dict(zip(jobs, run_jobs("Writing shards", jobs, work, world)))
    read = sum(summary["documents"] for summary in summaries) if data.val_source and not data.max_tokens else 0
    world.on_main(lambda: _finish(folder, checksums, tokenizer, _record(data, found, summaries, tokenizer), read))


def _begin(data: DataConfig, folder: Path) -> tuple[list[parts.Part], dict[str, Found]]:
    """Finds the input, cuts it into parts, and saves the tokenizer."""
    work = folder / WORK
    begun = work / "source"
    if not data.source and begun.exists():
        raise UserError(f"{folder} is half made. Finish it with the same keys: data.source={begun.read_text()} ...")
    found = origin.find_inputs(data)
    inputs = found["train"].inputs
    val_inputs = found["val"].inputs
    is_chat = messages.is_chat(inputs, data)
    given = vocabulary.given_tokenizer(data, inputs + val_inputs, is_chat)
    planned = parts.plan_parts(inputs, val_inputs, data)
    size = sum(source.size for source in inputs)
    what = data.source or "Python's standard library, since there is no data.source"
    logger.info(f"Preparing {folder} from {what}: {size / 1e6:,.1f} MB in {len(inputs):,} files.")
    tokens = given and (given.fingerprint, given.start_id), is_chat and lineage.wanted_template(data)[0].text
    plan = work / f"plan-{digest([origin.describe(data, found), repr(planned), tokens])[:16]}"
    if not plan.exists():  # Whatever lies here was begun from other input.
        tokenizer = given or vocabulary.learn_tokenizer(data, inputs, is_chat)
        _discard(folder)
        work.mkdir()
        if data.source:
            write_text(begun, data.source)
        tokenizer.save(folder)
        plan.touch()
    return planned, found


def _tokenize(
    planned: list[parts.Part], data: DataConfig, tokenizer: Tokenizer, chat: Chat | None, work: Path, world: World
) -> list[parts.Summary]:
    # With a cap, read a round of parts at a time, so that a huge corpus is only touched as far as needed.
    round_size = sum(world.gather(world.cores)) if data.max_tokens else len(planned)
    summaries: list[parts.Summary] = []

    def is_local(part: parts.Part) -> bool:
        return all(remote.local_path(source.name) for source in part.inputs)

    while batch := planned[len(summaries) : len(summaries) + round_size]:
        if data.max_tokens:  # What a capped fetch left out must not be asked for unless it is needed.
            batch = world.broadcast(list(itertools.takewhile(is_local, batch))) or batch
        jobs = {part.name: partial(parts.tokenize, part, data, tokenizer, chat, work) for part in batch}
        summaries += run_jobs("Tokenizing", jobs, work, world)
        tokens = sum(summary["tokens"] for part, summary in zip(planned, summaries) if not part.is_val)
        if data.max_tokens and tokens >= data.max_tokens:
            break
    return summaries


def _record(data: DataConfig, found: dict[str, Found], summaries: list[parts.Summary], tokenizer: Tokenizer) -> Origin:
    digests = dict[str, str]()
    skipped = Counter[str]()
    signs = Counter[str]()
    for summary in summaries:
        digests.update(summary["digests"])
        skipped.update(summary["skipped"])
        signs.update(summary["signs"])
    return origin.describe(data, found) | {
        "time": time.time(),
        "digests": digests,
        "skipped": skipped,
        "skipped_files": found["train"].skipped + found["val"].skipped,
        "notes": list(health.notes(found, data, tokenizer, signs)),
        "warnings": [*health.text_warnings(signs), *health.file_warnings(found, digests)],
    }


def _finish(folder: Path, checksums: dict[str, str], tokenizer: Tokenizer, made_from: Origin, read: int) -> None:
    """Writes the manifest. `checksums` has those of the shards. `read` counts the documents, some of them twice."""
    splits = {}
    for split in store.SPLITS:
        offsets, text_bytes = (np.memmap(folder / f"{split}.{kind}", "<i8", "r") for kind in ("offsets", "bytes"))
        splits[split] = {"documents": len(offsets) - 1, "tokens": int(offsets[-1]), "bytes": int(text_bytes[-1])}
        if tokenizer.template:
            edges = np.memmap(folder / f"{split}.mask", "<i8", "r")
            splits[split]["trained"] = int((edges[1::2] - edges[::2]).sum())
    if (twice := read - sum(counts["documents"] for counts in splits.values())) > 0:
        made_from["skipped"]["training documents that data.val_source holds too"] = twice
    for pattern in ("*.offsets", "*.bytes", "*.hashes", "*.sources", "*.mask", "tokenizer.json", TEMPLATE_FILE):
        checksums |= {path.name: sha256(path) for path in sorted(folder.glob(pattern))}
    manifest = store.Manifest(
        format=store.CHAT_FORMAT if tokenizer.template else store.PLAIN_FORMAT,
        fingerprint=store.fingerprint(checksums, tokenizer.fingerprint),
        dtype=store.id_type(tokenizer.size),
        shard_tokens=shards.SHARD_TOKENS,
        tokenizer=tokenizer.fingerprint,
        vocab_size=tokenizer.size,
        start_id=tokenizer.start_id,
        end_id=tokenizer.end_id,
        splits=splits,
        files={name: {"size": (folder / name).stat().st_size, "sha256": value} for name, value in checksums.items()},
    )
    write_json(folder / store.ORIGIN, made_from)
    write_json(folder / store.MANIFEST, manifest)
    shutil.rmtree(folder / WORK, ignore_errors=True)
    logger.info(health.report(Store(folder)))
    if splits["val"]["tokens"] < FEW_VAL_TOKENS:
        logger.warning("So few validation tokens give a noisy score. Raise data.val_fraction, or set data.val_source.")


def _discard(folder: Path) -> None:
    """Removes what an unfinished preparation wrote. The work folder goes last, since it marks the rest as ours."""
    for path in folder.iterdir():
        if re.fullmatch(
            r"(train|val)(-\d+\.bin|\.(offsets|bytes|hashes|sources|mask))|(tokenizer.*|origin)\.json|chat_template\.jinja",
            path.name,
        ):
            path.unlink()
    shutil.rmtree(folder / WORK)


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
