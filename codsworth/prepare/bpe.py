"""Learning a byte-level BPE tokenizer from a corpus."""

import re
from collections.abc import Iterable, Iterator

from tokenizers import models, pre_tokenizers, trainers

from codsworth.data.tokenizer import END, Tokenizer, byte_level

_LONG_WORD = re.compile(r"(?<![^\W\d_])[^\W\d_]{256,}|(?<!\d)\d{256,}|(?<![^\s\w])[^\s\w]{256,}")
_LONG_STRETCH = re.compile(r"(?<!\S)\S{256}")
AFFORDABLE = 10**9  # the sum of the long words' squared lengths, in bytes, that takes the trainer about a second
SHORT_WORD = 64  # bytes
UNSPACED_BYTES_PER_ID = 256


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    backend, alphabet = byte_level(models.BPE()), sorted(pre_tokenizers.ByteLevel.alphabet())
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
                step, kept = SHORT_WORD * len(word[0]) // size, max(0, most_bytes) * len(word[0]) // size
                yield from (word[0][at : at + step] for at in range(0, min(len(word[0]), kept), step))
                start, most_bytes = word.end(), most_bytes - size
        yield text[start:]
