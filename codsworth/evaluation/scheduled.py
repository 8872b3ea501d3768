"""Evaluation during training."""

from collections.abc import Mapping
from dataclasses import replace

from loguru import logger

from codsworth.config.schema import Config
from codsworth.config.stages import Stage, stage_at
from codsworth.console import describe_scores
from codsworth.data.corpus import Corpus
from codsworth.data.tokenizer import load_tokenizer
from codsworth.distributed.world import World
from codsworth.evaluation.lockstep import in_lockstep
from codsworth.evaluation.sampling import generate
from codsworth.evaluation.scoring import Scorer
from codsworth.evaluation.tasks import Item
from codsworth.evaluation.validation import Validation
from codsworth.model.checks import evaluating
from codsworth.model.creation import LoadedModel
from codsworth.model.loss import ModelWithLoss
from codsworth.model.mode import ComputeMode
from codsworth.model.shards import is_sharded


class Evaluation:
    """It takes batches no larger than training's, so that it fits wherever training does."""

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        tasks: dict[str, list[Item]],
        loaded: LoadedModel,
        objective: ModelWithLoss,
        mode: ComputeMode,
        micro_batches: Mapping[Stage, int],
        conventions: int,
        world: World,
    ) -> None:
        self._settings, self._last, self._tasks = config.eval, config.train.steps, tasks
        self._loaded, self._objective, self._mode, self._world = loaded, objective, mode, world
        self._config, self._micro_batches = config, micro_batches
        stage, rows = next(iter(micro_batches.items()))
        self._validation = Validation(
            corpus, config.data, stage.weights, stage.seq_len, config.eval.max_tokens, rows, conventions
        )
        if conventions == 1 and self._validation.coverage < 1:
            logger.warning(
                "This run began under a version that scored only the start of the validation split, and goes on so. "
                "For a score of all of it, run `codsworth eval` with a larger eval.max_tokens."
            )
        # A pretrained model's own tokenizer may add a start token, which the store's copy never does.
        original = config.model.name if loaded.is_pretrained else None
        self._tokenizer = load_tokenizer(original) if original else corpus.tokenizer
        if corpus.tokenizer.size > self._tokenizer.size:  # This run has added a chat template's tokens.
            self._tokenizer = corpus.tokenizer
        self._samples: list[str] = []

    def due(self, step: int) -> bool:
        every = self._settings.every
        return self._tasks_due(step) or self._is_turn(step, every) or (step == 1 and every > 0)

    def run(self, step: int) -> dict[str, float]:
        scores = self._validate(step)
        if self._tasks_due(step):
            tokens = self._validation.batch_rows * self._validation.seq_len
            scorer = Scorer(self._loaded, self._objective, self._tokenizer, tokens)
            with evaluating(self._objective), self._mode.eagerly(), self._mode.autocast():
                tasks = scorer.run(self._tasks, self._world, self._settings.scheduler)
            scores |= {f"{task}/{name}": x for task, summary in tasks.items() for name, x in summary.items()}
        return scores

    def run_before(self, step: int) -> dict[str, float]:
        """For that step's record, since the metrics have no line but a step's."""
        scores = self._validate(step)
        logger.info(f"step {step - 1}  {describe_scores(scores)}")
        return {f"before/{name}": x for name, x in scores.items()}

    def _validate(self, step: int) -> dict[str, float]:
        """At the context and the weights of the step's stage."""
        stage = stage_at(self._config, step)
        rows = self._micro_batches[stage]
        wanted = replace(self._validation, weights=stage.weights, seq_len=stage.seq_len, batch_rows=rows)
        if wanted != self._validation:  # Otherwise its sample has been drawn already.
            self._validation = wanted
        with evaluating(self._objective):
            scores = self._validation.run(self._objective, self._mode, self._world)
        del scores["n"]
        return scores

    def draw_samples(self) -> None:
        """Continuations of the validation text's first words. Every rank must call this, and rank 0 gets them."""
        count, tokens = (1, 16) if is_sharded(self._objective) else (2, 48)  # Sharded, each token gathers the model.
        first_ids = self._validation.corpus.val[0].read(0, min(8, self._validation.seq_len))
        opening = self._tokenizer.decode(first_ids)
        with evaluating(self._objective), self._mode.eagerly(), in_lockstep(self._objective, self._world):
            if self._world.is_main:
                pieces = [generate(self._loaded, self._tokenizer, opening, tokens, seed=n) for n in range(count)]
                self._samples = [opening + "".join(one) for one in pieces]

    def samples(self) -> list[str]:
        return self._samples

    def _tasks_due(self, step: int) -> bool:
        every = self._settings.every if self._settings.tasks_every is None else self._settings.tasks_every
        return bool(self._settings.tasks) and self._is_turn(step, every)

    def _is_turn(self, step: int, every: int) -> bool:
        return step == self._last or (every > 0 and step % every == 0)
