"""The tokenizer that a new store gets: one that is named or borrowed, or one that is learned from the text."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tokenizers import models, pre_tokenizers, trainers

from codsworth.config.checks import corpora
from codsworth.config.schema import Config, DataConfig
from codsworth.data.lineage import UNNAMED, fitted, tokenizer_at_hand
from codsworth.data.store import Store, is_finished
from codsworth.data.tokenizer import END, Tokenizer, byte_level, load_tokenizer
from codsworth.errors import UserError
from codsworth.prepare import messages, origin, pretokenized
from codsworth.prepare.documents import documents, reading
from codsworth.prepare.sources import Missing
from codsworth.prepare.streams import Input

BPE_CHARACTERS = 32_000_000  # bpe learns from this much of the start of the corpus

_LONG_WORD = re.compile(r"(?<![^\W\d_])[^\W\d_]{256,}|(?<!\d)\d{256,}|(?<![^\s\w])[^\s\w]{256,}")
_LONG_STRETCH = re.compile(r"(?<!\S)\S{256}")
AFFORDABLE = 10**9  # the sum of the long words' squared lengths, in bytes, that takes the trainer about a second
SHORT_WORD = 64  # bytes
UNSPACED_BYTES_PER_ID = 256


def choose_tokenizer(data: DataConfig, cfg: Config, owner: str | None) -> DataConfig:
    """The keys of the first corpus, where they name no tokenizer. It borrows one, or learns from the whole mixture."""
    others = corpora(cfg.data)[1:]
    takers = [other for other in others if other.source and other.tokenizer in UNNAMED]
    shared = replace(data, mixture=tuple(map(origin.settings_of, takers)))
    if cfg.init.checkpoint and owner:
        for candidate in (shared, data):
            if _is_made_with(candidate, owner, cfg):
                return candidate  # the store that the parent run made
    if owner and data.tokenizer == "auto":
        return replace(data, tokenizer=owner)
    if not others or is_finished(data.dir) or "tokenizer" in cfg.data.mixture[0]:
        return data
    if data.tokenizer == "auto" and (lender := tokenizer_at_hand(others)) and not _is_made_with(shared, lender, cfg):
        return replace(data, tokenizer=lender)
    return shared


def _is_made_with(data: DataConfig, tokenizer: str, cfg: Config) -> bool:
    try:
        folder = origin.store_path(data, cfg.run.dir)
    except Missing:
        return False
    return is_finished(folder) and Store(folder).has_vocabulary_of(load_tokenizer(tokenizer))


def given_tokenizer(data: DataConfig, inputs: list[Input], is_chat: bool) -> Tokenizer | None:
    """None if it is to be learned."""
    tokenizer = None
    if data.tokenizer not in UNNAMED:
        tokenizer = fitted(load_tokenizer(data.tokenizer, data.end_token), data, is_chat)
    for source in inputs:
        if source.format == "bin":
            if not tokenizer:
                raise UserError(f"{source.name} holds ids already. Set data.tokenizer to the one that made it.")
            with reading(source):
                pretokenized.check(source, data, tokenizer)
    return tokenizer


def learn_tokenizer(data: DataConfig, inputs: list[Input], is_chat: bool) -> Tokenizer:
    """Each corpus of a mixture gets an equal say, so that runs which differ in their weights share their stores."""
    corpora = [(data, inputs), *((other, origin.find_inputs(other)["train"].inputs) for other in origin.peers(data))]

    def openings() -> Iterator[str]:
        for corpus in corpora:
            left = BPE_CHARACTERS // len(corpora)
            for text in _texts(*corpus):
                yield text[:left]
                if (left := left - len(text)) <= 0:
                    break

    return fitted(train_bpe(openings(), data.vocab_size), data, is_chat)


def _texts(data: DataConfig, inputs: list[Input]) -> Iterator[str]:
    is_chat = messages.is_chat(inputs, data)
    for source in inputs:
        if is_chat:
            for conversation in messages.conversations(source, data, Counter()):
                for one in (*conversation.messages, conversation.variables):
                    yield from (x if isinstance(x, str) else json.dumps(x, default=str) for x in one.values())
        elif source.format != "bin":
            for document in documents(source, data, 0, Counter()):
                yield from map(str, document.pieces)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    backend = byte_level(models.BPE())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_with_short_words(texts, UNSPACED_BYTES_PER_ID * vocab_size), trainer)
    return Tokenizer(backend, 0)


def _with_short_words(texts: Iterable[str], most_bytes: int) -> Iterator[str]:
    """The trainer's time grows with the square of a word's length, and in DNA or Chinese a whole text may be one word.

    A few long words do no harm, and pass as they are. Further ones are cut up. No two pieces are alike, so each takes
    memory, and only the first `most_bytes` of them are learned from.
    """
    cost = 0
    for text in texts:
        start = 0
        for word in _LONG_WORD.finditer(text) if _LONG_STRETCH.search(text) else ():
            size = len(word[0].encode())
            if (cost := cost + size**2) > AFFORDABLE:
                yield text[start : word.start()]
                step = SHORT_WORD * len(word[0]) // size
                kept = max(0, most_bytes) * len(word[0]) // size
                yield from (word[0][at : at + step] for at in range(0, min(len(word[0]), kept), step))
                start = word.end()
                most_bytes -= size
        yield text[start:]
