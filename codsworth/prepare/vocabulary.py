"""The tokenizer that a new store gets: the one that is named, or one that is learned from the text."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from codsworth.config.schema import DataConfig
from codsworth.data.bpe import train_bpe
from codsworth.data.chat import open_chat, wanted_template
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.prepare import messages, origin, pretokenized
from codsworth.prepare.documents import documents, reading
from codsworth.prepare.streams import Input

BPE_CHARACTERS = 32_000_000  # bpe learns from this much of the start of the corpus


def given_tokenizer(data: DataConfig, inputs: list[Input], is_chat: bool) -> Tokenizer | None:
    """None if it is to be learned."""
    of_ids = [source for source in inputs if source.format == "bin"]
    if data.tokenizer in ("auto", "bpe"):
        if of_ids:
            raise UserError(
                f"{of_ids[0].name} holds ids already. Set data.tokenizer to the one that made it, such as gpt2."
            )
        return None
    tokenizer = _fitted(load_tokenizer(data.tokenizer, data.end_token), data, is_chat)
    for source in of_ids:
        with reading(source):
            pretokenized.check(source, data, tokenizer)
    return tokenizer


def learn_tokenizer(data: DataConfig, inputs: list[Input], is_chat: bool) -> Tokenizer:
    """Each corpus of a mixture gets an equal say, so that runs which differ in their weights share their stores."""
    corpora = [(data, inputs), *((other, origin.find_inputs(other)["train"].inputs) for other in origin.peers(data))]
    texts = (_opening(_texts(*corpus), BPE_CHARACTERS // len(corpora)) for corpus in corpora)
    return _fitted(train_bpe(chain.from_iterable(texts), data.vocab_size), data, is_chat)


def _fitted(tokenizer: Tokenizer, data: DataConfig, is_chat: bool) -> Tokenizer:
    """Only a store of conversations has a template and its tokens. So plain text is the same store beside chat data."""
    if not is_chat:
        return tokenizer.without_chat().with_marks(data.start_token, data.end_token)
    template, name = wanted_template(data)
    tokenizer = tokenizer.with_template(template).with_marks(data.start_token, data.end_token)
    open_chat(tokenizer, name)
    return tokenizer


def _texts(data: DataConfig, inputs: list[Input]) -> Iterator[str]:
    is_chat = messages.is_chat(inputs, data)
    for source in inputs:
        if is_chat:
            for conversation in messages.conversations(source, data, Counter()):
                yield from chain.from_iterable(message.values() for message in conversation.messages)
        elif source.format != "bin":
            for document in documents(source, data, 0, Counter()):
                yield from map(str, document.pieces)


def _opening(texts: Iterator[str], characters: int) -> Iterator[str]:
    for text in texts:
        yield text[:characters]
        if (characters := characters - len(text)) <= 0:
            return
