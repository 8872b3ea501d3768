"""`codsworth eval`: score one model, or each checkpoint of a run."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from loguru import logger

from codsworth import bucket, bucket_client, hub
from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.metrics import EVALUATIONS, append_metrics, iter_metrics
from codsworth.checkpoint.run_dir import RunDir, run_of, trained_on
from codsworth.cluster import requeue
from codsworth.config.keys import changed
from codsworth.config.schema import Config, DataConfig, EvalConfig
from codsworth.config.stages import corpus_names, stage_at
from codsworth.console import table
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.distributed import signals
from codsworth.distributed.world import World, init_distributed
from codsworth.errors import UserError, first_line
from codsworth.evaluation.core import SUITE
from codsworth.evaluation.scoring import Scorer, check_context
from codsworth.evaluation.tasks import TASKS, VALIDATION, Tasks, load_tasks
from codsworth.evaluation.validation import Validation
from codsworth.files import Json, digest, write_json
from codsworth.model import storage
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import hidden_size
from codsworth.model.loss import ModelWithLoss
from codsworth.model.pretrained import Pretrained
from codsworth.search.contamination import note_first_steps
from codsworth.tuning import memory
from codsworth.tuning.hardware import ComputeMode

T = TypeVar("T")
ABANDONED_SECONDS = 30  # A watched run that no job has worked on for this long, and none is queued for, has ended.

Scores = dict[str, Json]


def evaluate(config: Config) -> None:
    memory.steady_allocator()
    with init_distributed(config.dist, Path("runs")) as world, requeue.on_interruption(world, config.cluster):
        name = world.on_main(model_to_score, config.eval)
        run = RunDir(bucket.local(name))
        is_run = world.on_main(lambda: run.exists() or (config.eval.watch and not (run / "config.json").exists()))
        if not config.eval.tasks:
            config = changed(config, eval={"tasks": _default_tasks(config, is_run or bool(run_of(name)))})
        tasks = world.on_main(load_tasks, config.eval)
        if config.eval.contamination and tasks:
            if not (its_run := run if run.exists() else run_of(name)):
                raise UserError(
                    f"eval.contamination needs to know what {name} has trained on. Name a run that has begun."
                )
            if len(set(map(run_of, checkpoints.peek_state(name).get(checkpoints.MEAN_OF, ())))) > 1:
                raise UserError(f"{name} is the mean of several runs. Use eval.contamination on each of those.")
            note_first_steps(tasks, its_run, world)
        if is_run:
            scores = _score_run(run, config, tasks, world)
        else:
            path = world.on_main(checkpoints.locate, name)
            text = validation_text(path, config, world)
            step = checkpoints.peek_state(path).get("step", 0)
            scores = score_model(*_load(path, config), text, tasks, config, world, step)
            if world.is_main:
                _show(name, scores, config.data)
        if world.is_main and config.eval.output:
            write_json(Path(config.eval.output).expanduser(), scores)


def model_to_score(settings: EvalConfig) -> str:
    """Checked before any task is downloaded or any job is queued. A watched run may be yet to begin."""
    if not settings.model:
        raise UserError("Say what to score: eval.model=CHECKPOINT, a run folder or a hub name.")
    if not settings.watch:
        folder = hub.model_folder(settings.model, "tokenizer")
        if not (RunDir(folder).exists() or (folder / "config.json").exists()):
            raise hub.no_model_in(settings.model)
    return str(bucket.local(settings.model)) if bucket.is_url(settings.model) else settings.model


def _default_tasks(config: Config, has_run: bool) -> tuple[str, ...]:
    if folder := config.eval.data_dir:
        files = {task: f"{task}.jsonl" for task in TASKS} | {name: task.file for name, task in SUITE.items()}
        return tuple([task for task, file in files.items() if Path(folder, file).expanduser().exists()] or TASKS)
    return (VALIDATION,) if has_run or config.data.source or config.data.val_source or config.data.dir else tuple(TASKS)


def _score_run(run: RunDir, config: Config, tasks: Tasks, world: World) -> Scores:
    """Each checkpoint once: scores are cached in the run folder, by a hash of all they depend on. Returns the last."""
    upcoming = _checkpoint_steps(run, config.eval.watch, world)
    asked = {name: [task.items_hash, task.counts_for_core, task.first_steps] for name, task in tasks.items()}
    scores = None
    text = None
    try:
        while (step := world.on_main(next, upcoming, None)) is not None:
            path = checkpoints.path_of(run.checkpoints, step)
            bucket.refresh(path)
            cached = world.on_main(
                lambda: {r.get("asked"): r.get("scores", {}) for r in iter_metrics(run / EVALUATIONS)}
            )
            if not (state := _unless_deleted(path, partial(checkpoints.read_state, path, lambda file: False), world)):
                continue
            if not text or run.config().train.stages:  # Only a stage changes it from one checkpoint to the next.
                text = validation_text(str(path), config, world)
            weights = {name: sha for name, sha in state["files"].items() if not name.startswith(checkpoints.OPTIMIZER)}
            key = world.broadcast(digest([step, weights, text and text.identity(), asked, config.train.precision]))
            wants_items = config.eval.items and world.on_main(checkpoints.newest, run.checkpoints) == path
            if wants_items or not cached.get(key):
                if not (loaded := _unless_deleted(path, partial(_load, str(path), config, world.is_main), world)):
                    continue
                cached[key] = score_model(*loaded, text, tasks, config, world, step)
                del loaded  # before the next one is loaded
                if world.is_main:
                    _keep(run, {"step": step, "asked": key, "scores": cached[key]})
                for file in path.glob("*.safetensors") if bucket.url_of(path) else ():
                    file.unlink(missing_ok=True)
            scores = cached[key]
            if world.is_main:
                _show(str(path), scores, config.data)
        signals.stop_if_agreed(world, "Evaluation")
    except signals.Interrupted as stop:  # The count of scores shows whether a requeued job makes progress.
        raise signals.Interrupted(str(stop), run / "logs", len(list(iter_metrics(run / EVALUATIONS)))) from None
    if scores is None:
        raise UserError(f"The run {run.path} has no checkpoint. Wait for its first save, or set eval.watch=true.")
    return scores


def _keep(run: RunDir, entry: Json) -> None:
    try:
        bucket.refresh(file := run / EVALUATIONS)
        append_metrics(bucket.fetch(file), entry)
        if url := bucket.url_of(file):
            bucket_client.upload(url, file)
    except (OSError, UserError) as error:
        logger.warning(f"These scores cannot be kept in {run.path}: {first_line(error)}.")


def _checkpoint_steps(run: RunDir, watch: bool, world: World) -> Iterator[int]:
    seen: set[int] = set()
    alive_at = time.monotonic()
    pulse = b""
    if not run.exists():
        logger.info(f"Waiting for a run to begin in {run.path}.")
    while not signals.received:
        world.progress()
        bucket.refresh(run.path)
        before = pulse
        pulse = run.pulse()
        abandoned = time.monotonic() - alive_at > ABANDONED_SECONDS
        if pulse != before or not run.exists() or (abandoned and run.awaits_slurm()):
            alive_at = time.monotonic()
            abandoned = False
        ended = not watch or run.is_finished() or abandoned  # Asked first, so that the last checkpoint is not missed.
        if new := set(checkpoints.steps_in(run.checkpoints)) - seen:
            seen.add(min(new))
            yield min(new)
        elif ended:
            return
        else:
            time.sleep(2 if bucket.url_of(run.path) else 0.5)


def _load(name: str, config: Config, verify: bool = False) -> tuple[LoadedModel, Tokenizer]:
    if verify:
        checkpoints.locate(name)
    return storage.load(name, config.model.trust_remote_code), load_tokenizer(name)


def _unless_deleted(checkpoint: Path, read: Callable[[], T], world: World) -> T | None:
    """None on every rank, if a live run deleted its checkpoint before they had all read it."""
    found = None
    try:
        found = read()
    except Exception:
        bucket.refresh(checkpoint)
        if checkpoint.exists():
            raise
    if all(world.gather(found is not None)):
        return found
    logger.warning(f"Skipping {checkpoint}, which retention has deleted.")
    return None


def _show(name: str, scores: Scores, data: DataConfig) -> None:
    rows = [("task", "n", "metric", "value", "stderr")]
    for task, summary in scores.items():
        label = f"{task}, {summary['shots']}-shot" if "shots" in summary else task
        numbers = ((metric, x) for metric, x in summary.items() if metric not in ("val_text", "items_hash"))
        shown = {metric: f"{x:.4f}" if x < 1e6 else f"{x:.4e}" for metric, x in numbers}
        if "seen" in summary:
            shown["seen"] = f"{summary['seen']:,}"
        for metric in shown:
            if metric not in ("n", "shots", "coverage") and not metric.endswith("_stderr"):
                rows.append((label, f"{summary['n']:,}", metric, shown[metric], shown.get(f"{metric}_stderr", "")))
    print(bucket.to_url(name), table(rows), sep="\n")
    if summary := scores.get(VALIDATION, {}):
        percent = math.floor(1000 * summary["coverage"]) / 10
        print(f"Scored {summary['n']:,} tokens, {percent:g}% of the validation text (see eval.max_tokens).")
        if summary["val_text"]:
            print(f"`codsworth compare` knows this text as @{summary['val_text']}.")
        if data.source and not data.val_source:
            print(f"That is the held-out part of {data.source}. To score the whole text, give it as data.val_source.")
    print()


class Text(NamedTuple):
    """What to validate on, and how. Whatever the user left open is as in the checkpoint's run."""

    corpus: Corpus
    data: DataConfig
    seq_len: int | None  # None is the model's own context
    max_tokens: int | Literal["all"]
    weights: tuple[float, ...]  # of the corpora
    seen: int  # documents that are scored, as the user asks, although the model has trained on them

    def identity(self) -> list[object]:
        """All that a score depends on, apart from the model."""
        layout = [self.data.packing, self.data.mask_documents, self.seq_len, self.max_tokens]
        return [self.corpus.fingerprint, self.corpus.val_texts(), *layout, *filter(None, corpus_names(self.data))]


