"""The log-likelihood of each choice of each item, for tasks of every form.

An item's choices lie side by side in one sequence, after one copy of what they begin with, and a mask keeps them from
seeing each other. The head runs only where there is something to predict.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from loguru import logger

from codsworth.config.schema import EvalConfig
from codsworth.console import progress
from codsworth.data.tokenizer import Tokenizer
from codsworth.distributed import signals
from codsworth.distributed.world import World
from codsworth.errors import CodsworthError, UserError, some
from codsworth.evaluation import core
from codsworth.evaluation.lockstep import in_lockstep
from codsworth.evaluation.rules import Choice, common_length, encode, judge, summarize
from codsworth.evaluation.tasks import CORE, Task, Tasks
from codsworth.files import Json, replacing
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import device_of
from codsworth.model.loss import ModelWithLoss
from codsworth.model.pretrained import Pretrained, obstacle_to_masking
from codsworth.model.shards import is_sharded

CHUNK = 32  # A rank tokenizes this many characters at a time, for each token of a batch.

_warn_once = cache(logger.warning)  # Training scores the same tasks again and again.


@dataclass
class Request:
    """One sequence of a batch."""

    shared: int  # tokens that its branches begin with
    branches: list[tuple[Choice, Choice]]  # each choice, and that stretch of it which the model sees here

    def __len__(self) -> int:
        return self.shared + sum(len(seen.ids) - self.shared - 1 for _, seen in self.branches)


def check_context(tasks: Tasks, tokenizer: Tokenizer, context: int) -> None:
    """By nanochat's rules a prompt may be cropped, but what is scored must fit, with one token before it."""
    for name, task in tasks.items():
        long = (item for item in task.items if item.form and len(max(item.texts(), key=len).encode()) > context - 3)
        choices = (one for item in long for one in encode(item, item.context, item.texts(), tokenizer))
        if (needed := 1 + max((one.scored for one in choices), default=0)) > context:
            raise UserError(
                f"An answer of {name} needs a context of {needed:,} tokens, and the model has {context:,}. Leave that "
                "task out, or train with a longer train.seq_len."
            )


