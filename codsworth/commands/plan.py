"""`codsworth plan`: the tuner's own probe and rule, on tensors that have a shape and no memory."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from codsworth.cluster import memory
from codsworth.cluster.chips import CARDS
from codsworth.config.schema import Config
from codsworth.config.validation import format_size, parse_size
from codsworth.data.prepare.build import is_finished
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError, suggest
from codsworth.model.flops import flops_per_token, parameter_count
from codsworth.model.loss import Objective
from codsworth.model.pretrained import load_pretrained
from codsworth.model.storage import padded_vocab
from codsworth.model.transformer import Transformer
from codsworth.training.execution import Execution
from codsworth.training.optimizers import check_optimizer, create_optimizers
from codsworth.tuning import tuner
from codsworth.tuning.probe import measure

CUDA_CONTEXT = 700 * memory.MIB
UNKNOWN_PEAK = 100e12  # FLOP/s of a card that is given only by its size


def estimate(config: Config) -> None:
    train, gpus = config.train, config.plan.gpus
    check_optimizer(config.optim)
    if train.global_batch < gpus and not train.bitwise:
        raise UserError(f"train.global_batch={train.global_batch} cannot be shared among plan.gpus={gpus}. Use fewer.")
    name, size, peak_flops = _card(config.plan.card)
    if train.memory_limit:
        size = min(size, parse_size(train.memory_limit, "train.memory_limit") + CUDA_CONTEXT)
    budget = memory.Budget(memory.rounded(memory.usable_on_card(size - CUDA_CONTEXT)), f"the card ({name})")
    execution = Execution(torch.device("cpu"), torch.float32 if train.precision == "fp32" else torch.bfloat16)
    world: Any = SimpleNamespace(rank=0, world_size=gpus)
    vocab_size = _vocab_size(config)
    with FakeTensorMode():
        model: Any
        if config.model.name:
            model = load_pretrained(config.model.name, config.model.trust_remote_code, weights=False)
        else:
            model = Transformer(config.model, vocab_size)
        optimizers = create_optimizers(model, config, execution.dtype, world)
        footprint = measure(
            Objective(model, 1, chunked=True), optimizers, execution, config, gpus, train.seq_len, "cuda"
        )
    plan = tuner.fit(footprint, train, gpus, budget)
    tokens, flops = train.steps * train.global_batch * train.seq_len, flops_per_token(model, train.seq_len)
    print(f"Estimates for {gpus} x {name}; a real run measures for itself.")
    print(
        f"{parameter_count(model):,} parameters, {flops / 1e9:.3g} GFLOP a token, "
        f"{tokens:,} tokens in {train.steps:,} steps."
    )
    print(tuner.explain(footprint, train, plan, budget, tuner.why(footprint, train, gpus, plan)))
    print(f"Checkpoint size: {format_size(footprint.whole_state)}")
    rate = gpus * (peak_flops or UNKNOWN_PEAK) * config.plan.mfu / flops
    assumed = "" if peak_flops else f", if a card peaks at {UNKNOWN_PEAK / 1e12:.0f} TFLOP/s"
    hours = tokens / rate / 3600
    print(f"Time at {config.plan.mfu:.0%} MFU (plan.mfu): {hours:,.2f} hours, at {rate:,.0f} tokens/s{assumed}")


def _card(text: str) -> tuple[str, int, float | None]:
    def plain(name: str) -> str:
        return re.sub(r"[\s_-]|GB$", "", name.upper())

    for name, card in CARDS.items():
        if plain(name) == plain(text):
            return name, int(card.memory_gib * 2**30), card.peak_flops
    if not re.fullmatch(r"[\d.]+ *[a-zA-Z]+", text):
        raise UserError(
            f"plan.card={text} is neither a known card nor a size such as 24GiB. {suggest(text.upper(), CARDS)}"
        )
    return text, parse_size(text, "plan.card"), None


def _vocab_size(config: Config) -> int:
    data = config.data
    if config.model.vocab_size != "auto":
        return config.model.vocab_size
    if data.dir and is_finished(Path(data.dir)):
        return padded_vocab(config.model, Store(data.dir).manifest["vocab_size"])
    return padded_vocab(
        config.model, data.vocab_size if data.tokenizer in ("auto", "bpe") else load_tokenizer(data.tokenizer).size
    )
