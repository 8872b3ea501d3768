"""`codsworth plan`: the tuner's own probe and rule, on tensors that have a shape and no memory."""

import logging
import re

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from codsworth.config.checks import format_size, parse_size
from codsworth.config.schema import Config
from codsworth.config.stages import total_tokens
from codsworth.data.lineage import expected_tokenizer_size
from codsworth.errors import UserError, first_line, suggest
from codsworth.model.creation import construct, describe_model
from codsworth.model.interface import parameter_count
from codsworth.training.fp8 import convert_to_fp8
from codsworth.training.optim import build_optimizer
from codsworth.training.setup import check_config, in_longest_stage
from codsworth.tuning import memory
from codsworth.tuning.hardware import GPUS, ComputeMode, Gpu, choose_precision, no_fp8
from codsworth.tuning.tuner import Cluster, tune_memory

CUDA_CONTEXT = 700 * memory.MIB
GPUS_IN_A_NODE = 8
UNKNOWN_PEAK = 100e12  # FLOP/s of a GPU that is given only by its size


def estimate(config: Config) -> None:
    train = config.train
    gpus = config.plan.gpus
    check_config(config, gpus)
    name, gpu = _find_gpu(config.plan.card)
    size = int(gpu.memory_gib * 2**30)
    if train.memory_limit:
        size = min(size, parse_size(train.memory_limit, "train.memory_limit") + CUDA_CONTEXT)
    precision = choose_precision(train, [gpu.precision])
    if precision == "bf16" != gpu.precision:
        raise UserError(f"The {name} has no bf16 units. Remove train.precision, which then is {gpu.precision}.")
    if precision == "fp8" and not gpu.has_fp8:
        raise no_fp8(name)
    compiled = not train.bitwise if train.compile == "auto" else train.compile
    mode = ComputeMode(torch.device("cpu"), precision, compiled, gpu=True)
    tokenizer_size = expected_tokenizer_size(config)
    longest = in_longest_stage(config)
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # It logs a traceback before it raises.
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = (loaded := construct(longest.model, tokenizer_size, longest.train.seq_len)).model
            if precision == "fp8":
                convert_to_fp8(model, mode)
            free = memory.usable_on_gpu(size - CUDA_CONTEXT) - sum(weight.nbytes for weight in model.parameters())
            cluster = Cluster(
                gpus, min(gpus, GPUS_IN_A_NODE), lambda: memory.Budget(free, f"the {name}"), lambda one: [one]
            )
            optimizer = build_optimizer(loaded, config, mode.dtype, cluster)
            plans = tune_memory(loaded, mode, optimizer.memory(), config, cluster)
    except RuntimeError as error:
        raise UserError(
            f"{describe_model(config.model)} does not run on tensors that have only a shape "
            f"({first_line(error)[:120]}). Measure it on the machine itself, with `codsworth bench`."
        ) from error

    tokens = total_tokens(config)
    flops = sum(model.flops_per_token(stage.seq_len) * stage.tokens for stage in plans.tuned) / tokens
    rate = gpus * gpu.peak_flops * config.plan.mfu / flops
    hours = tokens / rate / 3600
    print(f"""\
Estimates for {gpus} x {name} in {precision}; a real run measures for itself.
{parameter_count(model):,} parameters, {flops / 1e9:.3g} GFLOP a token, {tokens:,} tokens in {train.steps:,} steps.
{optimizer.describe_auto()}
{plans}
Checkpoint size: {format_size(plans.at(1).footprint.checkpoint)}
Time at {config.plan.mfu:.0%} MFU (plan.mfu): {hours:,.2f} hours, at {rate:,.0f} tokens/s
That MFU is of {gpu.peak_flops / 1e12:.0f} TFLOP/s in {gpu.precision}, of which fp32 reaches only a fraction.""")


def _find_gpu(text: str) -> tuple[str, Gpu]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]|GB$", "", name.upper()).replace("V10032", "V100")

    for name, gpu in GPUS.items():
        if plain(name) == plain(text):
            return name, gpu
    if not re.fullmatch(r"[\d.]+ *[a-zA-Z]+", text):
        raise UserError(
            f"plan.card={text} is neither a known GPU nor a size such as 24GiB. {suggest(text.upper(), GPUS)}"
        )
    return text, Gpu("", parse_size(text, "plan.card") / 2**30, UNKNOWN_PEAK, has_fp8=True)
