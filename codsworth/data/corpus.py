"""The stores that a config names, made ready: prepared, checked against each other, and staged."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from loguru import logger

from codsworth.config.schema import Config, DataConfig
from codsworth.config.validation import corpora
from codsworth.data import lineage
from codsworth.data.chat import open_chat, wanted_template
from codsworth.data.store import Store
from codsworth.data.templates import Template
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.distributed import signals
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import aside, digest
from codsworth.prepare import audit, health, origin
from codsworth.prepare.build import ensure_store, is_finished


@dataclass(frozen=True)
class Corpus:
    folders: list[Path]
    weights: list[float]
    train: list[Store]
    val: list[Store]
    template: Template | None = None  # for a run without chat data: the one that it inherits or asks for

    @staticmethod
    def open(folders: list[Path], weights: list[float], read_from: list[Path] | None = None) -> "Corpus":
        paths = read_from or folders
        val = [Store(path, "val") for path in paths]
        for store in val:
            store.check(store.own_files(), then_the_rest=False)
        return Corpus(folders, weights, [Store(path) for path in paths], val)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The run's. A store of conversations has the same ids as the others, and then those of its template."""
        tokenizer = max(self.train, key=lambda store: (store.has_masks, store.manifest["vocab_size"])).tokenizer
        return tokenizer.with_template(self.template) if self.template and not tokenizer.template else tokenizer

    @property
    def fingerprint(self) -> str:
        if len(self.train) == 1:
            return self.train[0].fingerprint
        return digest(
            [[store.fingerprint, weight / sum(self.weights)] for store, weight in zip(self.train, self.weights)]
        )


def open_corpus(config: Config, world: World, stage: bool = True, training: bool = True) -> Corpus:
    """Prepares what is missing. Every rank must call this. Without `training`, the splits may well overlap."""
    owner = world.on_main(lambda: lineage.tokenizer_owner(config)) if training else config.model.name
    entries = corpora(config.data)
    template = world.on_main(lambda: _template_without_chat_data(config, owner))
    folders: list[Path] = []
    for _ in entries:
        data = world.on_main(lambda: lineage.next_corpus(config, owner, folders))
        folders.append(ensure_store(data, world))
        world.on_main(lambda: _check_alike(folders))
    staged = None
    if config.data.stage_dir and stage:
        staged = [_stage(folder, Path(config.data.stage_dir), world) for folder in folders]
    corpus = replace(Corpus.open(folders, [weight for _, weight in entries], staged), template=template)
    if owner:
        world.on_main(lambda: _check_suits(corpus, owner, training))
    for store in corpus.train if config.data.checksums else ():
        # The ranks share out the checking of the files that they all read: a node's, if it has a copy of its own.
        peers = [m.rank for m in world.roster if not staged or m.node_rank == world.node_rank]
        store.check(store.own_files()[peers.index(world.rank) :: len(peers)], then_the_rest=stage)
    world.barrier()
    if world.is_main:
        for folder, (data, _) in zip(folders, entries):
            for warning in _warnings(folder, data, owner):
                if training or not warning.startswith(health.BOTH_SPLITS):
                    logger.warning(f"{folder}: {warning}")
    return corpus


def _template_without_chat_data(config: Config, owner: str | None) -> Template | None:
    """A branch keeps its parent's template. This also refuses a broken one before hours of preparation."""
    for data, _ in corpora(config.data):
        if data.chat_template not in ("auto", "default"):
            template, name = wanted_template(data)
            tokenizer = lineage.stand_in_tokenizer(config, owner)
            open_chat(tokenizer.with_template(template).with_marks(data.start_token, data.end_token), name)
    if config.data.chat_template != "auto":
        return wanted_template(config.data)[0]
    has_weights = config.init.checkpoint or config.model.weights == "trained"
    return load_tokenizer(owner).template if owner and has_weights else None


def _check_alike(folders: list[Path]) -> None:
    """The last store against those before it."""
    *earlier, last = map(Store, folders)
    for store in earlier:
        if store.plain_fingerprint != last.plain_fingerprint:
            raise UserError(f"{store.path} and {last.path} have different tokenizers. Prepare them with the same one.")
        if store.has_masks and last.has_masks and _chat_of(store) != _chat_of(last):
            raise UserError(
                f"{store.path} and {last.path} have different chat templates. Set one data.chat_template for both."
            )


def _chat_of(store: Store) -> tuple[Template | None, str]:
    return store.tokenizer.template, store.tokenizer.fingerprint


def _check_suits(corpus: Corpus, owner: str, training: bool) -> None:
    """Trained weights know their own ids. Training may add others, and scoring may not."""
    theirs, ours = load_tokenizer(owner), corpus.tokenizer
    if not corpus.train[0].has_vocabulary_of(theirs) or not ours.covers(theirs):
        store = next((store for store in corpus.train if store.has_masks), corpus.train[0])
        raise UserError(
            f"The tokenizer of {store.path} is not that of {owner}. Set data.tokenizer=auto and a new data.dir."
        )
    if not training and ours.size > theirs.size:
        raise UserError(
            f"{owner} lacks the token {ours.spelling(theirs.size)}, which the chat template needs. "
            "Score a model that was trained on chat data, or name plain text."
        )


def _warnings(folder: Path, data: DataConfig, owner: str | None) -> Iterator[str]:
    yield from audit.warnings_about(folder)
    if data.source and not data.dir and not data.source.startswith("hf://") and origin.is_gone(data):
        yield f"Nothing is left of data.source={data.source}, so this is the newest store that was made from it."
    if owner or (data.start_token, data.end_token) != ("auto", "auto"):
        store = Store(folder)
        wanted = (load_tokenizer(owner) if owner else store.tokenizer).with_marks(data.start_token, data.end_token)
        if not store.tokenizer.cuts_text_like(wanted):
            yield f"Its tokenizer has the vocabulary of {owner}, but cuts text differently. A new data.dir mends that."
        marks = store.manifest.get("start_id"), store.manifest["end_id"]
        if marks != (wanted.start_id, wanted.end_id):
            yield (
                f"Its documents have {health.describe_marks(wanted, *marks)}, where {owner or 'the config'} wants "
                f"{health.describe_marks(wanted, wanted.start_id, wanted.end_id)}. It is used as it is; a new data.dir "
                "gets the wanted ones, and data.start_token and data.end_token choose others."
            )


def prepared_folders(config: Config) -> list[Path] | None:
    """The stores' folders if all are finished and fresh, and None if any is yet to be made."""
    folders: list[Path] = []
    owner = lineage.tokenizer_owner(config)
    for _ in corpora(config.data):
        data = lineage.next_corpus(config, owner, folders)
        folders.append(origin.store_path(data))
        if not is_finished(folders[-1]):
            origin.find_inputs(data)  # Reports a wrong path now.
            return None
        origin.check_fresh(folders[-1], data)
    return folders


def _stage(folder: Path, stage_dir: Path, world: World) -> Path:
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
                raise UserError(
                    f"Cannot copy the store to {staged}: {error}. Choose another data.stage_dir."
                ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    if signals.agreed(world):
        raise signals.Interrupted("Staging stopped on a signal.")
    return staged
