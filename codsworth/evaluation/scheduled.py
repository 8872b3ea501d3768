"""Evaluation during training."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from codsworth.cluster.world import World
from codsworth.config.schema import Config
from codsworth.data.corpus import Corpus
from codsworth.data.tokenizer import load_tokenizer
from codsworth.evaluation.scoring import Scorer
from codsworth.evaluation.tasks import Item
from codsworth.evaluation.validation import Validation
from codsworth.model.loss import Objective
from codsworth.model.storage import Loaded


class Evaluation:
    """It takes batches no larger than training's, so that it fits wherever training does."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        tasks: dict[str, list[Item]],
        loaded: Loaded,
        objective: Objective,
        autocast: Callable[[], AbstractContextManager[Any]],
        micro_batch: int,
        world: World,
    ) -> None:
        self._settings, self._last, self._tasks = config.eval, config.train.steps, tasks
        self._objective, self._autocast, self._world = objective, autocast, world
        data, seq_len = config.data, config.train.seq_len
        self._validation = Validation(
            corpus, seq_len, data.packing, data.mask_documents, config.eval.max_tokens, micro_batch
        )
        # A pretrained model's own tokenizer may add a start token, which the store's copy never does.
        self.tokenizer = load_tokenizer(config.model.name) if config.model.name else corpus.tokenizer
        self._scorer = Scorer(loaded, objective, self.tokenizer, micro_batch * seq_len)

    def due(self, step: int) -> bool:
        return (
            self._tasks_due(step)
            or self._is_turn(step, self._settings.every)
            or (step == 1 and self._settings.every > 0)
        )

    def run(self, step: int) -> dict[str, float]:
        self._objective.eval()
        try:
            with self._autocast():
                scores = self._validation.run(self._objective, self._world)
                tasks = (
                    self._scorer.run(self._tasks, self._world, self._settings.scheduler)
                    if self._tasks_due(step)
                    else {}
                )
        finally:
            self._objective.train()
        scores |= {f"{task}/{name}": value for task, summary in tasks.items() for name, value in summary.items()}
        return {name: value for name, value in scores.items() if name != "n"}

    def _tasks_due(self, step: int) -> bool:
        every = self._settings.every if self._settings.tasks_every is None else self._settings.tasks_every
        return bool(self._settings.tasks) and self._is_turn(step, every)

    def _is_turn(self, step: int, every: int) -> bool:
        return step == self._last or (every > 0 and step % every == 0)
