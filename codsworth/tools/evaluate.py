"""`codsworth eval`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from loguru import logger

from codsworth import hub
from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.ancestry import run_of
from codsworth.checkpoint.metrics import EVALUATIONS, append_metrics, iter_metrics, read_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.cluster import requeue
from codsworth.config.schema import Config, DataConfig, EvalConfig
from codsworth.console import table
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.distributed import signals
from codsworth.distributed.session import init_distributed
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.evaluation.standalone import Scores, Text, score_model, validation_text
from codsworth.evaluation.tasks import TASKS, VALIDATION, Item, load_tasks
from codsworth.files import digest, write_json
from codsworth.model import storage
from codsworth.model.creation import LoadedModel
from codsworth.tuning import memory

T = TypeVar("T")
VALIDATION_FIGURES = 2  # Their version. Scores that were kept without perplexity and coverage are made again.
ABANDONED_SECONDS = 30  # A watched run that no job has worked on for this long, and none is queued for, has ended.


def evaluate(config: Config) -> None:
    memory.steady_allocator()
    with init_distributed(config.dist, Path("runs")) as world, requeue.on_interruption(world, config.cluster):
        name = world.on_main(lambda: model_to_score(config.eval))
        config, run = replace(config, eval=_with_default_tasks(config, name)), RunDir(Path(name).expanduser())
        tasks = world.on_main(lambda: load_tasks(config.eval))
        if world.on_main(lambda: run.exists() or (config.eval.watch and not (run / "config.json").exists())):
            scores = _score_run(run, config, tasks, world)
        else:
            path = world.on_main(lambda: checkpoints.locate(name))
            scores = _score(path, _text(path, config, world), config, tasks, world)
            _show(name, scores, config, world)
        if world.is_main and config.eval.output:
            Path(config.eval.output).parent.mkdir(parents=True, exist_ok=True)
            write_json(Path(config.eval.output), scores)


def model_to_score(settings: EvalConfig) -> str:
    """Checked before any task is downloaded or any job is queued. A watched run may be yet to begin."""
    if not settings.model:
        raise UserError("Say what to score: eval.model=CHECKPOINT, a run folder or a hub name.")
    if not settings.watch:
        folder = hub.model_folder(settings.model, "tokenizer")
        if not (RunDir(folder).exists() or (folder / "config.json").exists()):
            raise hub.no_model_in(settings.model)
    return settings.model


def _with_default_tasks(config: Config, name: str) -> EvalConfig:
    settings = config.eval
    if settings.tasks:
        return settings
    if settings.data_dir:
        return replace(
            settings,
            tasks=tuple(task for task in TASKS if Path(settings.data_dir, f"{task}.jsonl").exists()) or tuple(TASKS),
        )
    has_text = (
        config.data.source
        or config.data.val_source
        or config.data.dir
        or settings.watch
        or run_of(name)
        or RunDir(Path(name)).exists()
    )
    return replace(settings, tasks=(VALIDATION,) if has_text else tuple(TASKS))


def _score_run(run: RunDir, config: Config, tasks: dict[str, list[Item]], world: World) -> Scores:
    """Each checkpoint once: scores are kept in the run folder, under a hash of all they depend on. Returns the last."""
    upcoming, scores, text = _checkpoint_steps(run, config.eval.watch), None, None
    while (step := world.on_main(lambda: next(upcoming, None))) is not None:
        path = checkpoints.path_of(run.checkpoints, step)
        kept = world.on_main(lambda: {r.get("asked"): r.get("scores") for r in iter_metrics(run / EVALUATIONS)})
        try:
            read_state = partial(checkpoints.read_state, path, verify=lambda file: False)
            files = _unless_vanished(str(path), read_state, world)["files"]
            if not text or run.config().train.stages:  # Only a stage changes it from one checkpoint to the next.
                text = _text(str(path), config, world)
            model = {name: checksum for name, checksum in files.items() if not name.startswith(checkpoints.OPTIMIZER)}
            validation = text and [*text.identity(), VALIDATION_FIGURES]
            asked = world.broadcast(digest([step, model, validation, repr(tasks), config.train.precision]))
            scores = kept.get(asked) or _score(str(path), text, config, tasks, world)
        except _Vanished:
            logger.warning(f"Skipping {path}, which retention has deleted.")
            continue
        except signals.Interrupted as stop:
            raise signals.Interrupted(str(stop), run / "logs", len(kept)) from None
        _show(str(path), scores, config, world)
        if world.is_main and asked not in kept:
            try:
                append_metrics(run / EVALUATIONS, {"step": step, "asked": asked, "scores": scores})
            except OSError as error:
                logger.warning(f"These scores cannot be kept in {run.path}: {error.strerror}.")
    if signals.agreed(world):
        raise signals.Interrupted("Evaluation stopped on a signal.", run / "logs", len(read_metrics(run / EVALUATIONS)))
    if scores is None:
        raise UserError(f"The run {run.path} has no checkpoint. Wait for its first save, or set eval.watch=true.")
    if config.eval.watch:
        logger.info(f"The run {run.path} has ended, and so does this watch.")
    return scores


def _checkpoint_steps(run: RunDir, watch: bool) -> Iterator[int]:
    seen: set[int] = set()
    alive_at, pulse = time.monotonic(), None
    if not run.exists():
        logger.info(f"Waiting for a run to begin in {run.path}.")
    while not signals.received:
        before, pulse = pulse, run.pulse()
        abandoned = time.monotonic() - alive_at > ABANDONED_SECONDS
        if pulse != before or not run.exists() or (abandoned and run.awaits_slurm()):
            alive_at, abandoned = time.monotonic(), False
        ended = not watch or run.is_finished() or abandoned
        if new := set(checkpoints.steps_in(run.checkpoints)) - seen:
            seen.add(min(new))
            yield min(new)
        elif ended:
            return
        else:
            time.sleep(0.5)


class _Vanished(Exception):
    """Retention deleted a live run's checkpoint before it could be scored."""


