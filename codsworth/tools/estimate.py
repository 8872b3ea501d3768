"""`codsworth plan`: the tuner's own probe and rule, on tensors that have a shape and no memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from codsworth.config.schema import Config, ModelConfig
from codsworth.config.stages import Stage, in_stage, stages, total_tokens
from codsworth.config.validation import format_size, parse_size
from codsworth.data.lineage import expected_tokenizer_size
from codsworth.errors import UserError, first_line, suggest
from codsworth.model.creation import build_model, describe_model
from codsworth.model.interface import parameter_count
from codsworth.model.loss import ModelWithLoss
from codsworth.model.mode import ComputeMode
from codsworth.training.auto import choose_precision
from codsworth.training.optim import check_optimizer, create_optimizers
from codsworth.training.rules import Scale
from codsworth.training.setup import check_batch_is_shareable, in_longest_stage, shard_groups
from codsworth.tuning import memory
from codsworth.tuning.estimate import choose
from codsworth.tuning.hardware import CARDS, Card
from codsworth.tuning.sharding import Groups
from codsworth.tuning.stages import Chosen, choose_for_stages, explain_stages
from codsworth.tuning.training_step import TrainingStep

CUDA_CONTEXT = 700 * memory.MIB
CARDS_IN_A_NODE = 8
UNKNOWN_PEAK = 100e12  # FLOP/s of a card that is given only by its size


@dataclass
class _FirstRank:
    world_size: int
    rank: int = 0


def estimate(config: Config) -> None:
    train, gpus = config.train, config.plan.gpus
    check_optimizer(config.optim)
    check_batch_is_shareable(config, gpus)
    name, card = _card(config.plan.card)
    size = int(card.memory_gib * 2**30)
    if train.memory_limit:
        size = min(size, parse_size(train.memory_limit, "train.memory_limit") + CUDA_CONTEXT)
    precision = choose_precision(train, [card.precision])
    if precision == "bf16" != card.precision:
        raise UserError(f"The {name} has no bf16 units. Remove train.precision, which then is {card.precision}.")
    compiled = not train.bitwise if train.compile == "auto" else train.compile
    mode = ComputeMode(torch.device("cpu"), precision, compiled, gpu=True)
    tokenizer_size = expected_tokenizer_size(config)
    longest = in_longest_stage(config)
    with _shapes_only(config.model):
        model, vocab_size = build_model(longest.model, tokenizer_size, longest.train.seq_len, shape_only=True)
        scale = Scale.of(config, model)
        optimizer = create_optimizers(model, model.roles(), config.optim, scale, mode.dtype, _FirstRank(gpus)).memory()
        objective = ModelWithLoss(model, mode.dtype)

        def fit(stage: Stage, groups: Groups) -> Chosen:
            workload = TrainingStep(objective, vocab_size, optimizer, mode, in_stage(config, stage), groups)
            workload.footprint = workload.measure(stage.seq_len, gpus)
            free = memory.usable_on_card(size - CUDA_CONTEXT) - workload.held_bytes
            return choose([workload.estimate(gpus, memory.Budget(free, f"the card ({name})"))]), workload

        groups = shard_groups(config, model, True, gpus, min(gpus, CARDS_IN_A_NODE))
        chosen = choose_for_stages(stages(config), groups, fit)

    tokens = total_tokens(config)
    flops = sum(model.flops_per_token(stage.seq_len) * stage.tokens for stage in chosen) / tokens
    print(f"Estimates for {gpus} x {name} in {precision}; a real run measures for itself.")
    print(
        f"{parameter_count(model):,} parameters, {flops / 1e9:.3g} GFLOP a token, "
        f"{tokens:,} tokens in {train.steps:,} steps."
    )
    print("\n".join(explain_stages(chosen, gpus)))
    _, workload = next(iter(chosen.values()))
    print(f"Checkpoint size: {format_size(workload.footprint.whole_state)}")
    rate = gpus * card.peak_flops * config.plan.mfu / flops
    assumed = "" if name in CARDS else f", if a card peaks at {UNKNOWN_PEAK / 1e12:.0f} TFLOP/s"
    hours = tokens / rate / 3600
    print(f"Time at {config.plan.mfu:.0%} MFU (plan.mfu): {hours:,.2f} hours, at {rate:,.0f} tokens/s{assumed}")
    if precision == "fp32":
        print(f"That MFU is of the {card.precision} peak, and fp32 reaches only a fraction of it.")


@contextmanager
def _shapes_only(model: ModelConfig) -> Iterator[None]:
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield
    except RuntimeError as error:
        raise UserError(
            f"{describe_model(model)} does not run on tensors that have only a shape ({first_line(error)[:120]}). "
            "Measure it on the machine itself, with `codsworth bench`."
        ) from error


def _card(text: str) -> tuple[str, Card]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]|GB$", "", name.upper()).replace("V10032", "V100")

    for name, card in CARDS.items():
        if plain(name) == plain(text):
            return name, card
    if not re.fullmatch(r"[\d.]+ *[a-zA-Z]+", text):
        raise UserError(
            f"plan.card={text} is neither a known card nor a size such as 24GiB. {suggest(text.upper(), CARDS)}"
        )
    return text, Card("", parse_size(text, "plan.card") / 2**30, UNKNOWN_PEAK)