@dataclass
class Scorer:
    loaded: LoadedModel
    objective: ModelWithLoss
    tokenizer: Tokenizer
    batch_tokens: int

    def run(self, tasks: Tasks, world: World, settings: EvalConfig, step: int = 0) -> dict[str, Json]:
        """Each task's summary, and CORE if all of it is among them. `step` is the model's. All ranks call this."""
        results = {name: self.score(name, task, world, settings.scheduler) for name, task in tasks.items()}
        return world.on_main(self._report, tasks, results, settings, step)

    def score(self, name: str, task: Task, world: World, scheduler: bool = False) -> list[Json]:
        """On rank 0, each item's result. The chunks don't depend on the ranks, and so neither do the scores."""
        sizes = [len(max(task.prompt(index)[1], key=len)) for index in range(len(task.items))]
        chunks = list(enumerate(_grouped(sizes, CHUNK * self.batch_tokens)))

        def work(_: str, chunk: tuple[int, list[int]]) -> dict[int, Json]:
            advance(chunk[0])
            return self._judge(task, chunk[1])

        with progress(name, len(chunks)) as advance:
            if is_sharded(self.objective):  # Its ranks move in lockstep, so none is free for more before another.
                with in_lockstep(self.objective, world):
                    own = [work(name, chunk) for chunk in chunks[world.rank :: world.world_size]]
                done = list(itertools.chain(*world.gather(own)))
            else:
                done = []
                for result in world.dispatch(work, [(name, chunks)], main_works=not scheduler):
                    if result.value is None:
                        raise CodsworthError(f"The task {name} failed on {result.error}")
                    done = result.value
        signals.stop_if_agreed(world, "Evaluation")
        return [result for _, result in sorted(pair for chunk in done for pair in chunk.items())]

    def _report(self, tasks: Tasks, results: dict[str, list[Json]], settings: EvalConfig, step: int) -> dict[str, Json]:
        summaries = {}
        for name, task in tasks.items():
            is_lambada = task.items[0].answer is None and not task.items[0].form
            summaries[name] = summarize(results[name], is_lambada) | ({"shots": task.shots} if task.shots else {})
            summaries[name]["items_hash"] = task.items_hash
            if task.first_steps:
                for result, first in zip(results[name], task.first_steps):
                    result["first_step"] = first if first is not None and first <= step else None
                clean = summarize([one for one in results[name] if one["first_step"] is None], is_lambada)
                summaries[name]["seen"] = len(task.items) - clean.pop("n")
                summaries[name] |= {f"clean_{score}": x for score, x in clean.items()}
        if sum(task.counts_for_core for task in tasks.values()) == len(core.SUITE):
            summaries[CORE] = core.total(summaries)
        if cropped := [name for name in tasks for result in results[name] if result["cropped"]]:
            _warn_once(
                f"{len(cropped):,} prompts of {some(sorted(set(cropped)))} are longer than the model's context of "
                f"{self.loaded.context:,}, and lose their first examples or words. A longer context, or where it "
                "applies a lower eval.shots, would fit better."
            )
        if settings.items and tasks:
            with replacing(Path(settings.items).expanduser()) as file:
                for name in tasks:
                    for result in sorted(results[name], key=lambda result: result["line"]):
                        file.write(json.dumps({"task": name} | result).encode() + b"\n")
        return summaries

    def _judge(self, task: Task, indices: list[int]) -> dict[int, Json]:
        if signals.received:
            return {}
        # The tokens that one pass reaches. lm-eval lets the last target lie beyond the context, and nanochat does not.
        room = self.loaded.context + (not task.items[0].form)
        encoded = {index: encode(task.items[index], *task.prompt(index), self.tokenizer) for index in indices}
        requests = list(self._requests(encoded.values(), room))
        totals: dict[Choice, float] = defaultdict(float)
        missed = set()
        for batch in _grouped(list(map(len, requests)), self.batch_tokens):
            for choice, log_likelihood, is_greedy in self._score([requests[index] for index in batch]):
                totals[choice] += log_likelihood
                if not is_greedy:
                    missed.add(choice)
        return {
            index: judge(task.items[index], choices, [totals[one] for one in choices], choices[0] not in missed)
            | {"cropped": any(len(one.ids) > room for one in choices)}
            for index, choices in encoded.items()
        }

    def _requests(self, items: Iterable[list[Choice]], room: int) -> Iterator[Request]:
        """A choice that comes twice is scored once, so that the two tie exactly."""
        taken: set[Choice] = set()
        for choices in items:
            # A text is cropped from the left. One with more to score than fits is taken a window at a time.
            by_crop = defaultdict(list)
            for choice in (one for one in choices if one not in taken):
                taken.add(choice)
                for start in range(len(choice.ids) - choice.scored, len(choice.ids), room - 1):
                    stop = min(start + room - 1, len(choice.ids))
                    crop = max(0, stop - room)
                    by_crop[crop].append((choice, Choice(choice.ids[crop:stop], stop - start)))
            for branches in by_crop.values():
                unscored = [seen.ids[: len(seen.ids) - seen.scored] for _, seen in branches]
                request = Request(shared := common_length(unscored), [])
                for choice, seen in branches:
                    own = len(seen.ids) - shared - 1
                    needs_mask = own and len(request) > shared
                    if len(request) + own > self.loaded.context or (needs_mask and not self._follows_mask):
                        yield request
                        request = Request(shared, [])
                    request.branches.append((choice, seen))
                yield request

    @cached_property
    def _follows_mask(self) -> bool:
        """Whether the model obeys the mask and the positions, and has no mask of its own for ours to replace."""
        model = self.loaded.model
        if not isinstance(model, Pretrained) or is_sharded(model):  # The trial is on one rank.
            return self.loaded.is_qwen3
        with torch.autocast(device_of(model).type, enabled=False):
            return not obstacle_to_masking(model, self.loaded.context)

    @torch.no_grad()
    def _score(self, batch: list[Request]) -> Iterable[tuple[Choice, float, bool]]:
        """For each branch: its choice, its log-likelihood, and whether it is the greedy continuation."""
        seq_len = max(map(len, batch))
        device = device_of(self.objective)
        # A token's branch is 0 where it is shared, and otherwise tells its choice from the others.
        inputs, positions, branches = np.zeros((3, len(batch), seq_len), np.int64)
        predicting: list[int] = []  # for each target, its place in the flattened batch
        targets: list[int] = []
        choices = []  # each with where its targets begin
        for index, request in enumerate(batch):
            stop = shared = request.shared
            positions[index, :shared] = range(shared)
            for choice, (ids, scored) in request.branches:
                start = stop
                stop = start + len(ids) - shared - 1
                inputs[index, :shared] = ids[:shared]
                inputs[index, start:stop] = ids[shared:-1]
                branches[index, start:stop] = branches[index].max() + 1
                positions[index, start:stop] = range(shared, len(ids) - 1)
                predicting += [index * seq_len + place for place in (shared - 1, *range(start, stop))[-scored:]]
                choices.append((choice, len(targets)))
                targets += ids[-scored:]
        arrays = [inputs, predicting, targets]
        if branches.max() > 1:
            visible = (branches[:, None, :] == 0) | (branches[:, None, :] == branches[:, :, None])
            arrays += [positions, (visible & np.tri(seq_len, dtype=bool))[:, None]]  # (batch, 1, query, key)
        log_probs, greedy = self.objective.score(*(torch.as_tensor(array, device=device) for array in arrays))
        scored_choices, starts = zip(*choices)
        sums = np.add.reduceat(log_probs.cpu().double().numpy(), starts).tolist()
        return zip(scored_choices, sums, np.logical_and.reduceat(greedy.cpu().numpy(), starts).tolist())


def _grouped(sizes: list[int], most: int) -> list[list[int]]:
    """Their indices, largest first, in groups that come to `most` when padded, or else hold just one."""
    groups: list[list[int]] = []
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if not groups or (len(groups[-1]) + 1) * sizes[groups[-1][0]] > most:
            groups.append([])
        groups[-1].append(index)
    return groups
