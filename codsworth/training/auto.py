"""What `auto` means for precision, threads and compilation: a function of the config and the hardware, never of a
stopwatch."""

import os

import torch
from loguru import logger

from codsworth.config.schema import Config, TrainConfig
from codsworth.config.stages import stages
from codsworth.distributed.world import World
from codsworth.errors import first_line
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import stream_width
from codsworth.model.mode import ComputeMode
from codsworth.tuning import hardware as chips

CPU_COMPILE_FLOPS = 3e14  # about an hour on two cores; a shorter run doesn't win back its compilation
NARROWEST_FOR_CPU_BF16 = 128  # Below this width, converting costs more than the faster products save.


def configure_torch(train: TrainConfig, device: torch.device) -> None:
    if train.threads != "auto" or train.bitwise:  # CPU results change with the thread count.
        torch.set_num_threads(1 if train.threads == "auto" else train.threads)
    if train.bitwise and device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def choose_mode(config: Config, loaded: LoadedModel, began_in: str | None, world: World) -> ComputeMode:
    """`began_in` is the precision of the run's earlier steps, if it has any. Every rank must call this."""
    train = config.train
    too_narrow = world.device.type == "cpu" and stream_width(loaded.model) < NARROWEST_FOR_CPU_BF16
    fastest = world.gather("fp32" if too_narrow else chips.fastest_precision(world.device))
    precision = choose_precision(train, fastest, began_in)
    if train.precision == "auto" and precision != choose_precision(train, fastest):
        logger.info(f"Keeping {precision}, in which this run began, though a new run here would use {fastest[0]}.")
    compiled = _wants_compiling(config, loaded, world.device) and _compiler_works(world)
    cuda = world.device.type == "cuda"
    varlen = cuda and precision == "bf16" and loaded.identity is not None and not loaded.config.dropout
    return ComputeMode(world.device, precision, compiled, gpu=world.device.type != "cpu", varlen=varlen)


def choose_precision(train: TrainConfig, fastest: list[str], began_in: str | None = None) -> str:
    """`fastest` has each rank's own fastest format."""
    if train.precision != "auto":
        return train.precision
    if began_in and not (train.bitwise and began_in == "fp16"):
        return began_in
    if "fp32" in fastest or ("fp16" in fastest and train.bitwise):  # Bitwise mode's own scale would overflow fp16.
        return "fp32"
    return "fp16" if "fp16" in fastest else "bf16"


def _wants_compiling(config: Config, loaded: LoadedModel, device: torch.device) -> bool:
    train = config.train
    if train.compile != "auto":
        return train.compile
    if train.bitwise or device.type == "mps":
        return False
    flops = sum(loaded.model.flops_per_token(stage.seq_len) * stage.tokens for stage in stages(config))
    return device.type == "cuda" or flops > CPU_COMPILE_FLOPS


def _compiler_works(world: World) -> bool:
    problems = [problem for problem in world.gather(compiler_problem(world.device)) if problem]
    if problems:
        logger.warning(f"Running in eager mode, because torch.compile does not work here: {problems[0][:200]}.")
    return not problems


def compiler_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(64, device=device))
    except Exception as error:
        return first_line(error)
    return None
