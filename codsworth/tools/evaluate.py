"""`codsworth eval`: score one model, or each checkpoint of a run."""

import time
from collections.abc import Callable, Iterator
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
from codsworth.config.keys import changed
from codsworth.config.schema import Config, DataConfig, EvalConfig
from codsworth.console import table
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.distributed import signals
from codsworth.distributed.world import World, init_distributed
from codsworth.errors import UserError
from codsworth.evaluation.standalone import Scores, Text, score_model, validation_text
from codsworth.evaluation.tasks import TASKS, VALIDATION, Item, load_tasks
from codsworth.files import digest, write_json
from codsworth.model import storage
from codsworth.model.creation import LoadedModel
from codsworth.tuning import memory

T = TypeVar("T")
ABANDONED_SECONDS = 30  # A watched run that no job has worked on for this long, and none is queued for, has ended.


def evaluate(config: Config) -> None:
    memory.steady_allocator()
    with init_distributed(config.dist, Path("runs")) as world, requeue.on_interruption(world, config.cluster):
        name = world.on_main(lambda: model_to_score(config.eval))
        run = RunDir(Path(name).expanduser())
        is_run = world.on_main(lambda: run.exists() or (config.eval.watch and not (run / "config.json").exists()))
        if not config.eval.tasks:
            config = changed(config, eval={"tasks": _default_tasks(config, is_run or bool(run_of(name)))})
        tasks = world.on_main(lambda: load_tasks(config.eval))
        if is_run:
            scores = _score_run(run, config, tasks, world)
        else:
            path = world.on_main(lambda: checkpoints.locate(name))
            text = _text(path, config, world)
            scores = score_model(*_load(path, config), text, tasks, config, world)
            if world.is_main:
                _show(name, scores, config.data)
        if world.is_main and config.eval.output:
            (output := Path(config.eval.output)).parent.mkdir(parents=True, exist_ok=True)
            write_json(output, scores)


def model_to_score(settings: EvalConfig) -> str:
    """Checked before any task is downloaded or any job is queued. A watched run may be yet to begin."""
    if not settings.model:
        raise UserError("Say what to score: eval.model=CHECKPOINT, a run folder or a hub name.")
    if not settings.watch:
        folder = hub.model_folder(settings.model, "tokenizer")
        if not (RunDir(folder).exists() or (folder / "config.json").exists()):
            raise hub.no_model_in(settings.model)
    return settings.model


def _default_tasks(config: Config, has_run: bool) -> tuple[str, ...]:
    if folder := config.eval.data_dir:
        return tuple([task for task in TASKS if Path(folder, f"{task}.jsonl").exists()] or TASKS)
    return (VALIDATION,) if has_run or config.data.source or config.data.val_source or config.data.dir else tuple(TASKS)


def _score_run(run: RunDir, config: Config, tasks: dict[str, list[Item]], world: World) -> Scores:
    """Each checkpoint once: scores are cached in the run folder, by a hash of all they depend on. Returns the last."""
    upcoming, scores, text = _checkpoint_steps(run, config.eval.watch, world), None, None
    try:
        while (step := world.on_main(lambda: next(upcoming, None))) is not None:
            path = checkpoints.path_of(run.checkpoints, step)
            cached = world.on_main(
                lambda: {r.get("asked"): r.get("scores", {}) for r in iter_metrics(run / EVALUATIONS)}
            )
            if not (state := _unless_deleted(path, partial(checkpoints.read_state, path, lambda file: False), world)):
                continue
            if not text or run.config().train.stages:  # Only a stage changes it from one checkpoint to the next.
                text = _text(str(path), config, world)
            weights = {name: sha for name, sha in state["files"].items() if not name.startswith(checkpoints.OPTIMIZER)}
            key = world.broadcast(
                digest([step, weights, text and text.identity(), repr(tasks), config.train.precision])
            )
            if not cached.get(key):
                if not (loaded := _unless_deleted(path, partial(_load, str(path), config, world.is_main), world)):
                    continue
                cached[key] = score_model(*loaded, text, tasks, config, world)
                del loaded  # before the next one is loaded
                if world.is_main:
                    _cache(run, {"step": step, "asked": key, "scores": cached[key]})
            scores = cached[key]
            if world.is_main:
                _show(str(path), scores, config.data)
        if signals.agreed(world):
            raise signals.Interrupted("Evaluation stopped on a signal.")
    except signals.Interrupted as stop:  # The count of scores shows whether a requeued job makes progress.
        raise signals.Interrupted(str(stop), run / "logs", len(read_metrics(run / EVALUATIONS))) from None
    if scores is None:
        raise UserError(f"The run {run.path} has no checkpoint. Wait for its first save, or set eval.watch=true.")
    if config.eval.watch:
        logger.info(f"The run {run.path} has ended, and so does this watch.")
    return scores


