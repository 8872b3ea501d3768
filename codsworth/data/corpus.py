"""The stores that a config names, made ready: prepared, checked against each other, and copied to local disks."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from loguru import logger

from codsworth import bucket
from codsworth.config.checks import corpora
from codsworth.config.schema import Config, DataConfig
from codsworth.config.stages import weights
from codsworth.data import lineage
from codsworth.data.store import Store, is_finished, read_origin
from codsworth.data.templates import Template
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.distributed import signals
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import aside, digest, revalidate


@dataclass
class Corpus:
    """A store for each entry of data.mixture, or just one."""

    folders: list[Path]
    weights: Sequence[float]
    train: list[Store]
    val: list[Store]
    template: Template | None = None  # for a run without chat data: the one that it inherits or asks for
    earlier: Sequence[Store] = ()  # what the model has been trained on before

    @staticmethod
    def open(folders: list[Path], weights: Sequence[float], copies: list[Path] | None = None) -> "Corpus":
        val = [Store(path, "val") for path in copies or folders]
        for store in val:
            store.check()
        return Corpus(folders, weights, [Store(store.path) for store in val], val)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The run's. A store of conversations has the same ids as the others, and then those of its template."""
        tokenizer = max(self.train, key=lambda store: store.has_masks).tokenizer
        return tokenizer.with_template(self.template) if self.template and not tokenizer.template else tokenizer

    @cached_property
    def seen(self) -> list[set[int]]:
        """For each validation split, the documents that some training split has too. No score counts them."""
        hashes = [np.concatenate([np.zeros(0, np.int64), *store.hashes()]) for store in self.val]
        held_out = np.unique(np.concatenate(hashes))
        trained = {store.fingerprint: store for store in (*self.train, *self.earlier)}
        is_seen = np.zeros(len(held_out), bool)
        for chunk in chain.from_iterable(map(Store.hashes, trained.values())) if len(held_out) else ():
            places = held_out.searchsorted(chunk) % len(held_out)
            is_seen[places[held_out[places] == chunk]] = True
        shared = set(held_out[is_seen].tolist())
        return [{index for index, one in enumerate(own.tolist()) if one in shared} for own in hashes]

    def val_texts(self) -> list[str]:
        """A hash of the text that each corpus is scored on."""
        return [digest([store.text, sorted(seen)]) for store, seen in zip(self.val, self.seen)]

    @property
    def fingerprint(self) -> str:
        parts = [(store.fingerprint, weight / sum(self.weights)) for store, weight in zip(self.train, self.weights)]
        return digest(parts) if len(parts) > 1 else parts[0][0]


def open_corpus(
    cfg: Config,
    world: World,
    stage: bool = True,
    training: bool = True,
    known: Sequence[Path] = (),
    earlier: Sequence[Store] = (),
) -> Corpus:
    """Prepares what is missing. Every rank must call this.

    Args:
        stage: Whether the stores will be read here, and so are worth copying to data.stage_dir and checking whole.
        training: If not, the splits may well overlap, and the model can learn no new tokens.
        known: The stores, if the run or its parent has read the same corpora before.
    """
    data = cfg.data
    mixture = corpora(data)
    owner = world.on_main(lineage.tokenizer_owner, cfg) if training else cfg.model.name
    template = world.on_main(lineage.template_without_chat_data, cfg, owner)
    if not (folders := list(known) or world.on_main(_named_stores, mixture, owner)):
        from codsworth.prepare.build import ensure_stores  # A run on finished stores needs nothing of prepare/.

        folders = ensure_stores(cfg, owner, world)
    for folder in folders:
        revalidate(folder)
        with world.idle():
            bucket.refresh(folder)
            bucket.fetch(folder, ".*" if stage and training else "")
    stage_dir = data.stage_dir if stage else None
    copies = [_copy_to_node(folder, Path(stage_dir), world) for folder in folders] if stage_dir else None
    corpus = replace(Corpus.open(folders, weights(data), copies), template=template, earlier=earlier)
    world.on_main(_check_tokenizers, corpus, owner, training)
    if data.checksums:  # The ranks split the files that they all read: a node's, if it has a copy of its own.
        peers = [one.rank for one in world.roster if not copies or one.node_rank == world.node_rank]
        for store in corpus.train:
            store.check(in_background=stage, part=slice(peers.index(world.rank), None, len(peers)))
    world.barrier()
    if not known:
        world.on_main(_check_marks, corpus, mixture, owner)
    corpus.seen = world.on_main(_check_held_out, corpus, stage) if training else [set() for _ in folders]
    for folder in folders if world.is_main else ():
        for warning in read_origin(folder).get("warnings", ()):
            logger.warning(f"{folder}: {warning}")
    return corpus


