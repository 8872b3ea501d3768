"""Finding out how a model behaves by running it on a few tokens, since no list of architectures is ever complete."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from codsworth.errors import UserError
from codsworth.model.interface import LanguageModel, device_of, probe_ids

LENGTH = 8


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = model.training
    try:
        model.eval()
        yield
    finally:
        model.train(training)


@contextmanager
def preserving_state(model: nn.Module) -> Iterator[None]:
    """For a dry run in training mode. Buffers and random state are afterwards as they were."""
    device = device_of(model)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for name, value in buffers.items():
            model.get_buffer(name).data = value


@torch.no_grad()
def has_plain_head(model: LanguageModel) -> bool:
    """Whether the logits are exactly the hidden states times the head, with no scale, cap, bias or further layer."""
    head = model.get_head()
    if type(head) is not nn.Linear or head.bias is not None:
        return False
    calls: list[tuple[Tensor, Tensor]] = []
    ids = probe_ids(model)
    with evaluating(model), head.register_forward_hook(lambda _, given, made: calls.append((given[0], made))):
        logits = model(ids)
        try:
            hidden = model.hidden(ids)
        except NotImplementedError:
            return False
    if not calls:
        return False
    given, made = calls[0]
    # Anything done after the head makes a new tensor, or counts as a write to this one. No tolerance is needed, so
    # a cap shows although fresh logits are far below it, and so it does on tensors that have only a shape.
    untouched = logits.untyped_storage() is made.untyped_storage() and made._version == 0
    return untouched and given.shape == hidden.shape and (is_fake(given) or torch.allclose(given, hidden, atol=1e-5))


@torch.no_grad()
def check_is_causal(model: LanguageModel, name: str, tokenizer_size: int, context: int) -> None:
    """Refuse a model whose output is not logits, or depends on later tokens: it would learn to copy its targets."""
    length = min(LENGTH, context)
    ids = (5 + 7 * probe_ids(model, length)) % tokenizer_size
    other_ending = torch.cat([ids[:, : length // 2], (ids[:, length // 2 :] + 3) % tokenizer_size], 1)
    # A head or a gate that starts at zero would hide a leak until training has opened it.
    draw = torch.Generator().manual_seed(0)
    opened = {
        weight_name: 0.1 * torch.randn(weight.shape, generator=draw).to(weight)
        for weight_name, weight in model.named_parameters()
        if weight.numel() and torch.linalg.vector_norm(weight, torch.inf) < 1e-3
    }
    with evaluating(model):
        logits, other_logits = (torch.func.functional_call(model, opened, (one,)) for one in (ids, other_ending))
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape or logits.shape[-1] < tokenizer_size:
        found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UserError(
            f"{name} returns {found} for ids of the shape {tuple(ids.shape)}. "
            f"Make it return logits of the shape (sequences, tokens, {tokenizer_size} or more)."
        )
    moved = (logits - other_logits)[:, : length // 2].abs()
    if (moved > 1e-4 * logits.abs().max()).any():  # Routing to experts moves them by rounding alone.
        raise UserError(
            f"{name} can see the future: its predictions change when a later token does, so its loss would mean "
            "nothing. Use a causal model; an encoder such as BERT needs is_decoder in its config."
        )