def validation_text(name: str, config: Config, world: World) -> Text | None:
    """What the config names, or else what the checkpoint's run was validated on. Every rank must call this."""
    if VALIDATION not in config.eval.tasks:
        return None
    data = config.data
    max_tokens = config.eval.max_tokens
    run = run_of(name)
    trained = checkpoints.peek_state(name).get("parts", {}).get("data", {})  # its step, and its sequence length then
    seq_len = config.eval.seq_len or trained.get("seq_len")
    if run and max_tokens == EvalConfig.max_tokens:
        max_tokens = run.config().eval.max_tokens
    if data.val_source and not data.source:  # A store has both splits, and only the second is read.
        data = replace(data, source=data.val_source)
    if run and not (data.source or data.dir or data.mixture):
        corpus = replace(run.corpus(), earlier=trained_on(run))
        seen = 0
        data = run.config().data
        weights = stage_at(run.config(), trained.get("step", 1)).weights
    else:
        corpus = open_corpus(changed(replace(config, data=data), model={"name": name}), world, training=False)
        weights = tuple(corpus.weights)
        if seen := world.on_main(lambda: sum(map(len, replace(corpus, train=trained_on(run)).seen))):
            logger.warning(f"{name} has trained on {seen:,} of these documents, so `compare` will not show this score.")
    return Text(corpus, data, seq_len, max_tokens, weights, seen)


