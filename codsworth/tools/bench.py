"""`codsworth bench`: the real step of any config, on random tokens, with no download and no run folder."""

import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from codsworth.callbacks.throughput import Throughput
from codsworth.checkpoint.provenance import describe_machine
from codsworth.checkpoint.start import Start
from codsworth.config.checks import format_size
from codsworth.config.keys import changed
from codsworth.config.schema import Config
from codsworth.config.stages import Stage, total_tokens
from codsworth.console import table
from codsworth.data.dataset import Batch, as_sample, load_micro_batches
from codsworth.data.lineage import expected_tokenizer_size
from codsworth.distributed import signals
from codsworth.distributed.world import World, init_distributed
from codsworth.errors import CodsworthError
from codsworth.files import Json, write_json
from codsworth.model.interface import parameter_count
from codsworth.training.setup import build_trainer
from codsworth.training.staging import enter_stage
from codsworth.training.trainer import Trainer
from codsworth.tuning import memory

DOCUMENT_TOKENS = 1000  # on average, as in web text
PARTS = {"forward": "forward", "head and loss": "backward_through_head", "backward": "backward", "optimizer": "step"}
LR_MULTIPLIER = 0.01  # The weights then stay as ordinary as they began.


@dataclass
class RandomDataset:
    """Full sequences. The id 0 ends a document."""

    count: int
    seq_len: int
    vocab_size: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Json:
        draw = np.random.default_rng(index)
        tokens = draw.integers(1, self.vocab_size, self.seq_len + 1)
        return as_sample(tokens * (draw.random(len(tokens)) > 1 / DOCUMENT_TOKENS), index)


def bench(config: Config) -> None:
    if config.model.name:  # Fresh weights take as long as trained ones, and need no download.
        config = changed(config, model={"weights": "fresh"})
    memory.steady_allocator()
    with init_distributed(config.dist, Path()) as world:
        figures = _measure(config, world)
        if world.is_main:
            print(_summary(figures))
            if config.bench.output:
                write_json(Path(config.bench.output).expanduser(), figures)


def _measure(config: Config, world: World) -> Json:
    """The figures of the stage with the most tokens. Speed, time and memory are those of the whole run."""
    tokenizer_size = world.on_main(expected_tokenizer_size, config)
    trainer = build_trainer(config, tokenizer_size, Start(), world)
    model = trainer.model
    stages = list(trainer.plans.tuned)
    longest = max(stages, key=lambda stage: stage.tokens)
    throughput = Throughput(model.loaded.model, stages, model.mode, world)
    by_stage = {}
    for stage in stages:
        enter_stage(config, stage.steps.start, model, trainer.plans)
        measured = _measure_stage(
            config, stage, trainer, tokenizer_size, config.bench.trace if stage == longest else None
        )
        speed = measured["tokens_per_s"]
        by_stage[stage] = measured | {
            "mfu": throughput.mfu(speed, stage),
            "hours": stage.tokens / speed / 3600,
            "flops_per_token": throughput.flops_per_token[stage],
        }
    hours = sum(one["hours"] for one in by_stage.values())
    figures = by_stage[longest] | {
        "tokens_per_s": total_tokens(config) / hours / 3600,
        "mfu": sum(one["mfu"] * one["hours"] for one in by_stage.values()) / hours,
        "mfu_basis": throughput.basis,
        **{name: max(one[name] for one in by_stage.values()) for name in ("peak_bytes", "predicted_bytes")},
        "hours": hours,
        "parameters": parameter_count(model.loaded.model),
        "steps_in_run": config.train.steps,
        "hardware": describe_machine(model.mode, world),
    }
    if config.train.stages:
        figures["stages"] = [{"from_step": stage.steps.start} | one for stage, one in by_stage.items()]
    return figures


