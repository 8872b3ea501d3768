"""Text to ids and back. Every kind of tokenizer is one tokenizer.json, and the ids that mark a document."""

import copy
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import ArrayLike
from tokenizers import decoders, models, pre_tokenizers, processors

from codsworth import bucket, hub
from codsworth.config.schema import DataConfig
from codsworth.data.templates import TEMPLATE_FILE, Template, read_template_file
from codsworth.errors import UserError, first_line
from codsworth.files import Json, digest, read_json, write_json, write_text

END = "<|endoftext|>"
SPECIAL_SPELLING = "\uffff"  # A special token stands for no text, and this is no character.
TOKENIZER_FILES = "tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "*.jinja", "chat_template*"
SIDE_FILES = "*processor*.json", "generation_config.json", "LICENSE*"
# What no token crosses. This is Qwen3.5's pattern, which llama.cpp knows. Unlike GPT-2's, it keeps combining marks,
# such as Hindi's vowel signs, in their words.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENDS_OF_TEXT = (END, "<|end_of_text|>", "</s>", "<eos>")
# A chat model names one of these as its eos_token, so that it stops after its answer. It was pretrained without them.
_END_OF_TURN = re.compile(r"im_end|eo[tm]_id|end_of_turn|endofturn|<\|(end|eot|return)\|>|<turn\|>", re.IGNORECASE)
# Preparation runs one process on each core, and the library's thread pool does not survive a fork.
os.environ["TOKENIZERS_PARALLELISM"] = "false"


