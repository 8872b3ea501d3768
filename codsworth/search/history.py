"""From matches to documents and steps. This asks the sampler that training uses, for every sequence of the run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger

from codsworth import bucket
from codsworth.checkpoint.checkpoints import peek_state
from codsworth.checkpoint.run_dir import RunDir
from codsworth.data.dataset import TrainData
from codsworth.data.sampler import Shuffle
from codsworth.data.shuffle import BlockShuffle
from codsworth.data.store import Store
from codsworth.data.tokenizer import Tokenizer
from codsworth.distributed.world import World
from codsworth.search.scan import Match, scan

SEQUENCES = 1 << 14  # to locate at a time


class Hit(NamedTuple):
    text: int  # its index
    store: Store
    document: int
    steps: dict[str | None, set[int]]  # under None the run's, and by their folders those of parents that count anew


def search(target: RunDir | Store, texts: Sequence[str], world: World, letters_only: bool) -> list[Hit]:
    """One for each match, in the stores of a run and of its parents. Every rank must call this."""
    found: dict[str, tuple[list[Match], list[Hit]]] = {}  # by the tokens' hash

    def search_in(stores: list[Store], tokenizer: Tokenizer) -> None:
        new = list({store.content: store for store in stores if store.content not in found}.values())
        for store, matches in zip(new, scan(new, tokenizer, texts, world, letters_only) if new else ()):
            hits = [Hit(text, store, store.document_at(start), defaultdict(set)) for text, start, _ in matches]
            found[store.content] = matches, hits

    if isinstance(target, Store):
        search_in([target, Store(target.path, "val")], target.tokenizer)
    for run, last, name in () if isinstance(target, Store) else _ancestry(target):
        corpus = run.corpus()
        data = TrainData(corpus, run.config(), run.first_position(corpus))
        search_in([*corpus.train, *corpus.val], corpus.tokenizer)
        with world.idle():
            for which, store in enumerate(corpus.train):
                matches, hits = found[store.content]
                for step, index in _readings(data, last, which, matches) if matches else ():
                    hits[index].steps[name].add(step)
    return [hit for _, hits in found.values() for hit in hits]


def _ancestry(run: RunDir) -> Iterator[tuple[RunDir, int, str | None]]:
    """Each run, the last of its steps that led here, and its folder if those are counted apart from ours."""
    last = run.config().train.steps
    name = None
    while parent := run.provenance()["parent"]:
        yield run, last, name
        checkpoint = run.parent_checkpoint() or Path(parent["checkpoint"])
        if not (earlier := run.parent_run()):
            return logger.warning(f"The run of {checkpoint} is gone, so what that trained on is left out.")
        run = earlier
        last = peek_state(checkpoint).get("step") or int(checkpoint.name.removeprefix("step_"))
        if parent["state"] != "all" or name:
            name = bucket.to_url(run.path)
    yield run, last, name
    if (model := run.config().model).is_pretrained:
        logger.warning(f"What {model.name} had trained on before is unknown, and left out.")


def _readings(data: TrainData, last: int, which: int, matches: list[Match]) -> Iterator[tuple[int, int]]:
    """A step and the index of a match in one corpus, wherever a sequence has any of its tokens as a target."""
    _, begins, ends = np.array(matches).T
    step = data.first.step + 1
    while step <= last:
        dataset = data.dataset(step)
        shuffle = dataset.sampler.shuffles[which]
        batch = dataset.stage.global_batch
        count = (min(dataset.steps.stop, last + 1) - step) * batch
        for first in range(0, count, SEQUENCES):
            corpora, nth = dataset.sampler.turns(np.arange(first, min(first + SEQUENCES, count)))
            if len(own := np.flatnonzero(corpora == which)):
                sequences, starts, stops = _targets(shuffle, nth[own].astype(np.int64))
                low, high = begins.searchsorted([starts - (ends - begins).max(), stops])
                for span in np.flatnonzero(low < high):
                    for index in range(low[span], high[span]):
                        if ends[index] > starts[span] and not shuffle.store.is_excluded(*matches[index][1:]).any():
                            yield step + (first + int(own[sequences[span]])) // batch, index
        step = dataset.steps.stop


def _targets(shuffle: Shuffle, indices: np.ndarray) -> np.ndarray:
    """For each span of these sequences: which one it is of, and where its targets start and stop."""
    if isinstance(shuffle, BlockShuffle) and shuffle.is_always_full:
        starts = shuffle.starts(indices) + 1
        return np.array([np.arange(len(starts)), starts, starts + shuffle.seq_len])
    sequences = enumerate(shuffle.spans(indices.tolist()))
    return np.array([(n, start + (not k), stop) for n, spans in sequences for k, (start, stop) in enumerate(spans)]).T
