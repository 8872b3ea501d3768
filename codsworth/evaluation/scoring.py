"""The log-likelihood of each choice, as lm-eval defines it, at a fraction of the work.

An item's choices lie side by side in one sequence, after one copy of their context, and a mask keeps them from seeing
each other. The head runs only where there is something to predict.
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
from codsworth.evaluation.tasks import Item, Tasks, summarize
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import device_of
from codsworth.model.loss import ModelWithLoss
from codsworth.model.pretrained import Pretrained, obstacle_to_masking
from codsworth.model.shards import is_sharded

Scored = tuple[int, int, float, bool]  # an item, a choice, its log-likelihood, and whether it is the greedy one
_warn_once = cache(logger.warning)  # Training scores the same tasks again and again.


@dataclass
class Request:
    """One sequence of a batch: a context, and the choices that follow it."""

    item: int
    context: list[int]
    choices: dict[int, list[int]]  # by their index in the item

    def __len__(self) -> int:
        return len(self.context) + sum(len(tokens) - 1 for tokens in self.choices.values())


@dataclass
class Scorer:
    loaded: LoadedModel
    objective: ModelWithLoss
    tokenizer: Tokenizer
    batch_tokens: int

    def run(self, tasks: Tasks, world: World, scheduler: bool) -> dict[str, dict[str, float]]:
        """Each task's summary. Every rank must call this, and rank 0 gives the tasks."""
        scores = self.score(tasks, world, scheduler)
        return world.broadcast({name: summarize(tasks[name], scores[name]) for name in scores})

    def score(self, tasks: Tasks, world: World, scheduler: bool) -> dict[str, list[list[tuple[float, bool]]]]:
        """On rank 0: for each choice of each item, its log-likelihood and whether it is the greedy continuation."""

        def work(name: str, batch: list[Request]) -> list[Scored]:
            return [] if signals.received else self._score(batch)

        feed = ((name, self._batches(name, items)) for name, items in tasks.items())
        if is_sharded(self.objective):  # Its ranks move in lockstep, so none is free for more work before another.
            results = []
            for name, batches in world.on_main(lambda: list(feed)):
                with in_lockstep(self.objective, world):
                    own = [work(name, batch) for batch in batches[world.rank :: world.world_size]]
                results.append(Result(name, "done", list(itertools.chain(*world.gather(own)))))
        else:
            results = world.dispatch(work, feed, main_works=not scheduler)
        signals.stop_if_agreed(world, "Evaluation")
        scores = {}
        for result in results if world.is_main else ():
            if result.value is None:
                raise CodsworthError(f"The task {result.id} failed on {result.error}")
            table = scores[result.id] = [[(0.0, True)] * len(item.choices) for item in tasks[result.id]]
            # Sorted, so that a long choice's windows are summed in one order on any number of ranks.
            for item, choice, score, greedy in sorted(itertools.chain(*result.value)):
                total, all_greedy = table[item][choice]
                table[item][choice] = total + score, all_greedy and greedy
        return scores

    def _batches(self, name: str, items: list[Item]) -> list[list[Request]]:
        """Sequences of like length, longest first. They don't depend on the ranks, and so neither do the scores."""
        batches: list[list[Request]] = []
        for request in sorted(self._requests(name, items), key=len, reverse=True):
            if not batches or (len(batches[-1]) + 1) * len(batches[-1][0]) > self.batch_tokens:
                batches.append([])
            batches[-1].append(request)
        return batches

    def _requests(self, name: str, items: list[Item]) -> Iterator[Request]:
        window = self.loaded.context
        sharing = self._shares_context()
        encode = self.tokenizer.encode_prompts
        contexts = encode([item.context.rstrip() for item in items])
        if items[0].shots and (cut := sum(len(context) > window for context in contexts)):
            _warn_once(
                f"{cut:,} of the {len(items):,} prompts of {name} are longer than the model's context of {window:,}, "
                f"and lose their first examples. A lower eval.shots than {items[0].shots} would fit better."
            )
        # Context and choice are tokenized together and then split, so that trailing spaces go with the choice.
        joined = iter(encode([f"{item.context} {text}" for item in items for text in item.choices]))
        for index, (item, context) in enumerate(zip(items, contexts)):
            choices = {number: ids for number in range(len(item.choices)) if (ids := next(joined)[len(context) :])}
            together = Request(index, context or [self.tokenizer.end_id], choices)
            if sharing and choices and len(together) <= window:
                yield together
                continue
            for number, ids in choices.items():
                # The context is cut from the left. A choice longer than the window is scored a window at a time.
                for start in range(0, len(ids), window):
                    targets = ids[start : start + window]
                    yield Request(
                        index, (together.context + ids[:start])[len(targets) - window - 1 :], {number: targets}
                    )

    def _shares_context(self) -> bool:
        """Only for a model that obeys the mask and the positions, and has no mask of its own for ours to replace."""
        model = self.loaded.model
        if not isinstance(model, Pretrained) or is_sharded(model):  # The trial is on one rank.
            return self.loaded.is_qwen3
        with torch.autocast(device_of(model).type, enabled=False):
            return not obstacle_to_masking(model, self.loaded.context)

    @torch.no_grad()
    def _score(self, batch: list[Request]) -> list[Scored]:
        seq_len = max(map(len, batch))
        device = device_of(self.objective)
        # A token's branch is 0 in the context, and otherwise tells its choice from the others.
        inputs, positions, branches = np.zeros((3, len(batch), seq_len), np.int64)
        predicting: list[int] = []  # for each target, its place in the flattened batch
        targets: list[int] = []
        choices = []  # an item, a choice, and where its targets begin
        for index, request in enumerate(batch):
            stop = shared = len(request.context)
            inputs[index, :stop] = request.context
            positions[index, :stop] = range(stop)
            for branch, (number, ids) in enumerate(request.choices.items(), 1):
                start = stop
                stop = stop + len(ids) - 1
                inputs[index, start:stop] = ids[:-1]
                branches[index, start:stop] = branch
                positions[index, start:stop] = range(shared, shared + stop - start)
                predicting += [index * seq_len + place for place in (shared - 1, *range(start, stop))]
                choices.append((request.item, number, len(targets)))
                targets += ids
        arrays = [inputs, predicting, targets]
        if branches.max() > 1:
            visible = (branches[:, None, :] == 0) | (branches[:, None, :] == branches[:, :, None])
            arrays += [positions, (visible & np.tri(seq_len, dtype=bool))[:, None]]  # (batch, 1, query, key)
        log_probs, greedy = self.objective.score(*(torch.as_tensor(array, device=device) for array in arrays))
        items, numbers, starts = zip(*choices)
        sums = np.add.reduceat(log_probs.cpu().double().numpy(), starts).tolist()
        return list(zip(items, numbers, sums, np.logical_and.reduceat(greedy.cpu().numpy(), starts).tolist()))