@dataclass(eq=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    end_id: int
    parses_special: bool = False  # whether a special token's string in a prompt is that token
    start_id: int | None = None
    separator_id: int | None = None  # what stood between documents in pretraining, where that is not `end_id`
    template: Template | None = None
    plain_size: int = 0  # The ids from this one on were added for a chat template.
    parses_documents: bool = False  # whether a special token's string in a document is that token

    def __post_init__(self) -> None:
        backend = self.backend
        backend.no_padding()
        backend.no_truncation()
        if hasattr(backend.model, "_resize_cache"):  # Its 10,000 words fill up early, and are never replaced.
            backend.model._resize_cache(200_000)
        self._vocab = backend.get_vocab()
        self.added = backend.get_added_tokens_decoder()  # by id
        self.size = max(self._vocab.values()) + 1
        self.plain_size = self.plain_size or self.size
        self.marks = self.start_id, self.end_id
        self._is_bytes = (
            self.plain_size == 257 and backend.normalizer is None and _byte_vocab().items() <= self._vocab.items()
        )

    @cached_property
    def fingerprint(self) -> str:
        """Of what the ids mean. The file's own bytes vary with the library's version."""
        return self.fingerprint_with(self.end_id)

    def fingerprint_with(self, end_id: int) -> str:
        return digest([self._vocab, end_id])

    def cuts_text_like(self, other: "Tokenizer") -> bool:
        """Two tokenizers with one vocabulary may still normalise, split or merge differently."""
        if self._is_bytes and other._is_bytes:
            return True
        ours, theirs = (json.loads(one.backend.to_str()) for one in (self, other))
        return all(ours[stage] == theirs[stage] for stage in ("normalizer", "pre_tokenizer", "model"))

    def with_marks(self, data: DataConfig) -> "Tokenizer":
        """For making a store."""
        end_id = self.end_id if self.separator_id is None else self.separator_id
        if data.end_token != "auto":
            end_id = self._id_of(data.end_token, "data.end_token")
        if data.start_token in ("auto", "none"):
            # Where one token does both jobs, as in OPT, the end of each document is the start of the next.
            start_id = self.start_id if data.start_token == "auto" and self.start_id != end_id else None
        else:
            start_id = self._id_of(data.start_token, "data.start_token")
        parses = data.special_tokens == "parse"
        if (start_id, end_id, parses) == (*self.marks, self.parses_documents):
            return self
        return replace(self, start_id=start_id, end_id=end_id, separator_id=None, parses_documents=parses)

    def describe_marks(self, start_id: int | None, end_id: int) -> str:
        start = "no start token" if start_id is None else f"the start token {self.spelling(start_id)}"
        return f"{start} and the end token {self.spelling(end_id)}"

    def with_template(self, template: Template) -> "Tokenizer":
        """Any tokens that it needs get new ids after the last, so that every id keeps its meaning."""
        if template == self.template:
            return self
        backend = copy.copy(self.backend)
        known = {token.content for token in self.added.values()}
        new = [token for token in template.tokens if token not in known]
        backend.add_special_tokens([tokenizers.AddedToken(token, special=True, normalized=False) for token in new])
        longer = replace(self, backend=backend, parses_special=True, template=template)
        if not longer.covers(self):  # The library numbers new tokens by the count of the old.
            raise UserError("This tokenizer has gaps in its ids, so no chat tokens can be added. Use another one.")
        return longer

    def without_chat(self) -> "Tokenizer":
        """As it was before `with_template`."""
        backend = self.backend
        if self.plain_size < self.size:
            saved = json.loads(backend.to_str())
            saved["added_tokens"] = [token for token in saved["added_tokens"] if token["id"] < self.plain_size]
            backend = tokenizers.Tokenizer.from_str(json.dumps(saved))
        elif not self.template:
            return self
        return replace(self, backend=backend, template=None, plain_size=0)

    def covers(self, other: "Tokenizer") -> bool:
        """Whether each of the other's ids means the same here, and no two tokens share one."""
        return other._vocab == {token: index for token, index in self._vocab.items() if index < other.size}

    def _id_of(self, token: str, key: str) -> int:
        if token not in self._vocab:
            special = [added.content for added in self.added.values() if added.special]
            raise UserError(f"{key}={token} is not a token of this tokenizer, which has {' '.join(special[:8])}.")
        return self._vocab[token]

    @cached_property
    def special_strings(self) -> re.Pattern[str]:
        return any_of(token.content for token in self.added.values() if token.special)

    def spelling(self, token_id: int) -> str:
        return str(self.backend.id_to_token(token_id))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Documents. No mark is added."""
        if self._is_bytes and not self.parses_documents:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        self.backend.encode_special_tokens = not self.parses_documents
        return [np.array(one.ids, np.uint32) for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """With any start token that the model expects. An end token, which some tokenizers add, would end the text."""
        self.backend.encode_special_tokens = not self.parses_special
        start = [] if self.start_id is None else [self.start_id]
        return [start + one.ids for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: ArrayLike) -> str:
        return self.backend.decode(np.asarray(ids).tolist(), skip_special_tokens=False)

    @cached_property
    def spellings(self) -> list[bytes]:
        """The UTF-8 text that each id stands for."""
        spelt = [b""] * self.size
        byte_of = _byte_vocab() if "ByteLevel" in str(self.backend.decoder) else None
        for token, index in self._vocab.items():
            if byte_of:
                spelt[index] = bytes(byte_of.get(character, 0) for character in token)
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                spelt[index] = bytes.fromhex(token[3:5])
            else:
                spelt[index] = token.replace("▁", " ").replace("</w>", " ").removeprefix("##").encode()
        for index, added in self.added.items():
            spelt[index] = (SPECIAL_SPELLING if added.special else added.content).encode()
        return spelt

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        return np.array([0 if one == SPECIAL_SPELLING.encode() else len(one) for one in self.spellings])

    @cached_property
    def unknown_id(self) -> int | None:
        """The id that stands for text which the vocabulary cannot spell. A byte-level tokenizer has none."""
        if isinstance(self.backend.model, models.Unigram):  # which tells only when it is saved
            return json.loads(self.backend.to_str())["model"]["unk_id"]
        return self._vocab.get(self.backend.model.unk_token)

    def unknowns(self, ids: np.ndarray) -> int:
        return 0 if self.unknown_id in (None, self.end_id) else int((ids == self.unknown_id).sum())

    def weight(self, ids: np.ndarray) -> int:
        """For dividing a text's bytes among its tokens: the bytes that they spell, and one for each unknown."""
        chunks = (ids[start : start + 2**18] for start in range(0, len(ids), 2**18))  # Indexing takes 16 bytes an id.
        return int(sum(self.byte_lengths[chunk].sum() for chunk in chunks)) + self.unknowns(ids)

    def save(self, folder: Path) -> None:
        """As training used it: with its start token if it had one, and with special tokens' strings read as text."""
        backend = copy.copy(self.backend)
        backend.post_processor = None
        settings: Json = {
            # Without this, a Qwen3 folder loads as Qwen2's tokenizer, which gives other ids.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.spelling(self.end_id),
            "pad_token": self.spelling(self.end_id),
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        if self.template:
            write_text(folder / TEMPLATE_FILE, self.template.text)
        # transformers hands a template's output to the tokenizer as one text, special tokens and all.
        if self.template or self.parses_documents:
            own = {"plain_size": self.plain_size, "parses_documents": self.parses_documents}
            settings |= {"split_special_tokens": False, "codsworth": own}
        if self.start_id is not None:
            settings["bos_token"] = self.spelling(self.start_id)
            token = {"id": "start", "ids": [self.start_id], "tokens": [settings["bos_token"]]}
            backend.post_processor = processors.TemplateProcessing("start $A", "start $A start $B", [token])
        write_text(folder / "tokenizer.json", backend.to_str())
        write_json(folder / "tokenizer_config.json", settings)


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))))