def _score(name: str, text: Text | None, config: Config, tasks: dict[str, list[Item]], world: World) -> Scores:
    def load() -> tuple[LoadedModel, Tokenizer]:
        if world.is_main:
            checkpoints.locate(name)  # checks its files
        return storage.load(name, config.model.trust_remote_code), load_tokenizer(name)

    return score_model(*_unless_vanished(name, load, world), text, tasks, config, world)


def _text(name: str, config: Config, world: World) -> Text | None:
    return validation_text(name, config, world) if VALIDATION in config.eval.tasks else None


def _unless_vanished(name: str, read: Callable[[], T], world: World) -> T:
    try:
        found = [read()]
    except Exception:
        if not run_of(name) or Path(name).exists():
            raise
        found = []
    if not all(world.gather(bool(found))):
        raise _Vanished
    return found[0]


def _show(name: str, scores: Scores, config: Config, world: World) -> None:
    rows = [("task", "n", "metric", "value", "stderr")]
    for task, summary in scores.items():
        label = f"{task}, {summary['shots']}-shot" if "shots" in summary else task
        for metric, value in summary.items():
            if metric not in ("n", "shots", "coverage") and not metric.endswith("_stderr"):
                error = summary.get(f"{metric}_stderr")
                rows.append(
                    (label, f"{summary['n']:,}", metric, _figure(value), "" if error is None else f"{error:.4f}")
                )
    extent = [_extent(scores[VALIDATION], config.data)] if VALIDATION in scores else []
    if world.is_main:
        print("\n".join([name, table(rows), *extent, ""]), flush=True)


def _figure(value: float) -> str:
    return f"{value:.4f}" if value < 1e6 else f"{value:.4e}"


def _extent(summary: dict[str, float], data: DataConfig) -> str:
    """How much of the text was scored, and how to score the rest."""
    share, is_held_out = summary["coverage"], data.source and not data.val_source
    amount = "all" if share == 1 else f"{min(100 * share, 99.9):.3g}%"
    text = data.val_source or (f"the held-out part of {data.source}" if is_held_out else "the validation split")
    said = f"Scored {summary['n']:,} tokens: {amount} of {text}."
    if is_held_out:
        return f"{said} For the whole text, give it as data.val_source instead, with eval.max_tokens=all."
    return said if share == 1 else f"{said} For all of it, set eval.max_tokens=all."
