"""Where in its data a run begins. A branch goes on from its parent's position, or says how much it will see again."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.recipe import changed
from codsworth.config.schema import Config
from codsworth.data.corpus import Corpus
from codsworth.data.position import Position, beginning, by_count, is_position
from codsworth.data.samples import Samples
from codsworth.data.store import Store
from codsworth.data.walks import Cursor, open_walk
from codsworth.errors import UserError
from codsworth.training.start import Start


def first_position(config: Config, folder: RunDir, start: Start, corpus: Corpus) -> Position:
    """The run's, and not this launch's. The first launch decides it, and the run folder keeps it."""
    if folder.has_steps():
        return folder.first_position(corpus)
    fresh = beginning(corpus, config, start.step)
    if not start.checkpoint:
        return _skipping(fresh, config, corpus)
    state = start.state or checkpoints.read_state(start.checkpoint, verify=lambda file: False)
    if not (parent := _parents_position(start.checkpoint, state, config, corpus)):
        logger.warning(f"The stores of {start.checkpoint} are gone, so this branch may see some of their text again.")
        return _skipping(fresh, config, corpus)

    left = [*parent.corpora, *parent.set_aside]
    theirs = [_take(left, cursor.content) for cursor in fresh.corpora]
    first = replace(fresh, set_aside=tuple(left))
    if start.state or config.init.continue_data:
        cursors = tuple(_going_on(ours, their, config) for ours, their in zip(fresh.corpora, theirs))
        first = replace(parent, step=start.step, corpora=cursors, set_aside=tuple(left))
    repeats = [their is not None and ours != their for ours, their in zip(first.corpora, theirs)]
    if not start.resuming:
        first = _skipping(first, config, corpus)
    for index, epochs in enumerate(Samples(corpus, config, first).epochs()):
        if repeats[index] and (their := theirs[index]):
            _warn_of_repeats(corpus.train[index], first.corpora[index], their, epochs, state, config)
    dropped = sum(cursor.rows for cursor in parent.corpora if cursor in left) * state["parts"]["data"]["seq_len"]
    known = {cursor.content for cursor in (*parent.corpora, *parent.set_aside)}
    for store in corpus.train:
        if dropped and store.content not in known and not store.has_masks:  # It may be the old one, grown by a file.
            logger.log(
                "WARNING" if start.state or config.init.continue_data else "INFO",
                f"{store.path} is new to this branch, which leaves out a corpus of its parent's. If the two share "
                f"text, up to about {min(dropped, store.tokens):,} tokens come again. To add text without that, give "
                "it an entry of its own in data.mixture.",
            )
    return first


def _parents_position(checkpoint: Path, state: Mapping[str, Any], config: Config, corpus: Corpus) -> Position | None:
    """An older checkpoint has only a count, whose meaning its run folder knows."""
    saved, run = state["parts"]["data"], RunDir(checkpoint.resolve().parents[1])
    if is_position(saved):
        return Position.from_dict(saved)
    if run.exists():
        config = run.config()
        with suppress(UserError):
            corpus = corpus if state["data"] == corpus.fingerprint else run.corpus()
    elif config.data.packing == "whole":
        config = changed(config, data={"packing": "packed"})
    config = changed(config, train={"seq_len": saved["seq_len"], "stages": ()})
    return by_count(corpus, config, saved["step"], saved["samples"]) if state["data"] == corpus.fingerprint else None


def _take(cursors: list[Cursor], content: str) -> Cursor | None:
    """A corpus is known by its tokens, wherever it stands in a mixture. One that was never read is as good as new."""
    found = next((cursor for cursor in cursors if cursor.content == content), None)
    if found:
        cursors.remove(found)
    return found if found and found.rows else None


def _going_on(ours: Cursor, theirs: Cursor | None, config: Config) -> Cursor:
    if not theirs:
        return ours
    if _can_follow(ours, theirs) and (theirs.shuffle[0] == config.seed or config.init.continue_data):
        return theirs
    # In another order no place is better than any other, and the count of rows goes on.
    return replace(ours, rows=theirs.rows, at=theirs.rows * ours.block)


def _can_follow(ours: Cursor, theirs: Cursor) -> bool:
    """Whether what the parent shuffled can be cut into this run's rows."""
    if ours.packing != theirs.packing:
        return False
    return theirs.block % ours.block == 0 if ours.packing == "packed" else theirs.block in (0, ours.block)


def _skipping(position: Position, config: Config, corpus: Corpus) -> Position:
    if not config.init.skip_batches:
        return position
    following = Samples(corpus, config, position).at(position.step + 1)
    return following.reader.after(config.init.skip_batches * following.stage.global_batch, position.step)


def _warn_of_repeats(
    store: Store, ours: Cursor, theirs: Cursor, epochs: tuple[float, float], state: Mapping[str, Any], config: Config
) -> None:
    """`epochs` are those of this store that the branch has read at its beginning and at its end."""
    (begin, end), seen = epochs, min(1.0, open_walk(store, theirs, state["parts"]["data"]["seq_len"]).epochs())
    again = (end - begin) * seen  # in an unrelated order
    if (ours.shuffle, ours.packing, ours.block) == (theirs.shuffle, theirs.packing, theirs.block):
        again = max(0, min(end, seen) - begin) + max(0, end - max(begin, 1)) * seen
    if _can_follow(ours, theirs):
        cause = "a new seed shuffles it anew" if config.init.state == "all" else "init.state=weights starts it afresh"
        fix = "Set init.continue_data=true to go on from the parent's position."
    elif ours.packing != theirs.packing:
        cause, fix = "it is cut into other rows", f"To go on from the parent's, keep data.packing={theirs.packing}."
    else:
        cause = f"the parent shuffled it for a context of {theirs.block}"
        fix = "To avoid that, name every context in the parent's train.stages, or train both with data.packing=whole."
    if tokens := round(again * store.tokens):
        logger.warning(
            f"This branch repeats about {tokens:,} tokens of {store.path} that its parent has seen, "
            f"{again / (end - begin):.0%} of what it reads there, because {cause}. {fix}"
        )
