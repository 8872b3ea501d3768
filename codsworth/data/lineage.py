"""Whose tokenizer and chat template a corpus takes: its model's, another corpus's, or one that is learned."""

from dataclasses import replace
from pathlib import Path

from codsworth.config.schema import Config, DataConfig
from codsworth.config.validation import corpora
from codsworth.data.store import Store
from codsworth.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_files
from codsworth.prepare import origin, sources
from codsworth.prepare.build import is_finished

UNNAMED = ("auto", "bpe")


def tokenizer_owner(config: Config) -> str | None:
    """The model whose tokenizer the run must have."""
    if config.init.checkpoint:
        return config.init.checkpoint
    return config.model.name if config.model.weights == "trained" or _borrows_tokenizer(config) else None


def _borrows_tokenizer(config: Config) -> bool:
    """Fresh weights are bound to no tokenizer. They take their architecture's only if nothing else names one."""
    data = config.data
    if data.tokenizer != "auto" or data.mixture or not config.model.name or not tokenizer_files(config.model.name):
        return False
    if _has_store(data):
        return Store(str(data.dir)).plain_fingerprint == load_tokenizer(config.model.name).without_chat().fingerprint
    return True


def next_corpus(config: Config, owner: str | None, earlier: list[Path]) -> DataConfig:
    """The keys of the corpus after those whose stores are `earlier`. All take the first one's tokenizer."""
    entries = [data for data, _ in corpora(config.data)]
    data = entries[len(earlier)]
    if config.data.mixture and not data.source:
        Store(str(data.dir))  # A mistyped folder must not become the default corpus.
    if data.chat_template == "auto" and (lender := _template_lender(data, owner, entries, earlier)):
        data = replace(data, chat_template=lender)
    if earlier:
        return replace(data, tokenizer=str(earlier[0])) if data.tokenizer in UNNAMED else data
    if data.tokenizer not in UNNAMED:
        return data
    takers = [other for other in entries[1:] if other.source and other.tokenizer in UNNAMED]
    shared = origin.learning_from(data, takers)
    if config.init.checkpoint and owner:
        for candidate in (shared, data):
            if _is_made_for(candidate, owner):
                return candidate  # the store that the parent run made
    if owner and data.tokenizer == "auto":
        return replace(data, tokenizer=owner)
    if len(entries) == 1 or _has_store(data) or "tokenizer" in config.data.mixture[0]:
        return data
    lender = _tokenizer_at_hand(entries[1:])
    if data.tokenizer == "auto" and lender and not _is_made_for(shared, lender):
        return replace(data, tokenizer=lender)
    return shared


def stand_in_tokenizer(config: Config, owner: str | None) -> Tokenizer:
    """One with the special tokens that the run's will have, without preparing anything."""
    entries = [data for data, _ in corpora(config.data)]
    return load_tokenizer(owner or _tokenizer_at_hand(entries) or "bytes", entries[0].end_token)


def _template_lender(data: DataConfig, owner: str | None, entries: list[DataConfig], earlier: list[Path]) -> str | None:
    """Who has the template that goes with a borrowed tokenizer, since a store of plain text keeps none."""
    if data.tokenizer not in UNNAMED or not (owner or len(entries) > 1):
        return None
    if chat := next((folder for folder in earlier if Store(folder).has_masks), None):
        return None if _has_store(data) else str(chat)
    named = [(entry.tokenizer, entry.end_token) for entry in entries if entry.tokenizer not in UNNAMED]
    lenders = [(owner, "auto")] if owner else named[:1]
    return next((name for name, end in lenders if load_tokenizer(name, end).template), None)


def _tokenizer_at_hand(entries: list[DataConfig]) -> str | None:
    """The first that is named, or that a finished store holds."""
    names = (str(data.dir) if _has_store(data) else data.tokenizer for data in entries)
    return next((name for name in names if name not in UNNAMED), None)


def _has_store(data: DataConfig) -> bool:
    return bool(data.dir) and is_finished(Path(str(data.dir)).expanduser())


def _is_made_for(data: DataConfig, owner: str) -> bool:
    try:
        folder = origin.store_path(data)
    except sources.Missing:
        return False
    return is_finished(folder) and Store(folder).has_vocabulary_of(load_tokenizer(owner))


def expected_tokenizer_size(config: Config) -> int:
    """The run's number of ids, without preparing its corpus."""
    data = config.data
    if config.model.vocab_size != "auto":
        return config.model.vocab_size
    if _has_store(data):
        return Store(str(data.dir)).manifest["vocab_size"]
    if data.tokenizer not in UNNAMED:
        return load_tokenizer(data.tokenizer).size
    return load_tokenizer(str(config.model.name)).size if _borrows_tokenizer(config) else data.vocab_size
