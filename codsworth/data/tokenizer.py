"""Text to ids and back. Every kind of tokenizer is one tokenizer.json and an end-of-text id."""

import copy
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, trainers

from codsworth import hub
from codsworth.errors import UserError, first_line
from codsworth.files import digest, read_json, write_json, write_text

END = "<|endoftext|>"
# Preparation runs one process on each core, and the library's thread pool does not survive a fork.
os.environ["TOKENIZERS_PARALLELISM"] = "false"


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, end_id: int, parses_special: bool = False) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend, self.end_id, self.parses_special = backend, end_id, parses_special
        if hasattr(backend.model, "_resize_cache"):  # Its 10,000 words fill up early, and are never replaced.
            backend.model._resize_cache(200_000)
        self._vocab = backend.get_vocab()
        self.size = max(self._vocab.values()) + 1
        self._is_bytes = self.size == 257 and backend.normalizer is None and self._vocab == _byte_vocab() | {END: 256}

    @cached_property
    def fingerprint(self) -> str:
        """Of what the ids mean. The file's own bytes vary with the library's version."""
        return digest([self._vocab, self.end_id])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Documents. Nothing is added, and the end-of-text string inside one stays text."""
        if self._is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        self.backend.encode_special_tokens = True
        return [np.array(one.ids, np.uint32) for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """As transformers would encode them from the same folder, with any start token that the model expects."""
        self.backend.encode_special_tokens = not self.parses_special
        return [one.ids for one in self.backend.encode_batch_fast(texts)]

    def decode(self, ids: ArrayLike) -> str:
        return self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes of text that each id stands for."""
        lengths = np.zeros(self.size, np.int64)
        byte_level = "ByteLevel" in str(self.backend.decoder)
        for token, index in self._vocab.items():
            if byte_level or re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                lengths[index] = len(token) if byte_level else 1
            else:
                lengths[index] = len(token.replace("▁", " ").removeprefix("##").encode())
        for index, added in self.backend.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths

    @cached_property
    def unknown_id(self) -> int | None:
        """The id that stands for text which the vocabulary cannot spell. A byte-level tokenizer has none."""
        model = json.loads(self.backend.to_str())["model"]
        return self._vocab.get(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def weight(self, ids: np.ndarray) -> int:
        """For sharing a text's bytes out among its tokens: the bytes that they spell, and one for each unknown."""
        unknown = 0 if self.unknown_id in (None, self.end_id) else np.count_nonzero(ids == self.unknown_id)
        return int(self.byte_lengths[ids].sum() + unknown)

    def save(self, folder: Path) -> None:
        """As training used it: with no start token, and with special tokens' strings read as text."""
        backend = copy.copy(self.backend)
        backend.post_processor = None
        write_text(folder / "tokenizer.json", backend.to_str())
        settings = {
            # Without this, a Qwen3 folder loads as Qwen2's tokenizer, which gives other ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": backend.id_to_token(self.end_id),
            "pad_token": backend.id_to_token(self.end_id),
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        write_json(folder / "tokenizer_config.json", settings)


def tokenizer_files(model: str) -> dict[str, bytes]:
    """A pretrained model's own, which its checkpoints keep as they are."""
    folder = hub.model_folder(model, "tokenizer")
    patterns = (
        "tokenizer*",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.*",
        "merges.txt",
        "*.model",
        "*.jinja",
    )
    return {path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def byte_tokenizer() -> Tokenizer:
    """Each id is its byte's value, and 256 ends a text."""
    backend = _byte_level(models.BPE(_byte_vocab(), []))
    backend.add_special_tokens([END])
    return Tokenizer(backend, 256)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    backend, alphabet = _byte_level(models.BPE()), sorted(_byte_vocab())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, 0)


def load_tokenizer(name: str | Path) -> Tokenizer:
    """bytes, a tokenizer.json, a folder that holds a tokenizer, or a hub name."""
    if name == "bytes":
        return byte_tokenizer()
    file = Path(name).expanduser()
    if not file.is_file():
        file = hub.model_folder(str(name), "tokenizer") / "tokenizer.json"
    described = [file.with_name(f"{part}.json") for part in ("config", "special_tokens_map", "tokenizer_config")]
    settings = {key: value for path in described if path.exists() for key, value in read_json(path).items()}
    try:
        if file.exists():
            backend = tokenizers.Tokenizer.from_file(str(file))
        else:
            from transformers import AutoTokenizer

            backend = AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False).backend_tokenizer
    except Exception as error:
        raise UserError(
            f"{name} holds no tokenizer: {first_line(error)}. Use bytes, bpe or a tokenizer.json."
        ) from error
    named, numbered = settings.get("eos_token"), settings.get("eos_token_id")
    candidates = [named["content"] if isinstance(named, dict) else named]
    candidates += [backend.id_to_token(numbered) if isinstance(numbered, int) else None]
    for token in (*candidates, END, "<|end_of_text|>", "</s>", "<eos>", "[SEP]"):
        if token and (end_id := backend.token_to_id(token)) is not None:
            backend.add_special_tokens([tokenizers.AddedToken(token, special=True, normalized=False)])
            return Tokenizer(backend, end_id, parses_special=not settings.get("split_special_tokens"))
    raise UserError(f'{name} has no end-of-text token. Name it as "eos_token" in a tokenizer_config.json beside it.')


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_vocab() -> dict[str, int]:
    """The byte-level alphabet spells a visible byte as itself, and the others in order from U+0100."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = sorted(set(range(256)) - set(visible.values()))
    return visible | dict(zip(alphabet[len(visible) :], others))
