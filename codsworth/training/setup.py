"""Everything before the first step: data, model, plan, and the checkpoint to go on from."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from codsworth.cluster import chips
from codsworth.cluster.world import World
from codsworth.config.schema import Config
from codsworth.config.validation import format_size
from codsworth.data.batches import Batches, Layout, Samples
from codsworth.data.corpus import Corpus
from codsworth.errors import UserError
from codsworth.evaluation.scheduled import Evaluation
from codsworth.evaluation.tasks import Item
from codsworth.files import write_json
from codsworth.model import storage
from codsworth.model.flops import flops_per_token, parameter_count
from codsworth.model.loss import Objective
from codsworth.run import checkpoints, provenance
from codsworth.run.folder import RunFolder
from codsworth.run.metrics import read_metrics, rewrite_metrics
from codsworth.training.execution import Execution, choose_execution, configure_torch
from codsworth.training.optimizers import create_optimizers
from codsworth.training.saving import Saver, restore_optimizers
from codsworth.training.schedule import decay_start, rate_share
from codsworth.training.step import History, Trainer
from codsworth.tuning import tuner


@dataclass
class Run:
    config: Config
    folder: RunFolder
    world: World
    corpus: Corpus
    loaded: storage.Loaded
    tuned: tuner.Tuned
    trainer: Trainer
    batches: Batches
    evaluation: Evaluation
    saver: Saver
    hardware: dict[str, Any]
    tokens_per_s_at_peak: float
    step: int  # the last one finished

    def state(self) -> dict[str, Any]:
        train, schedule = self.config.train, self.config.schedule
        start = decay_start(schedule, train.steps)
        return {
            "step": self.step,
            "position": self.batches.samples.position(self.step),
            "history": asdict(self.trainer.history),
            "decayed": self.step > (schedule.warmup if start is None else start),
            "optimizer": self.config.optim.name,
            "seq_len": train.seq_len,
            "data": self.corpus.fingerprint,
            "plan": asdict(self.tuned.plan),
            "hardware": self.hardware,
            "versions": provenance.versions(),
        }


def set_up(config: Config, folder: RunFolder, corpus: Corpus, tasks: dict[str, list[Item]], world: World) -> Run:
    train = config.train
    samples = Samples(corpus, config)
    vocab_size = storage.padded_vocab(config.model, corpus.tokenizer.size)
    configure_torch(train, world.device)
    tuner.check_weights_fit(config, vocab_size, world)
    torch.default_generator.manual_seed(config.seed)  # On the CPU, so that a seed means the same weights anywhere.
    with world.idle():
        loaded = storage.create(config.model, vocab_size, train.seq_len)
    objective = Objective(loaded.model, 1).to(world.device)
    flops = flops_per_token(loaded.model, train.seq_len)
    execution = choose_execution(config, flops, world)
    optimizers = create_optimizers(loaded.model, config, execution.dtype, world)
    machine = _describe_machine(world, execution)
    _introduce(loaded, objective, machine)
    tuned = tuner.tune(objective, optimizers, execution, config, world, folder / "plan.json")

    source, state = world.on_main(lambda: _starting_point(config, folder, corpus))
    branching = source is not None and source.parent != folder / "checkpoints"
    with world.idle():
        if source:
            storage.restore(source, loaded)
        trainer = Trainer(objective, optimizers, execution, tuned.plan, config, world)
        if source and state:
            restore_optimizers(source, loaded.model, optimizers)
            trainer.history = History(**state["history"] | {"bad_in_a_row": 0})
    step = state["step"] if state else 0
    samples.offset = state["position"] - step * train.global_batch if state else 0
    if branching or not state:
        samples.offset += config.init.skip_batches * train.global_batch
    if source:
        logger.info(f"{'Branching' if branching else 'Resuming'} from {source}.")

    world.on_main(lambda: _record_launch(config, folder, corpus, samples, tuned, machine, step, source))
    peak, basis = chips.peak_flops(world.device, execution.dtype)
    logger.info(f"MFU is relative to {basis}: {peak / 1e12:.3g} TFLOP/s a rank.")
    return Run(
        config,
        folder,
        world,
        corpus,
        loaded,
        tuned,
        trainer,
        Batches(samples, trainer.places, _layout(config, corpus, execution, tuned)),
        Evaluation(config, corpus, tasks, loaded, objective, execution.autocast, tuned.plan.micro_batch, world),
        Saver(folder, loaded, optimizers, corpus.tokenizer, config, world, tuned.background_save),
        machine,
        sum(world.gather(peak)) / flops,
        step,
    )


def _starting_point(config: Config, folder: RunFolder, corpus: Corpus) -> tuple[Path | None, dict[str, Any] | None]:
    """The checkpoint whose weights to take, and its state if that is to be taken too."""
    if state := checkpoints.newest_sound(folder / "checkpoints"):
        return checkpoints.path_of(folder / "checkpoints", state["step"]), state
    if not config.init.checkpoint:
        return None, None
    # A run folder, or its latest link, may have moved on since this branch began.
    recorded = folder.provenance()["parent"]["checkpoint"] if folder.has_steps() else ""
    parent = Path(checkpoints.locate(recorded if recorded and Path(recorded).exists() else config.init.checkpoint))
    if config.init.state == "weights":
        return parent, None
    state = checkpoints.read_state(parent)
    if state["optimizer"] != config.optim.name:
        raise UserError(f"{parent} has the state of optim={state['optimizer']}. Use that, or init.state=weights.")
    if state["step"] >= config.train.steps:
        raise UserError(f"{parent} is at step {state['step']}, and train.steps counts from the very start. Raise it.")
    if state["data"] != corpus.fingerprint and not (config.data.source or config.data.dir or config.data.mixture):
        raise UserError(
            f"{parent} was not trained on the default corpus. Repeat its run's overrides, "
            "or add --config RUN/config.yaml."
        )
    if (state["data"], state["seq_len"]) != (corpus.fingerprint, config.train.seq_len):
        logger.warning(
            "The parent had other data or another train.seq_len, so its data position means other text here."
        )
    if state["decayed"]:
        logger.warning("The parent's rate had begun to decay. To extend a run, branch from before its decay.")
    return parent, state


def _record_launch(
    config: Config,
    folder: RunFolder,
    corpus: Corpus,
    samples: Samples,
    tuned: tuner.Tuned,
    machine: dict[str, Any],
    step: int,
    source: Path | None,
) -> None:
    stores = [str(path.resolve()) for path in corpus.folders]
    data = {"fingerprint": corpus.fingerprint, "stores": stores, "weights": corpus.weights, "offset": samples.offset}
    provenance.record_launch(folder, config, data, machine, step, source)
    write_json(folder / "plan.json", tuned.record)
    # Steps after the checkpoint will be taken again. A branch inherits the steps that led to it.
    origin = source.resolve().parents[1] if source and source.parent != folder / "checkpoints" else folder.path
    history = read_metrics(origin / "metrics.jsonl")
    rewrite_metrics(folder / "metrics.jsonl", [record for record in history if record["step"] <= step])
    _forecast(config, folder, samples, tuned)


def _layout(config: Config, corpus: Corpus, execution: Execution, tuned: tuner.Tuned) -> Layout:
    """Compiled, a micro-batch is always full and takes one of at most four widths."""
    seq_len = config.train.seq_len
    widths = max(count for count in (1, 2, 4) if seq_len % count == 0)
    multiple, rows = (seq_len // widths, tuned.plan.micro_batch) if execution.compiled else (1, 0)
    return Layout(corpus.tokenizer.end_id, multiple, rows, config.data.mask_documents)


def _describe_machine(world: World, execution: Execution) -> dict[str, Any]:
    return {
        "device": chips.device_name(world.device),
        "cuda": torch.version.cuda,
        "world_size": world.world_size,
        "nodes": len({member.node_rank for member in world.roster}),
        "threads": torch.get_num_threads(),
        "precision": "bf16" if execution.dtype == torch.bfloat16 else "fp32",
        "compiled": execution.compiled,
    }


def _introduce(loaded: storage.Loaded, objective: Objective, machine: dict[str, Any]) -> None:
    logger.info(
        f"{parameter_count(loaded.model):,} parameters on {machine['world_size']} x {machine['device']}: "
        f"{machine['precision']}, {'compiled' if machine['compiled'] else 'eager'}, "
        f"{machine['threads']} threads a rank."
    )
    if loaded.identity and not loaded.identity.is_qwen3:
        logger.info("The model's maths is not Qwen3's, so transformers will not load its checkpoints. Codsworth will.")
    if not objective.chunked:
        logger.info("This model changes its logits after the head, so the loss uses all of them at once.")


def _forecast(config: Config, folder: RunFolder, samples: Samples, tuned: tuner.Tuned) -> None:
    train, settings = config.train, config.checkpoint
    for rows, epochs in zip(samples.rows, samples.order.epochs(samples.position(train.steps))):
        again = ", reshuffled each time" if epochs > 1 else ""
        logger.info(
            f"{train.steps:,} steps take {epochs:.3g} epochs of {rows.store.path} "
            f"({rows.store.tokens:,} tokens){again}."
        )
    warmup = config.schedule.warmup if config.init.state == "weights" else 0
    if warmup and rate_share(config.schedule, train.steps, min(warmup, train.steps)) < 0.9:
        logger.warning(f"This run is too short for schedule.warmup={warmup}, so it never reaches its peak rate.")
    lasting = train.steps // settings.keep_every if settings.keep_every else 0
    whole = settings.keep + 1 + (decay_start(config.schedule, train.steps) is not None)  # with one being written
    lasting_size = tuned.footprint.fixed["weights"] if settings.keep_weights_only else tuned.footprint.whole_state
    needed, free = whole * tuned.footprint.whole_state + lasting * lasting_size, shutil.disk_usage(folder.path).free
    logger.log(
        "WARNING" if needed > free else "INFO",
        f"Peak disk use: up to {format_size(needed)}, and {format_size(free)} is free.",
    )