def _checkpoint_steps(run: RunDir, watch: bool, world: World) -> Iterator[int]:
    seen: set[int] = set()
    alive_at, pulse = time.monotonic(), None
    if not run.exists():
        logger.info(f"Waiting for a run to begin in {run.path}.")
    while not signals.received:
        world.progress()
        before, pulse = pulse, run.pulse()
        abandoned = time.monotonic() - alive_at > ABANDONED_SECONDS
        if pulse != before or not run.exists() or (abandoned and run.awaits_slurm()):
            alive_at, abandoned = time.monotonic(), False
        ended = not watch or run.is_finished() or abandoned  # Asked first, so that the last checkpoint is not missed.
        if new := set(checkpoints.steps_in(run.checkpoints)) - seen:
            seen.add(min(new))
            yield min(new)
        elif ended:
            return
        else:
            time.sleep(0.5)


def _load(name: str, config: Config, verify: bool = False) -> tuple[LoadedModel, Tokenizer]:
    if verify:
        checkpoints.locate(name)
    return storage.load(name, config.model.trust_remote_code), load_tokenizer(name)


def _text(name: str, config: Config, world: World) -> Text | None:
    return validation_text(name, config, world) if VALIDATION in config.eval.tasks else None


def _unless_deleted(checkpoint: Path, read: Callable[[], T], world: World) -> T | None:
    """None on every rank, if a live run deleted its checkpoint before they had all read it."""
    found = None
    try:
        found = read()
    except Exception:
        if checkpoint.exists():
            raise
    if all(world.gather(found is not None)):
        return found
    logger.warning(f"Skipping {checkpoint}, which retention has deleted.")
    return None


def _cache(run: RunDir, entry: dict[str, object]) -> None:
    try:
        append_metrics(run / EVALUATIONS, entry)
    except OSError as error:
        logger.warning(f"These scores cannot be kept in {run.path}: {error.strerror}.")


def _show(name: str, scores: Scores, data: DataConfig) -> None:
    rows = [("task", "n", "metric", "value", "stderr")]
    for task, summary in scores.items():
        label = f"{task}, {summary['shots']}-shot" if "shots" in summary else task
        shown = {metric: f"{x:.4f}" if x < 1e6 else f"{x:.4e}" for metric, x in summary.items()}
        for metric in shown:
            if metric not in ("n", "shots", "coverage") and not metric.endswith("_stderr"):
                rows.append((label, f"{summary['n']:,}", metric, shown[metric], shown.get(f"{metric}_stderr", "")))
    coverage = f"{_describe_coverage(scores[VALIDATION], data)}\n" if VALIDATION in scores else ""
    print(f"{name}\n{table(rows)}\n{coverage}", flush=True)


def _describe_coverage(summary: dict[str, float], data: DataConfig) -> str:
    """How much of the text was scored, and how to score the rest."""
    fraction = summary["coverage"]
    scored = f"Scored {summary['n']:,} tokens: {'all' if fraction == 1 else f'{min(100 * fraction, 99.9):.3g}%'} of"
    if data.source and not data.val_source:
        return (
            f"{scored} the held-out part of {data.source}. "
            "For the whole text, give it as data.val_source instead, with eval.max_tokens=all."
        )
    advice = "" if fraction == 1 else " For all of it, set eval.max_tokens=all."
    return f"{scored} {data.val_source or 'the validation split'}.{advice}"