def _measure_stage(config: Config, stage: Stage, trainer: Trainer, vocab_size: int, trace: str | None) -> Json:
    settings = config.bench
    world = trainer.world
    tokens = stage.global_batch * stage.seq_len
    tuned = trainer.plans.tuned[stage]
    dataset = RandomDataset((settings.warmup + settings.steps + 2) * stage.global_batch, stage.seq_len, vocab_size)
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    loader = load_micro_batches(dataset, stage, 0, config, tuned.plan.micro_batch, trainer.model.mode.compiled, world)

    def step() -> None:
        batch = Batch(next(loader), tokens)
        result = trainer.train_step(trainer.step + 1, batch, LR_MULTIPLIER)
        _, (stop,) = trainer.finish_step(batch, result, result.began, [bool(signals.received)])
        if stop:
            raise signals.Interrupted("The benchmark stopped on a signal.")
        if trainer.bad_steps:
            raise CodsworthError(
                f"Step {trainer.step} had a non-finite gradient and no update, so its time would mislead."
            )

    with closing(loader):
        warmup_seconds = sum(_timed(step, settings.warmup, world))
        seconds = _timed(step, settings.steps, world)
        # As the plan counts: tensors on a GPU, and all of the process anywhere else.
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = max(world.gather(torch.cuda.max_memory_allocated() if world.device.type == "cuda" else resident))
        parts = _time_by_part(trainer, step)
        if trace:
            with torch.profiler.profile(record_shapes=True) as profile:
                _timed(step, 1, world)
            if world.is_main:
                Path(trace).parent.mkdir(parents=True, exist_ok=True)
                profile.export_chrome_trace(trace)

    return {
        "tokens_per_s": tokens / statistics.median(seconds),
        "peak_bytes": peak,
        "predicted_bytes": max(world.gather(tuned.predicted_bytes)),
        "traffic_bytes": tuned.footprint.traffic(tuned.plan),
        "step_seconds": seconds,
        "warmup_seconds": warmup_seconds,
        "seconds_by_part": parts,
        "tokens_per_step": tokens,
        "plan": asdict(tuned.plan),
    }


def _timed(step: Callable[[], None], count: int, world: World) -> list[float]:
    """Each step's seconds. Only the last waits for its update, since in training each one overlaps the next."""
    times = [time.perf_counter()]
    for index in range(count):
        step()
        if index == count - 1:
            _wait_for(world.device)
        times.append(time.perf_counter())
    return np.diff(times).tolist()


def _time_by_part(trainer: Trainer, step: Callable[[], None]) -> dict[str, float]:
    """One more step, in which each part waits for the device. They add up to a little more than a step that doesn't."""
    seconds: dict[str, float] = defaultdict(float)
    device = trainer.world.device

    def timed(part: str, method: Callable[..., object], *arguments: object) -> object:
        _wait_for(device)
        began = time.perf_counter()
        result = method(*arguments)
        _wait_for(device)
        seconds[part] += time.perf_counter() - began
        return result

    with ExitStack() as restore:
        for part, name in PARTS.items():
            owner = trainer.optimizer if part == "optimizer" else trainer.model.module
            setattr(owner, name, partial(timed, part, getattr(owner, name)))
            restore.callback(delattr, owner, name)
        (whole,) = _timed(step, 1, trainer.world)
    seconds["backward"] -= seconds["head and loss"]  # which it contains
    return seconds | {"data, norm and the rest": whole - sum(seconds.values())}


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def _summary(figures: Json) -> str:
    seconds = figures["step_seconds"]
    parts = figures["seconds_by_part"]
    rows = {
        "Speed": f"{figures['tokens_per_s']:,.0f} tokens/s, MFU {figures['mfu']:.1%} of {figures['mfu_basis']}",
        "Step": f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f} in {len(seconds)})",
        **{f"  {part}": f"{taken:.3f} s, {taken / sum(parts.values()):.0%}" for part, taken in parts.items()},
        "Memory": f"{format_size(figures['peak_bytes'])} at most, {format_size(figures['predicted_bytes'])} predicted",
        "Traffic": f"{format_size(figures['traffic_bytes'])} from each rank in a step, by the plan",
        "Whole run": f"{figures['hours']:,.2f} hours for {figures['steps_in_run']:,} steps, without evaluation",
    }
    for one in figures.get("stages", ()):
        rows[f"  from step {one['from_step']:,}"] = f"{one['tokens_per_s']:,.0f} tokens/s, {one['hours']:,.2f} hours"
    return table(rows.items())
