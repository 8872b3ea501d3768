"""Making a token store, on every core of every task, in steps that a killed job never has to repeat."""

import glob
import itertools
import shutil
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from loguru import logger

from codsworth import hub
from codsworth.config.schema import DataConfig
from codsworth.data import manifest
from codsworth.data.chat import open_chat, wanted_template
from codsworth.data.templates import TEMPLATE_FILE
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.distributed.lock import Busy, locked
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import digest, read_json, sha256, write_json, write_text
from codsworth.prepare import audit, health, messages, origin, parts, remote, shards, vocabulary
from codsworth.prepare.pool import share_out, stop_if_signalled
from codsworth.prepare.sources import BUILTIN, Found

WORK = ".parts"
FEW_VAL_TOKENS = 1000
_OUR_FILES = ("train-*.bin", "val-*.bin", "*.offsets", "*.bytes", "*.mask", "tokenizer*.json", TEMPLATE_FILE)


def is_finished(folder: Path) -> bool:
    return (folder / manifest.MANIFEST).exists()


def ensure_store(data: DataConfig, world: World) -> Path:
    """The folder of a finished and fresh store for `data`. Every rank must call this."""
    folder = world.on_main(lambda: origin.store_path(data))
    new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
    with ExitStack() as held:
        held.callback(_remove_if_empty, new_folders if world.is_main else [])  # last of all, once the lock has gone
        while (state := world.on_main(lambda: _claim(folder, world, held))) == "busy":
            stop_if_signalled(world, folder / WORK)
        if state == "ours":
            _prepare(data, folder, world)
        else:
            world.on_main(lambda: origin.check_fresh(folder, data))
    return folder


def summary_lines(folder: Path) -> list[str]:
    return [*health.report(folder), *(f"  warning: {warning}" for warning in audit.warnings_about(folder))]


def _claim(folder: Path, world: World, held: ExitStack) -> str:
    if is_finished(folder):
        shutil.rmtree(folder / WORK, ignore_errors=True)  # Its job may have been killed at the last moment.
        return "finished"
    others = [path.name for path in folder.glob("[!.]*") if path.name != "lock"]
    if others and not (folder / WORK).exists() and not is_finished(folder):
        raise UserError(f"data.dir={folder} holds {others[0]} and is not a token store. Choose an empty or new folder.")
    try:
        held.enter_context(locked(folder, world))
    except Busy:
        if int(time.monotonic()) % 30 < 1:
            logger.info(f"Waiting for the job that is preparing {folder}.")
        time.sleep(1)
        return "busy"
    return "finished" if is_finished(folder) else "ours"


def _prepare(data: DataConfig, folder: Path, world: World) -> None:
    work = folder / WORK
    planned, found = world.on_main(lambda: _begin(data, folder))
    tokenizer = load_tokenizer(folder).with_marks(data.start_token, data.end_token)
    tokenizer.weight(np.array([tokenizer.end_id]))  # Its tables are built here once, and not in every worker.
    if tokenizer.template:
        open_chat(tokenizer, str(folder))  # Nor is its template compiled in each.
    try:
        summaries = _tokenize(planned, data, tokenizer, work, world)
    except UserError as error:
        # Mended input is tokenized afresh, so the parts are of no use. Other ranks may still be writing theirs.
        if world.world_size == 1 and not isinstance(error, hub.Unavailable):
            _discard(folder)
        raise
    blocks = [part.block(work, n) for part, summary in zip(planned, summaries) for n in range(summary["blocks"])]
    cut = world.on_main(lambda: _plan_shards(blocks, data, tokenizer, folder))
    share_out("Writing shards", cut, lambda shard: shards.write_shard(shard, tokenizer, folder, work), work, world)
    world.on_main(lambda: _finish(folder, cut, tokenizer, _record(data, found, summaries, tokenizer)))


def _tokenize(
    planned: list[parts.Part], data: DataConfig, tokenizer: Tokenizer, work: Path, world: World
) -> list[parts.Summary]:
    # With a cap, read a round of parts at a time, so that a huge corpus is only touched as far as needed.
    round_size = sum(world.gather(world.cores)) if data.max_tokens else len(planned)
    summaries: list[parts.Summary] = []
    while batch := planned[len(summaries) : len(summaries) + round_size]:
        if data.max_tokens:  # What a capped fetch left out must not be asked for unless it is needed.
            batch = batch[: world.broadcast(_count_local(batch))] or batch
        share_out("Tokenizing", batch, lambda part: parts.tokenize(part, data, tokenizer, work), work, world)
        summaries += world.broadcast([read_json(part.summary(work)) for part in batch if world.is_main])
        tokens = sum(summary["tokens"] for part, summary in zip(planned, summaries) if not part.is_val)
        if data.max_tokens and tokens >= data.max_tokens:
            break
    return summaries


def _count_local(batch: list[parts.Part]) -> int:
    return len(list(itertools.takewhile(lambda part: all(remote.local_path(one.name) for one in part.inputs), batch)))


