"""`codsworth eval`."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from loguru import logger

from codsworth import hub
from codsworth.cluster import memory, requeue, signals
from codsworth.cluster.session import join
from codsworth.cluster.world import World
from codsworth.commands.sample import sample as sample
from codsworth.config.recipe import changed
from codsworth.config.schema import Config, EvalConfig
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.evaluation.scoring import Scorer
from codsworth.evaluation.tasks import TASKS, VALIDATION, Item, load_tasks
from codsworth.evaluation.validation import Validation
from codsworth.files import digest, write_json
from codsworth.model import storage
from codsworth.model.interface import stream_width
from codsworth.model.loss import Objective
from codsworth.model.mode import ComputeMode
from codsworth.run import checkpoints
from codsworth.run.console import table
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import EVALUATIONS, append_metrics, read_metrics
from codsworth.training import conventions

Scores = dict[str, dict[str, float]]
BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}
LOSS_CHUNK = {"cpu": 256, "cuda": 4096}
ABANDONED_SECONDS = 30  # A watched run that no job has worked on for this long, and none is queued for, has ended.


def evaluate(config: Config) -> None:
    memory.steady_allocator()
    with join(config.dist, Path("runs")) as world, requeue.on_interruption(world, config.cluster):
        name = world.on_main(lambda: model_to_score(config.eval))
        config, run = replace(config, eval=_with_default_tasks(config, name)), RunFolder(Path(name).expanduser())
        tasks = world.on_main(lambda: load_tasks(config.eval))
        if world.on_main(lambda: run.exists() or (config.eval.watch and not (run / "config.json").exists())):
            scores = _score_run(run, config, tasks, world)
        else:
            scores = _score(world.on_main(lambda: checkpoints.locate(name)), config, tasks, world)
            _show(name, scores, world)
        if world.is_main and config.eval.output:
            Path(config.eval.output).parent.mkdir(parents=True, exist_ok=True)
            write_json(Path(config.eval.output), scores)


def model_to_score(settings: EvalConfig) -> str:
    """Checked before any task is downloaded or any job is queued. A watched run may be yet to begin."""
    if not settings.model:
        raise UserError("Say what to score: eval.model=CHECKPOINT, a run folder or a hub name.")
    if not settings.watch:
        hub.model_folder(settings.model, "tokenizer")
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
        or _run_of(name)
        or RunFolder(Path(name)).exists()
    )
    return replace(settings, tasks=(VALIDATION,) if has_text else tuple(TASKS))


def _score_run(run: RunFolder, config: Config, tasks: dict[str, list[Item]], world: World) -> Scores:
    """Each checkpoint once: scores are kept in the run folder, under a hash of what was asked. Returns the last."""
    asked = world.broadcast(
        digest([repr(tasks), config.eval.tasks, config.eval.max_tokens, repr(config.data), config.train.precision])[:12]
    )
    upcoming, scores = _checkpoint_steps(run, config.eval.watch), None
    while (step := world.on_main(lambda: next(upcoming, None))) is not None:
        path = checkpoints.path_of(run / "checkpoints", step)
        kept = world.on_main(
            lambda: {r["step"]: r["scores"] for r in read_metrics(run / EVALUATIONS) if r["asked"] == asked}
        )
        try:
            scores = kept.get(step) or _score(str(path), config, tasks, world)
        except _Vanished:
            logger.warning(f"Skipping {path}, which retention has deleted.")
            continue
        except signals.Interrupted as stop:
            raise signals.Interrupted(str(stop), run / "logs", len(kept)) from None
        _show(str(path), scores, world)
        if world.is_main and step not in kept:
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


def _checkpoint_steps(run: RunFolder, watch: bool) -> Iterator[int]:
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
        if new := set(checkpoints.steps_in(run / "checkpoints")) - seen:
            seen.add(min(new))
            yield min(new)
        elif ended:
            return
        else:
            time.sleep(0.5)


class _Vanished(Exception):
    pass


def _score(name: str, config: Config, tasks: dict[str, list[Item]], world: World) -> Scores:
    vanished = False
    try:
        if world.is_main:
            checkpoints.locate(name)
        loaded, tokenizer = storage.load(name, config.model.trust_remote_code), load_tokenizer(name)
    except Exception:
        if not (vanished := bool(_run_of(name)) and not Path(name).exists()):
            raise
    if any(world.gather(vanished)):
        raise _Vanished
    precision = "fp32" if config.train.precision == "auto" else config.train.precision
    mode = ComputeMode(world.device, precision)
    kind, vocab_size = "cpu" if world.device.type == "cpu" else "cuda", loaded.vocab_size
    objective = Objective(loaded.model.to(world.device), mode.dtype, LOSS_CHUNK[kind]).eval()
    room = memory.tightest_budget(world, config.train.memory_limit).room - objective.chunk * vocab_size * 8
    # One block's activations, a mask, and any logits that cannot be chunked.
    per_token = 4 * (
        32 * stream_width(loaded.model) + 2 * loaded.context + (0 if objective.chunked else 3 * vocab_size)
    )
    tokens = max(1, min(BATCH_TOKENS[kind], memory.rounded(room) // per_token))
    scores = {}
    if VALIDATION in config.eval.tasks:
        corpus, data = _validation_text(name, config, world)
        rows, run = max(1, tokens // loaded.context), _run_of(name)
        under = run.conventions() if run else conventions.CURRENT
        scores[VALIDATION] = Validation(
            corpus, loaded.context, data.packing, data.mask_documents, config.eval.max_tokens, rows, under
        ).run(objective, mode, world)
    with mode.autocast():
        return scores | Scorer(loaded, objective, tokenizer, tokens).run(tasks, world, config.eval.scheduler)


def _validation_text(name: str, config: Config, world: World) -> tuple[Corpus, Any]:
    """What the config names, or else what the checkpoint's run was validated on."""
    data = config.data
    if data.val_source and not data.source:  # A store has both splits, and only the second is read.
        data = replace(data, source=data.val_source)
    if not (data.source or data.dir or data.mixture) and (run := _run_of(name)):
        return run.corpus(), run.config().data
    return open_corpus(changed(replace(config, data=data), model={"name": name}), world), data


def _run_of(checkpoint: str) -> RunFolder | None:
    run = RunFolder(Path(checkpoint).expanduser().resolve().parent.parent)
    return run if run.exists() else None


def _show(name: str, scores: Scores, world: World) -> None:
    rows = [("task", "n", "metric", "value", "stderr")]
    for task, summary in scores.items():
        for metric, value in summary.items():
            if metric != "n" and not metric.endswith("_stderr"):
                error = summary.get(f"{metric}_stderr")
                rows.append(
                    (task, f"{summary['n']:,}", metric, f"{value:.4f}", "" if error is None else f"{error:.4f}")
                )
    if world.is_main:
        print(f"{name}\n{table(rows)}\n", flush=True)
