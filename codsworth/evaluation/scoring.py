"""The log-likelihood of each choice, as lm-eval defines it, at a fraction of the work.

An item's choices lie side by side in one row, after one copy of their context, and a mask keeps them from seeing each
other. The head runs only where there is something to predict.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from loguru import logger

from codsworth.data.tokenizer import Tokenizer
from codsworth.distributed import signals
from codsworth.distributed.dispatch import Result
from codsworth.distributed.world import World
from codsworth.errors import CodsworthError
from codsworth.evaluation.lockstep import in_lockstep
from codsworth.evaluation.tasks import Item, summarize
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import device_of
from codsworth.model.loss import ModelWithLoss
from codsworth.model.pretrained import Pretrained
from codsworth.model.shards import is_sharded

Scored = tuple[int, int, float, bool]  # an item, a choice, its log-likelihood, and whether it is the greedy one
_warn_once = cache(logger.warning)  # Training scores the same tasks again and again.


@dataclass(frozen=True)
class Row:
    item: int
    context: list[int]
    choices: dict[int, list[int]]  # by their index in the item

    def __len__(self) -> int:
        return len(self.context) + sum(len(tokens) - 1 for tokens in self.choices.values())


@dataclass(frozen=True)
class Scorer:
    loaded: LoadedModel
    objective: ModelWithLoss
    tokenizer: Tokenizer
    batch_tokens: int

    def run(self, tasks: dict[str, list[Item]], world: World, scheduler: bool) -> dict[str, dict[str, float]]:
        """Each task's summary. Every rank must call this, and rank 0 gives the tasks."""
        scores = self.score(tasks, world, scheduler)
        return world.broadcast({name: summarize(tasks[name], scores[name]) for name in scores})

    def score(
        self, tasks: dict[str, list[Item]], world: World, scheduler: bool
    ) -> dict[str, list[list[tuple[float, bool]]]]:
        """On rank 0: for each choice of each item, its log-likelihood and whether it is the greedy continuation."""
        feed = ((name, self._batches(name, items)) for name, items in tasks.items())
        if is_sharded(self.objective):
            results = self._deal(feed, world)
        else:
            results = world.dispatch(lambda _, rows: self._unless_stopping(rows), feed, main_works=not scheduler)
        if signals.agreed(world):
            raise signals.Interrupted("Evaluation stopped on a signal.")
        scores = {}
        for result in results:
            if result.value is None:
                raise CodsworthError(f"The task {result.id} failed on {result.error}")
            table = scores[result.id] = [[(0.0, True)] * len(item.choices) for item in tasks[result.id]]
            for item, choice, score, greedy in itertools.chain.from_iterable(result.value):
                table[item][choice] = (table[item][choice][0] + score, table[item][choice][1] and greedy)
        return scores

    def _deal(self, feed: Iterator[tuple[str, list[list[Row]]]], world: World) -> list[Result[str, list[Scored]]]:
        """In place of dispatch, for a sharded model: its ranks move in lockstep, so none is free before another."""
        results, ranks = [], world.world_size
        for name, batches in world.on_main(lambda: list(feed)):
            with in_lockstep(self.objective, world):
                own = [self._unless_stopping(rows) for rows in batches[world.rank :: ranks]]
            shares = world.gather(own)
            in_order = [shares[index % ranks][index // ranks] for index in range(len(batches))]
            results.append(Result(name, "done", in_order))
        return results if world.is_main else []

    def _unless_stopping(self, rows: list[Row]) -> list[Scored]:
        return [] if signals.received else self._score(rows)

    def _batches(self, name: str, items: list[Item]) -> list[list[Row]]:
        """Rows of like length, longest first. They don't depend on the ranks, and so neither do the scores."""
        batches: list[list[Row]] = []
        for row in sorted(self._rows(name, items), key=len, reverse=True):
            if not batches or (len(batches[-1]) + 1) * len(batches[-1][0]) > self.batch_tokens:
                batches.append([])
            batches[-1].append(row)
        return batches

    def _rows(self, name: str, items: list[Item]) -> Iterator[Row]:
        window, sharing = self.loaded.context, self._shares_context()
        contexts = self.tokenizer.encode_prompts([item.context.rstrip() for item in items])
        if items[0].shots and (cut := sum(len(context) > window for context in contexts)):
            _warn_once(
                f"{cut:,} of the {len(items):,} prompts of {name} are longer than the model's context of {window:,}, "
                f"and lose their first examples. A lower eval.shots than {items[0].shots} would fit better."
            )
        wholes = iter(
            self.tokenizer.encode_prompts([f"{item.context} {text}" for item in items for text in item.choices])
        )
        for index, (item, context) in enumerate(zip(items, contexts)):
            # Tokenized together and then parted, so that spaces at the context's end go with the choice.
            choices = {
                number: tokens for number in range(len(item.choices)) if (tokens := next(wholes)[len(context) :])
            }
            together = Row(index, context or [self.tokenizer.end_id], choices)
            if sharing and choices and len(together) <= window:
                yield together
                continue
            for number, tokens in choices.items():
                # The context is cut from the left. A choice longer than the window is scored a window at a time.
                for start in range(0, len(tokens), window):
                    stretch = tokens[start : start + window]
                    yield Row(
                        index, (together.context + tokens[:start])[len(stretch) - window - 1 :], {number: stretch}
                    )

    def _shares_context(self) -> bool:
        """Only for a model that obeys the mask and the positions, and has no mask of its own for ours to replace."""
        if self.loaded.identity:
            return self.loaded.identity.is_qwen3
        if not isinstance(self.loaded.model, Pretrained) or is_sharded(self.objective):  # The trial is on one rank.
            return False
        settings = self.loaded.model.settings
        if any(getattr(settings, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")):
            return False
        choices = {0: [4, 5, 6], 1: [7, 8, 9]}
        try:
            together = self._score([Row(0, [1, 2, 3], choices)], exact=True)
        except Exception:
            return False
        apart = self._score([Row(0, [1, 2, 3], {1: choices[1]})], exact=True)
        return abs(together[1][2] - apart[0][2]) < 1e-3

    def _score(self, rows: list[Row], exact: bool = False) -> list[Scored]:
        width, device = max(map(len, rows)), device_of(self.objective)
        # A token's branch is 0 in the context, and otherwise tells its choice from the others.
        inputs, positions, branches = np.zeros((3, len(rows), width), np.int64)
        at: list[int] = []
        for index, row in enumerate(rows):
            stop = shared = len(row.context)
            inputs[index, :stop], positions[index, :stop] = row.context, range(stop)
            for branch, tokens in enumerate(row.choices.values(), 1):
                start, stop = stop, stop + len(tokens) - 1
                inputs[index, start:stop], branches[index, start:stop] = tokens[:-1], branch
                positions[index, start:stop] = range(shared, shared + stop - start)
                at += [index * width + place for place in (shared - 1, *range(start, stop))]
        scored = [(row.item, number, tokens) for row in rows for number, tokens in row.choices.items()]
        arrays = [inputs, at, [token for *_, tokens in scored for token in tokens]]
        if branches.max() > 1:
            visible = (branches[:, None, :] == 0) | (branches[:, None, :] == branches[:, :, None])
            arrays += [positions, (visible & np.tri(width, dtype=bool))[:, None]]
        with torch.autocast(device.type, enabled=False) if exact else torch.no_grad():
            log_probs, greedy = self.objective.score(*(torch.as_tensor(array, device=device) for array in arrays))
        starts = np.cumsum([0, *(len(tokens) for *_, tokens in scored[:-1])])
        sums = np.add.reduceat(log_probs.cpu().double().numpy(), starts).tolist()
        all_greedy = np.logical_and.reduceat(greedy.cpu().numpy(), starts).tolist()
        return [(item, number, total, top) for (item, number, _), total, top in zip(scored, sums, all_greedy)]