def inherited_files(model: str, patterns: Sequence[str] = (*TOKENIZER_FILES, *SIDE_FILES)) -> dict[str, bytes]:
    """A pretrained model's own, which its checkpoints keep as they are."""
    folder = hub.model_folder(model, "tokenizer")
    return {path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def byte_tokenizer() -> Tokenizer:
    """Each id is its byte's value, and 256 ends a text."""
    backend = byte_level(models.BPE(_byte_vocab(), []))
    backend.add_special_tokens([END])
    return Tokenizer(backend, 256)


def load_tokenizer(name: str | Path, last_resort_end: str = "[SEP]") -> Tokenizer:
    """bytes, a tokenizer.json, a folder that holds a tokenizer, or a hub name."""
    if name == "bytes":
        return byte_tokenizer()
    file = Path(name).expanduser()
    if not file.is_file():
        is_local = file.is_dir() and not bucket.url_of(file)
        file = (file if is_local else hub.model_folder(str(name), "tokenizer")) / "tokenizer.json"
    settings = _settings(file.parent)
    try:
        if file.exists():
            backend = tokenizers.Tokenizer.from_file(str(file))
        else:
            from transformers import AutoTokenizer

            backend = AutoTokenizer.from_pretrained(file.parent, trust_remote_code=False).backend_tokenizer
    except Exception as error:
        raise UserError(
            f"{name} holds no tokenizer: {first_line(error)}. Use bytes, bpe or a tokenizer.json. For a .model file, "
            "name its folder, which needs a tokenizer_config.json too, and pip install sentencepiece protobuf."
        ) from error
    numbered = settings.get("eos_token_id")
    declared = [_named(settings, "eos_token"), backend.id_to_token(numbered) if isinstance(numbered, int) else None]
    candidates = (*declared, *_ENDS_OF_TEXT, "[SEP]", None if last_resort_end == "auto" else last_resort_end)
    ends = [token for token in candidates if token and backend.token_to_id(token) is not None]
    if not ends:
        raise UserError(f"{name} has no end-of-text token. Name one of its tokens in data.end_token.")
    backend.add_special_tokens([tokenizers.AddedToken(ends[0], special=True, normalized=False)])
    separator = ends[0]
    if _END_OF_TURN.search(separator) and not _is_ours(settings):
        separator = next((token for token in ends if token in _ENDS_OF_TEXT), separator)
    end_id = backend.token_to_id(ends[0])
    separator_id = backend.token_to_id(separator)
    assert end_id is not None
    template = None
    if text := own_template_text(file.parent):
        added = (token.content for _, token in sorted(backend.get_added_tokens_decoder().items()) if token.special)
        template = Template(text, tuple(token for token in added if token in text))
    parses_special = not settings.get("split_special_tokens")
    start_id = _start_id(backend, settings)
    own = {key: x for key, x in settings.get("codsworth", {}).items() if key in ("plain_size", "parses_documents")}
    return Tokenizer(backend, end_id, parses_special, start_id, separator_id, template, **own)


def own_template_text(folder: Path) -> str | None:
    """The chat template in a tokenizer's folder, made to give the same text whichever marks documents get."""
    settings = _settings(folder)
    text = settings.get("chat_template")
    if (folder / TEMPLATE_FILE).exists():
        text = read_template_file(folder / TEMPLATE_FILE)
    elif isinstance(text, list):  # Some models have another one for tools.
        text = next((one["template"] for one in text if one["name"] == "default"), None)
    if not text or _is_ours(settings):
        return text
    marks = {name: _named(settings, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    used = {name: json.dumps(token, ensure_ascii=False) for name, token in marks.items() if token and name in text}
    return "".join(f"{{% set {name} = {token} %}}\n" for name, token in used.items()) + text


def _settings(folder: Path) -> Json:
    config, tokens, own = (
        read_json(folder / f"{name}.json", {}) for name in ("config", "special_tokens_map", "tokenizer_config")
    )
    return config | tokens | own


def _is_ours(settings: Json) -> bool:
    """As save() writes it, with the marks that training used."""
    return bool(settings.get("split_special_tokens") or "plain_size" in settings.get("codsworth", {}))


def _named(settings: Json, key: str) -> str | None:
    token = settings.get(key)
    return token["content"] if isinstance(token, dict) else token


def _start_id(backend: tokenizers.Tokenizer, settings: Json) -> int | None:
    """What the tokenizer itself puts before a text, as Llama's and Gemma's do. An encoder's [CLS] is no start token."""
    backend.no_padding()
    added = backend.post_process(backend.encode("", add_special_tokens=False))
    if len(added.ids) == 1:  # It may as well stand after the text, as T5's does.
        marked = backend.post_process(backend.encode(added.tokens[0], add_special_tokens=False))
        return added.ids[0] if marked.special_tokens_mask[0] else None
    is_named = bool(added.ids) and added.tokens[0] == _named(settings, "bos_token") != _named(settings, "cls_token")
    return added.ids[0] if is_named else None


def byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    words = pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend


def _byte_vocab() -> dict[str, int]:
    """The byte-level alphabet spells a visible byte as itself, and the others in order from U+0100."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = sorted(set(range(256)) - set(visible.values()))
    return visible | dict(zip(alphabet[len(visible) :], others))
