"""Evaluation during training. Its batches are no larger than training's, so it fits wherever training does."""

from pathlib import Path

from loguru import logger

from codsworth import bucket
from codsworth.checkpoint.metrics import BEFORE, copy_metrics, describe_scores, last_record
from codsworth.checkpoint.run_dir import RunDir
from codsworth.checkpoint.start import Start
from codsworth.config.schema import Config
from codsworth.config.stages import stage_at
from codsworth.data.corpus import Corpus
from codsworth.data.tokenizer import load_tokenizer
from codsworth.evaluation.lockstep import in_lockstep
from codsworth.evaluation.sampling import Sampling, generate
from codsworth.evaluation.scoring import Scorer, check_context
from codsworth.evaluation.tasks import Tasks
from codsworth.evaluation.validation import Validation
from codsworth.model.checks import evaluating
from codsworth.search.contamination import note_first_steps
from codsworth.training.parallel import DataParallel
from codsworth.tuning.tuner import Plans


class Evaluator:
    """Every rank must call each of its methods. A signal ends any of them with Interrupted."""

    def __init__(self, cfg: Config, corpus: Corpus, tasks: Tasks, model: DataParallel, plans: Plans) -> None:
        self._cfg = cfg
        self._corpus = corpus
        self._tasks = tasks
        self._plans = plans
        self._loaded = model.loaded
        self._module = model.module
        self._mode = model.mode
        self._world = model.world
        self._validations = {
            stage: Validation(
                corpus, cfg.data, stage.weights, stage.seq_len, cfg.eval.max_tokens, tuned.plan.micro_batch
            )
            for stage, tuned in plans.tuned.items()
        }
        # A pretrained model's own tokenizer may add a start token, which the store's copy never does.
        self._tokenizer = load_tokenizer(str(cfg.model.name)) if cfg.model.is_pretrained else corpus.tokenizer
        if corpus.tokenizer.size > self._tokenizer.size:  # This run has added a chat template's tokens.
            self._tokenizer = corpus.tokenizer
        if tasks:
            self._world.on_main(check_context, tasks, self._tokenizer, self._loaded.context)
        self.last_scored = 0  # the step

    def on_start(self, start: Start, metrics: Path) -> dict[str, float]:
        """Redo an evaluation that a signal cut short. Or return the scores of weights that come trained."""
        if self._cfg.eval.contamination:
            note_first_steps(self._tasks, RunDir(bucket.local(bucket.to_url(metrics.parent))), self._world)
        if start.resuming:
            if "val_loss" in self._world.on_main(last_record, metrics):
                self.last_scored = start.step
            elif scores := self.run_if_due(start.step):
                self._world.on_main(lambda: copy_metrics(metrics, metrics, start.step, **scores))
        elif start.checkpoint or self._cfg.model.is_pretrained:
            scores = self._validate(start.step + 1)
            logger.info(f"step {start.step}  {describe_scores(scores)}")
            return {BEFORE + name: score for name, score in scores.items()}  # The metrics have no line but a step's.
        return {}

    def run_if_due(self, step: int) -> dict[str, float]:
        settings = self._cfg.eval
        is_last = step == self._cfg.train.steps
        tasks_every = settings.every if settings.tasks_every is None else settings.tasks_every
        tasks_due = settings.tasks and (is_last or (tasks_every and step % tasks_every == 0))
        if not (is_last or tasks_due or (settings.every and (step == 1 or step % settings.every == 0))):
            return {}
        scores = self._validate(step)
        if tasks_due:
            tokens = self._plans.at(step).plan.micro_batch * stage_at(self._cfg, step).seq_len
            scorer = Scorer(self._loaded, self._module, self._tokenizer, tokens)
            with evaluating(self._module), self._mode.force_eager(), self._mode.autocast():
                tasks = scorer.run(self._tasks, self._world, settings, step)
            scores |= {f"{task}/{name}": score for task, summary in tasks.items() for name, score in summary.items()}
        self.last_scored = step
        return scores

    def generate_samples(self) -> list[str]:
        """Continuations of the validation text's first words, which rank 0 gets."""
        count, tokens = (1, 16) if self._plans.shard > 1 else (2, 48)  # Sharded, each token gathers the model.
        opening = self._tokenizer.decode(self._corpus.val[0].read(0, min(8, self._loaded.context)))
        with evaluating(self._module), self._mode.force_eager(), in_lockstep(self._module, self._world):
            draws = [Sampling(tokens, seed=seed) for seed in range(count) if self._world.is_main]
            return [opening + "".join(generate(self._loaded, self._tokenizer, opening, one)) for one in draws]

    def _validate(self, step: int) -> dict[str, float]:
        """At the sequence length and the mixture of the step's stage."""
        with evaluating(self._module):
            scores = self._validations[stage_at(self._cfg, step)].run(self._module, self._mode, self._world)
        del scores["n"]
        return scores