def score_model(
    loaded: LoadedModel, tokenizer: Tokenizer, text: Text | None, tasks: Tasks, config: Config, world: World, step: int
) -> Scores:
    mode = ComputeMode(world.device, "fp32" if config.train.precision == "auto" else config.train.precision)
    most_tokens, loss_chunk = (1024, 256) if world.device.type == "cpu" else (32768, 4096)
    module = ModelWithLoss(loaded.model.to(world.device), mode.dtype, loss_chunk).eval()
    room = memory.tightest_budget(world, config.train.memory_limit).room - module.chunk * loaded.vocab_size * 8
    # One block's activations, a mask, and any logits that cannot be chunked.
    floats = 32 * hidden_size(loaded.model) + 2 * loaded.context + (0 if module.chunked else 3 * loaded.vocab_size)
    tokens = max(1, min(most_tokens, memory.rounded(room) // (4 * floats)))
    world.on_main(check_context, tasks, tokenizer, loaded.context)
    scores = {}
    if text:
        seq_len = text.seq_len or loaded.context
        limit = loaded.model.context_limit if isinstance(loaded.model, Pretrained) else None
        if limit and seq_len > limit:
            raise UserError(f"{loaded.config.name} has a context of {limit}. Score it at that eval.seq_len or less.")
        batch_size = max(1, tokens // seq_len)
        validation = Validation(text.corpus, text.data, text.weights, seq_len, text.max_tokens, batch_size)
        scores["val"] = validation.run(module, mode, world)
        perplexity = math.exp(min(scores["val"]["val_loss"], 700))  # A float holds no more.
        scores["val"] |= {"perplexity": perplexity, "coverage": validation.coverage}
        if text.seen:
            scores["val"]["val_text"] = None
    with mode.autocast():
        return scores | Scorer(loaded, module, tokenizer, tokens).run(tasks, world, config.eval, step)