def _check_held_out(corpus: Corpus, will_score: bool) -> list[set[int]]:
    if will_score and all(len(seen) == store.documents for seen, store in zip(corpus.seen, corpus.val)):
        raise UserError(
            f"Every validation document of {corpus.folders[0]} is trained on too, so a score would mean nothing. "
            "Set data.val_source to other text, or remove it to have some held out."
        )
    for folder, seen in zip(corpus.folders, corpus.seen):
        if seen:
            logger.info(f"{len(seen):,} validation documents of {folder} are trained on too, and so are not scored.")
    return corpus.seen


def _check_marks(corpus: Corpus, mixture: list[DataConfig], owner: str | None) -> None:
    theirs = load_tokenizer(owner) if owner else None
    for folder, store, entry in zip(corpus.folders, corpus.train, mixture):
        if owner or (entry.start_token, entry.end_token) != ("auto", "auto"):
            wanted = (theirs or store.tokenizer).with_marks(entry)
            if not store.was_cut_by(wanted):
                raise UserError(
                    f"{folder} has {wanted.describe_marks(*store.marks)}, where {owner or 'the config'} wants "
                    f"{wanted.describe_marks(*wanted.marks)}, or it cuts text differently. Prepare it again in a new "
                    "data.dir, or take its marks with data.start_token and data.end_token."
                )


def _named_stores(mixture: list[DataConfig], owner: str | None) -> list[Path]:
    """The folders, if each corpus is named as a finished store and not by its source."""
    folders: list[Path] = []
    if all(is_finished(data.dir) and not data.source for data in mixture):
        for data in mixture:
            store = Store(str(data.dir))
            lineage.check_tokenizer(store, lineage.next_corpus(mixture, owner, folders))
            folders.append(store.path)
    return folders


def _check_tokenizers(corpus: Corpus, owner: str | None, training: bool) -> None:
    """All stores have one vocabulary, and trained weights know it. Training may add chat tokens, and scoring not."""
    first = corpus.train[0]
    ours = corpus.tokenizer
    chat = max(corpus.train, key=lambda store: store.has_masks)
    for store in corpus.train:
        if store.plain_fingerprint != first.plain_fingerprint:
            raise UserError(f"{first.path} and {store.path} have different tokenizers. Prepare them with the same one.")
        if store.has_masks and (store.tokenizer.template != ours.template or store.tokenizer.size != ours.size):
            raise UserError(
                f"{chat.path} and {store.path} have different chat templates. Set one data.chat_template for both."
            )
    if not owner:
        return
    theirs = load_tokenizer(owner)
    if not first.has_vocabulary_of(theirs) or not ours.covers(theirs):
        raise UserError(
            f"The tokenizer of {chat.path} is not that of {owner}. Set data.tokenizer=auto and a new data.dir."
        )
    if not training and ours.size > theirs.size:
        raise UserError(
            f"{owner} lacks the token {ours.spelling(theirs.size)}, which the chat template needs. "
            "Score a model that was trained on chat data, or name plain text."
        )


def _copy_to_node(folder: Path, stage_dir: Path, world: World) -> Path:
    def copy(source: str, destination: str) -> None:
        if not signals.received:
            shutil.copyfile(source, destination)
            world.progress()

    staged = stage_dir.expanduser() / Store(folder).fingerprint[:16]
    if world.local_rank == 0 and not staged.exists():
        logger.info(f"Copying {folder} to {staged}.")
        partial = aside(staged)
        try:
            shutil.copytree(folder, partial, ignore=shutil.ignore_patterns("lock", ".*"), copy_function=copy)
            if not signals.received:
                partial.rename(staged)
        except OSError as error:
            if not staged.exists():  # Otherwise another job on this node was quicker.
                raise UserError(f"Cannot copy the store to {staged}: {error}. Choose another data.stage_dir.") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    signals.stop_if_agreed(world, "Staging")
    return staged
