"""Making a token store, on every core of every task, in steps that a killed job never has to repeat."""

import itertools
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from codsworth.cluster.lock import Busy, locked
from codsworth.cluster.world import World
from codsworth.config.schema import DataConfig
from codsworth.data import store
from codsworth.data.prepare import origin, parts, remote, shards
from codsworth.data.prepare.documents import documents
from codsworth.data.prepare.pool import share_out, stop_if_signalled
from codsworth.data.prepare.streams import Input
from codsworth.data.tokenizer import Tokenizer, load_tokenizer, train_bpe
from codsworth.errors import UserError
from codsworth.files import digest, read_json, sha256, write_json

WORK = ".parts"
BPE_CHARACTERS = 32_000_000  # bpe learns from this much of the start of the corpus
FEW_VAL_TOKENS = 1000


def is_finished(folder: Path) -> bool:
    return (folder / store.MANIFEST).exists()


def ensure_store(data: DataConfig, world: World) -> Path:
    """The folder of a finished and fresh store for `data`. Every rank must call this."""
    folder = world.on_main(lambda: origin.store_path(data))
    with ExitStack() as held:
        while (state := world.on_main(lambda: _claim(folder, world, held))) == "busy":
            stop_if_signalled(world, folder / WORK)
        if state == "ours":
            _prepare(data, folder, world)
        else:
            world.on_main(lambda: origin.check_fresh(folder, data))
    return folder


def _claim(folder: Path, world: World, held: ExitStack) -> str:
    if is_finished(folder):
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
    planned, made_from = world.on_main(lambda: _begin(data, folder))
    tokenizer = load_tokenizer(folder)
    # With a cap, read a round of parts at a time, so that a huge corpus is only touched as far as needed.
    round_size = sum(world.gather(world.cores)) if data.max_tokens else len(planned)
    done: list[parts.Part] = []
    summaries: list[dict[str, Any]] = []
    while batch := planned[len(done) : len(done) + round_size]:
        if data.max_tokens:  # What a capped fetch left out must not be asked for unless it is needed.
            batch = batch[: world.broadcast(_count_local(batch))] or batch
        done += batch
        share_out("Tokenizing", batch, lambda part: parts.tokenize(part, data, tokenizer, work), work, world)
        summaries += world.broadcast([read_json(part.summary(work)) for part in batch if world.is_main])
        if data.max_tokens and sum(s["tokens"] for p, s in zip(done, summaries) if not p.is_val) >= data.max_tokens:
            break
    blocks = [part.block(work, n) for part, summary in zip(done, summaries) for n in range(summary["blocks"])]
    cut = world.on_main(lambda: _plan_shards(blocks, data, tokenizer, folder))
    share_out("Writing shards", cut, lambda shard: shards.write_shard(shard, tokenizer, folder, work), work, world)
    made_from["digests"] = {name: value for summary in summaries for name, value in summary["digests"].items()}
    made_from["skipped"] = sum((Counter(summary["skipped"]) for summary in summaries), Counter())
    world.on_main(lambda: _finish(folder, cut, tokenizer, made_from))


def _count_local(batch: list[parts.Part]) -> int:
    return len(list(itertools.takewhile(lambda part: all(remote.local_path(one.name) for one in part.inputs), batch)))


def _begin(data: DataConfig, folder: Path) -> tuple[list[parts.Part], dict[str, Any]]:
    begun_from = folder / WORK / "source"
    if not data.source and begun_from.exists():
        raise UserError(
            f"{folder} is half made. Finish it with the same keys: data.source={begun_from.read_text()} ..."
        )
    found = origin.find_inputs(data)
    made_from, inputs, work = origin.describe(data, found), found["train"].inputs, folder / WORK
    learns = data.tokenizer in ("auto", "bpe")
    if learns and any(source.format == "bin" for source in inputs + found["val"].inputs):
        raise UserError("A .bin file holds ids already. Set data.tokenizer to the one that made it, such as gpt2.")
    given = None if learns else load_tokenizer(data.tokenizer)
    planned = parts.plan_parts(inputs, found["val"].inputs, data)
    plan = work / f"plan-{digest([made_from, repr(planned), str(parts.RUN), given and given.fingerprint])[:16]}"
    size = sum(source.size for source in inputs)
    what = data.source or "Python's standard library, since there is no data.source"
    logger.info(f"Preparing {folder} from {what}: {len(inputs):,} file{'s' * (len(inputs) > 1)}, {size / 1e6:,.1f} MB.")
    if not plan.exists():  # Whatever lies here was begun from other input.
        work.mkdir(exist_ok=True)
        for leftover in (*work.iterdir(), *folder.glob("*.bin")):
            leftover.unlink()
        if data.source:
            begun_from.write_text(data.source)
        (given or train_bpe(_opening_text(inputs, data), data.vocab_size)).save(folder)
        plan.touch()
    return planned, made_from | {"skipped_files": found["train"].skipped + found["val"].skipped}