def _begin(data: DataConfig, folder: Path) -> tuple[list[parts.Part], dict[str, Found]]:
    work = folder / WORK
    begun_from = work / "source"
    if not data.source and begun_from.exists():
        raise UserError(
            f"{folder} is half made. Finish it with the same keys: data.source={begun_from.read_text()} ..."
        )
    found = origin.find_inputs(data)
    found = {split: _outside(folder, found[split]) for split in found}
    inputs = found["train"].inputs
    is_chat = messages.is_chat(inputs, data)
    given = vocabulary.given_tokenizer(data, inputs + found["val"].inputs, is_chat)
    planned = parts.plan_parts(inputs, found["val"].inputs, data)
    marks = given and (given.fingerprint, given.start_id)
    template = [wanted_template(data)[0].text] if is_chat else []
    plan = work / f"plan-{digest([origin.describe(data, found), repr(planned), parts.VERSION, marks, *template])[:16]}"
    size = sum(source.size for source in inputs)
    what = data.source or "Python's standard library, since there is no data.source"
    logger.info(f"Preparing {folder} from {what}: {len(inputs):,} file{'s' * (len(inputs) > 1)}, {size / 1e6:,.1f} MB.")
    if not plan.exists():  # Whatever lies here was begun from other input.
        tokenizer = given or vocabulary.learn_tokenizer(data, inputs, is_chat)
        _discard(folder)
        work.mkdir()
        if data.source:
            write_text(begun_from, data.source)
        tokenizer.save(folder)
        plan.touch()
    return planned, found


def _outside(folder: Path, found: Found) -> Found:
    """The store may lie inside its source, and holds its lock before anything marks it as a store."""
    inside = folder.absolute()
    return replace(found, inputs=[one for one in found.inputs if Path(one.name).absolute().parent != inside])


def _plan_shards(blocks: list[Path], data: DataConfig, tokenizer: Tokenizer, folder: Path) -> list[shards.Shard]:
    planned = shards.plan_shards(blocks, data, tokenizer, folder)
    splits = {shard.split for shard in planned}
    if len(splits) == 2:
        return planned
    _discard(folder)
    if data.val_source and "val" not in splits:
        raise UserError(f"data.val_source={data.val_source} holds no text. Check it and data.text_field.")
    if not splits or data.val_source:
        raise UserError(f"data.source={data.source} holds no text. Check it and data.text_field.")
    raise UserError(f"data.source={data.source} has too little distinct text to hold some out. Set data.val_source.")


def _record(
    data: DataConfig, found: dict[str, Found], summaries: list[parts.Summary], tokenizer: Tokenizer
) -> origin.Origin:
    digests = {name: value for summary in summaries for name, value in summary["digests"].items()}
    skipped: Counter[str] = Counter()
    signs: Counter[str] = Counter()
    for summary in summaries:
        skipped.update(summary["skipped"])
        signs.update(summary["signs"])
    is_users = data.source and data.source not in BUILTIN
    return origin.describe(data, found) | {
        "digests": digests,
        "skipped": skipped,
        "skipped_files": found["train"].skipped + found["val"].skipped,
        "notes": health.choices(found, data, tokenizer),
        "warnings": health.text_warnings(signs) + (health.file_warnings(found, digests) if is_users else []),
    }


def _finish(folder: Path, cut: list[shards.Shard], tokenizer: Tokenizer, made_from: origin.Origin) -> None:
    checksums = {"tokenizer.json": sha256(folder / "tokenizer.json")}
    splits: dict[str, manifest.SplitFigures] = {}
    for split in manifest.SPLITS:
        own = {
            manifest.shard_name(split, s.index): read_json(s.summary(folder / WORK)) for s in cut if s.split == split
        }
        checksums |= {name: summary["sha256"] for name, summary in own.items()}
        checksums |= {name: sha256(folder / name) for name in (f"{split}.offsets", f"{split}.bytes")}
        bytes_before = np.memmap(folder / f"{split}.bytes", "<i8", "r")
        tokens = sum(summary["tokens"] for summary in own.values())
        splits[split] = {"documents": len(bytes_before) - 1, "tokens": tokens, "bytes": int(bytes_before[-1])}
        if tokenizer.template:
            checksums |= {name: sha256(folder / name) for name in (f"{split}.mask", TEMPLATE_FILE)}
            edges = np.memmap(folder / f"{split}.mask", "<i8", "r")
            splits[split]["trained"] = int((edges[1::2] - edges[::2]).sum())
    described: manifest.Manifest = {
        "format": manifest.FORMAT if tokenizer.template else manifest.PLAIN_FORMAT,
        "fingerprint": manifest.fingerprint(checksums, tokenizer.fingerprint),
        "dtype": manifest.id_type(tokenizer.size),
        "shard_tokens": shards.SHARD_TOKENS,
        "tokenizer": tokenizer.fingerprint,
        "vocab_size": tokenizer.size,
        "start_id": tokenizer.start_id,
        "end_id": tokenizer.end_id,
        "splits": splits,
        "files": {name: {"size": (folder / name).stat().st_size, "sha256": value} for name, value in checksums.items()},
    }
    write_json(folder / origin.ORIGIN, made_from)
    write_json(folder / manifest.MANIFEST, described)
    shutil.rmtree(folder / WORK, ignore_errors=True)
    for line in health.report(folder):
        logger.info(line)
    if splits["val"]["tokens"] < FEW_VAL_TOKENS:
        logger.warning("So few validation tokens give a noisy score. Raise data.val_fraction, or set data.val_source.")
    _point_out_abandoned(folder)


def _point_out_abandoned(folder: Path) -> None:
    """Changed input gets a new default name, so nothing would ever return to a store that was begun from the old."""
    for work in folder.parent.glob(f"{glob.escape(folder.name.rpartition('-')[0])}-*/{WORK}"):
        logger.info(f"{work.parent} is half made. Delete it, unless a job is to finish it.")


def _discard(folder: Path) -> None:
    """Removes what an unfinished preparation wrote. The work folder goes last, since it marks the rest as ours."""
    if (folder / WORK).exists():
        for pattern in (*_OUR_FILES, origin.ORIGIN):
            for path in folder.glob(pattern):
                path.unlink()
        shutil.rmtree(folder / WORK)


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
