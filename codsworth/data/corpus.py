"""The stores that a config names, made ready: prepared, checked against each other, and staged."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from loguru import logger

from codsworth.cluster import signals
from codsworth.cluster.world import World
from codsworth.config.schema import Config, DataConfig
from codsworth.config.validation import corpora
from codsworth.data.prepare import audit, health, origin
from codsworth.data.prepare.build import ensure_store, is_finished
from codsworth.data.store import Store
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import aside, digest


@dataclass(frozen=True)
class Corpus:
    folders: list[Path]
    weights: list[float]
    train: list[Store]
    val: list[Store]

    @staticmethod
    def open(folders: list[Path], weights: list[float], read_from: list[Path] | None = None) -> "Corpus":
        paths = read_from or folders
        val = [Store(path, "val") for path in paths]
        for store in val:
            store.check(store.own_files(), then_the_rest=False)
        return Corpus(folders, weights, [Store(path) for path in paths], val)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.train[0].tokenizer

    @property
    def fingerprint(self) -> str:
        if len(self.train) == 1:
            return self.train[0].fingerprint
        return digest(
            [[store.fingerprint, weight / sum(self.weights)] for store, weight in zip(self.train, self.weights)]
        )


def open_corpus(config: Config, world: World, stage: bool = True, training: bool = True) -> Corpus:
    """Prepares what is missing. Every rank must call this. Without `training`, the splits may well overlap."""
    entries, owner = corpora(config.data), _tokenizer_owner(config)
    folders: list[Path] = []
    for data, _ in entries:
        if config.data.mixture and not data.source:
            Store(str(data.dir))  # A mistyped folder must not become the default corpus.
        folders.append(ensure_store(_with_tokenizer(data, config, folders), world))
        if Store(folders[-1]).manifest["tokenizer"] != Store(folders[0]).manifest["tokenizer"]:
            raise UserError(
                f"{folders[0]} and {folders[-1]} have different tokenizers. Prepare them with the same one."
            )
    if owner and world.is_main and not _has_tokenizer_of(folders[0], owner):
        raise UserError(
            f"The tokenizer of {folders[0]} is not that of {owner}. Set data.tokenizer=auto and a new data.dir."
        )
    staged = None
    if config.data.stage_dir and stage:
        staged = [_stage(folder, Path(config.data.stage_dir), world) for folder in folders]
    corpus = Corpus.open(folders, [weight for _, weight in entries], staged)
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
    for entry, _ in corpora(config.data):
        data = _with_tokenizer(entry, config, folders)
        folders.append(origin.store_path(data))
        if not is_finished(folders[-1]):
            origin.find_inputs(data)  # Reports a wrong path now.
            return None
        origin.check_fresh(folders[-1], data)
    return folders


def _tokenizer_owner(config: Config) -> str | None:
    return config.init.checkpoint or config.model.name


def _has_tokenizer_of(folder: Path, owner: str) -> bool:
    return Store(folder).has_vocabulary_of(load_tokenizer(owner))


def _with_tokenizer(data: DataConfig, config: Config, earlier: list[Path]) -> DataConfig:
    """Weights bring their tokenizer, and the later corpora of a mixture take the first one's."""
    if earlier and data.tokenizer in ("auto", "bpe"):
        return replace(data, tokenizer=str(earlier[0]))
    owner = _tokenizer_owner(config)
    if not owner or data.tokenizer != "auto":
        return data
    if config.init.checkpoint and is_finished(folder := origin.store_path(data)) and _has_tokenizer_of(folder, owner):
        return data  # the store that the parent run made
    return replace(data, tokenizer=owner)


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