def _opening_text(inputs: list[Input], data: DataConfig) -> Iterator[str]:
    left = BPE_CHARACTERS
    for source in inputs:
        for document in documents(source, data, 0, Counter()):
            for piece in document.pieces:
                yield piece[:left]
                if (left := left - len(piece)) <= 0:
                    return


def _plan_shards(blocks: list[Path], data: DataConfig, tokenizer: Tokenizer, folder: Path) -> list[shards.Shard]:
    planned = shards.plan_shards(blocks, data, tokenizer, folder)
    splits = {shard.split for shard in planned}
    if data.val_source and "val" not in splits:
        raise UserError(f"data.val_source={data.val_source} holds no text. Check it and data.text_field.")
    if not splits or (data.val_source and "train" not in splits):
        raise UserError(f"data.source={data.source} holds no text. Check it and data.text_field.")
    if len(splits) < 2:
        raise UserError(
            f"data.source={data.source} has too little distinct text to hold some out. Set data.val_source."
        )
    return planned


def _finish(folder: Path, cut: list[shards.Shard], tokenizer: Tokenizer, made_from: dict[str, Any]) -> None:
    checksums: dict[str, str] = {}
    splits = {}
    for split in store.SPLITS:
        own = {store.shard_name(split, s.index): read_json(s.summary(folder / WORK)) for s in cut if s.split == split}
        offsets = folder / f"{split}.offsets"
        checksums |= {name: summary["sha256"] for name, summary in own.items()} | {offsets.name: sha256(offsets)}
        splits[split] = {"documents": offsets.stat().st_size // 8 - 1}
        splits[split]["tokens"] = sum(summary["tokens"] for summary in own.values())
        splits[split]["bytes"] = int(np.memmap(folder / f"{split}.bytes", "<i8", "r")[-1])
    fingerprint = digest([checksums, tokenizer.fingerprint])
    checksums |= {name: sha256(folder / name) for name in ("tokenizer.json", "train.bytes", "val.bytes")}
    write_json(folder / origin.ORIGIN, made_from)
    manifest = {
        "format": store.FORMAT,
        "fingerprint": fingerprint,
        "dtype": store.id_type(tokenizer.size),
        "shard_tokens": shards.SHARD_TOKENS,
        "tokenizer": tokenizer.fingerprint,
        "vocab_size": tokenizer.size,
        "end_id": tokenizer.end_id,
        "splits": splits,
        "files": {name: {"size": (folder / name).stat().st_size, "sha256": value} for name, value in checksums.items()},
    }
    write_json(folder / store.MANIFEST, manifest)
    shutil.rmtree(folder / WORK)
    for line in summary_lines(folder):
        logger.info(line)
    if splits["val"]["tokens"] < FEW_VAL_TOKENS:
        logger.warning("So few validation tokens give a noisy score. Raise data.val_fraction, or set data.val_source.")


def summary_lines(folder: Path) -> list[str]:
    manifest = store.Store(folder).manifest
    lines = [f"Store {folder}: {manifest['vocab_size']:,} ids, fingerprint {manifest['fingerprint'][:16]}"]
    for split, figures in manifest["splits"].items():
        per_token = figures["bytes"] / figures["tokens"]
        lines.append(
            f"  {split}: {figures['documents']:,} documents, {figures['tokens']:,} tokens, "
            f"{per_token:.2f} bytes per token"
        )
    made_from = read_json(folder / origin.ORIGIN) if (folder / origin.ORIGIN).exists() else {}
    counted = [f"  skipped {count:,} {what}" for what, count in made_from.get("skipped", {}).items()]
    lines += counted[:20] + [f"  and more, listed in {origin.ORIGIN}"] * (len(counted) > 20)
    if stray := made_from.get("skipped_files"):
        more = f" and {len(stray) - 20} more, listed in {origin.ORIGIN}" if len(stray) > 20 else ""
        lines.append(f"  skipped, by name or extension: {', '.join(stray[:20])}{more}")
    return lines
