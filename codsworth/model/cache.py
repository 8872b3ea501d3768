"""The key-value cache. A token's keys and values never change once it is read, so sampling computes each only once."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codsworth.model.checks import has_plain_head
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import device_of
from codsworth.model.pretrained import Pretrained
from codsworth.model.transformer import Transformer

Cache = Callable[[Tensor], Tensor]  # takes a prompt (1, T), and then a token at a time; gives the next's logits


def lay_out_for_sampling(loaded: LoadedModel) -> None:
    """For a model that will not be trained again. Its values stay, and a tied head gets a matrix of its own.

    A token's time goes into multiplying one vector by each matrix. A CPU does that up to three times as fast when the
    matrix lies in memory column by column.
    """
    for layer in loaded.model.modules() if loaded.is_qwen3 else ():  # Other code may count on the usual layout.
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu":
            layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T, requires_grad=False)


class Predictor:
    """The logits of the next token, for a text that grows. It is the same with a cache and without."""

    cache: Cache | None = None
    _read = 0

    def __init__(self, loaded: LoadedModel) -> None:
        self._model = loaded.model
        self._context = loaded.context
        self._device = device_of(loaded.model)
        self._head = loaded.model.get_head() if has_plain_head(loaded.model) else None
        # An edited model may look back by other ways than attention, and so may yours.
        if isinstance(loaded.model, Pretrained):
            self.cache = self._if_correct(_TheirCache)
        elif loaded.is_qwen3:
            self.cache = self._if_correct(_OurCache)

    def __call__(self, ids: list[int]) -> Tensor:
        """After the first call, `ids` has one more each time."""
        # Past the context the window slides, and every token in it sees other text before it than it did.
        if self.cache is None or len(ids) > self._context:
            return self._without_cache(self._as_batch(ids[-self._context :]))
        new = ids[self._read :]
        self._read = len(ids)
        return self.cache(self._as_batch(new))

    def _without_cache(self, ids: Tensor) -> Tensor:
        """With a plain head, only the last position needs logits."""
        return self._head(self._model.hidden(ids)[0, -1]) if self._head else self._model(ids)[0, -1]

    def _if_correct(self, make: Callable[[Any], Cache]) -> Cache | None:
        """A new cache, if one gives the right logits for a few tokens. Not every model's code lets a cache in."""
        ids = self._as_batch([5, 12, 19, 26][: self._context])
        expected = self._without_cache(ids).float()
        try:
            trial = make(self._model)
            trial(ids[:, :-1])
            error = (trial(ids[:, -1:]) - expected).abs().max()
        except Exception:
            return None
        return make(self._model) if error <= 1e-4 * expected.abs().max() else None

    def _as_batch(self, ids: list[int]) -> Tensor:
        return torch.tensor([ids], device=self._device)


class _OurCache:
    """Its `attend` goes to the model in place of the mask, and each layer calls that once, in order."""

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._layers: list[Tensor] = []  # each layer's keys and values, (2, 1, H, room, K)
        self._length = self._layer = 0

    def __call__(self, ids: Tensor) -> Tensor:
        positions = torch.arange(self._length, self._length + ids.shape[1], device=ids.device)[None]
        self._layer = 0
        hidden = self._model.hidden(ids, positions, self.attend)  # type: ignore[arg-type]
        self._length += ids.shape[1]
        return self._model.lm_head(hidden[0, -1])

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """(1, T, H, K), for the new tokens alone."""
        start = self._length
        stop = start + q.shape[1]
        if not start:
            self._layers.append(v.new_empty(2, 1, v.shape[2], 0, v.shape[3]))
        kept = self._layers[self._layer]
        if stop > kept.shape[3]:  # Doubling the room keeps the copying linear.
            kept = self._layers[self._layer] = F.pad(kept, (0, 0, 0, 2 * stop - kept.shape[3]))
        self._layer += 1
        keys, values = kept[:, :, :, :stop]
        keys[:, :, start:] = k.transpose(1, 2)
        values[:, :, start:] = v.transpose(1, 2)
        # A prompt's tokens must not see each other's futures. A later token sees all that there is.
        mixed = F.scaled_dot_product_attention(
            q.transpose(1, 2), keys, values, is_causal=not start, enable_gqa=q.shape[2] > k.shape[2]
        )
        return mixed.transpose(1, 2)


class _TheirCache:
    """transformers' models make their own kind of cache."""

    def __init__(self, model: Pretrained) -> None:
        self._inner = model.inner
        accepted = inspect.signature(model.inner.forward).parameters
        self._name = "cache" if "cache" in accepted else "past_key_values"  # its name in earlier versions
        self._arguments: dict[str, object] = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}

    def __call__(self, ids: Tensor) -> Tensor:
        output = self._inner(ids, use_cache=True, **self._arguments)
        self._arguments[self._name] = output[self._name]
        return output.logits[0, -1]
