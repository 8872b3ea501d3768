"""From matches to documents and steps. This asks the sampler that training uses, for every sequence of the run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger

from codsworth.checkpoint.checkpoints import peek_state
from codsworth.checkpoint.run_dir import RunDir, run_of
from codsworth.data.dataset import TrainData
from codsworth.data.store import Store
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

    def search_in(store: Store) -> tuple[list[Match], list[Hit]]:
        if store.content not in found:
            matches = sorted(scan(store, texts, world, letters_only), key=lambda match: match[1])
            hits = [Hit(text, store, store.document_at(start), defaultdict(set)) for text, start, _ in matches]
            found[store.content] = matches, hits
        return found[store.content]

    for store in [target, Store(target.path, "val")] if isinstance(target, Store) else ():
        search_in(store)
    for run, last, name in () if isinstance(target, Store) else _ancestry(target):
        corpus = run.corpus()
        data = TrainData(corpus, run.config(), run.first_position(corpus))
        for store in corpus.val:
            search_in(store)
        matches, hits = zip(*map(search_in, corpus.train))
        with world.idle():
            for step, which, index in _readings(data, last, matches) if any(matches) else ():
                hits[which][index].steps[name].add(step)
    return [hit for _, hits in found.values() for hit in hits]


def _ancestry(run: RunDir) -> Iterator[tuple[RunDir, int, str | None]]:
    """Each run, the last of its steps that led here, and its folder if those are counted apart from ours."""
    last = run.config().train.steps
    name = None
    while parent := run.provenance()["parent"]:
        yield run, last, name
        checkpoint = run.parent_checkpoint() or Path(parent["checkpoint"])
        if not (earlier := run_of(checkpoint)):
            return logger.warning(f"The run of {checkpoint} is gone, so what that trained on is left out.")
        run = earlier
        last = peek_state(checkpoint).get("step") or int(checkpoint.name.removeprefix("step_"))
        if parent["state"] != "all" or name:
            name = str(run.path)
    yield run, last, name
    if (model := run.config().model).is_pretrained:
        logger.warning(f"What {model.name} had trained on before is unknown, and left out.")


def _readings(data: TrainData, last: int, matches: Sequence[list[Match]]) -> Iterator[tuple[int, int, int]]:
    """A step, a corpus and the index of a match there, wherever a sequence has any of its tokens as a target."""
    starts = [np.array([start for _, start, _ in one]) for one in matches]
    longest = max(stop - start for one in matches for _, start, stop in one)
    step = data.first.step + 1
    while step <= last:
        dataset = data.dataset(step)
        batch = dataset.stage.global_batch
        indices = range((min(dataset.steps.stop, last + 1) - step) * batch)
        for part in (indices[first : first + SEQUENCES] for first in indices[::SEQUENCES]):
            located = zip(part, dataset.sampler.locate(part))
            spans = np.array(
                [(n, which, a + (not k), b) for n, (which, one) in located for k, (a, b) in enumerate(one)]
            )
            for which, store in enumerate(data.corpus.train):
                own = spans[spans[:, 1] == which]
                near = starts[which].searchsorted(own[:, 2:] - [longest, 0])
                for index, _, start, _, low, high in np.hstack([own, near])[near[:, 0] < near[:, 1]].tolist():
                    for number, (_, begin, stop) in enumerate(matches[which][low:high], low):
                        if stop > start and not store.is_excluded(begin, stop).any():
                            yield step + index // batch, which, number
        step = dataset.steps.stop
