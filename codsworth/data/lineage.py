"""Whose tokenizer and chat template a corpus takes: its model's, another corpus's, or the ones that its keys name."""

import os
from dataclasses import replace
from pathlib import Path

from codsworth.config.checks import corpora
from codsworth.config.schema import Config, DataConfig
from codsworth.data.chat import open_chat
from codsworth.data.store import Store, is_finished, read_origin
from codsworth.data.templates import DEFAULT, TEMPLATE_FILE, Template, read_template_file
from codsworth.data.tokenizer import TOKENIZER_FILES, Tokenizer, inherited_files, load_tokenizer
from codsworth.errors import UserError

UNNAMED = ("auto", "bpe")  # values of data.tokenizer


def tokenizer_owner(cfg: Config) -> str | None:
    """The model whose tokenizer the run must have."""
    return cfg.init.checkpoint or (cfg.model.name if cfg.model.is_pretrained or _borrows_tokenizer(cfg) else None)


def _borrows_tokenizer(cfg: Config) -> bool:
    """Fresh weights are bound to no tokenizer. They take their architecture's only if nothing else names one."""
    model = cfg.model.name
    data = cfg.data
    if data.tokenizer != "auto" or data.mixture or not model or not inherited_files(model, TOKENIZER_FILES):
        return False
    return not is_finished(data.dir) or Store(str(data.dir)).has_vocabulary_of(load_tokenizer(model))


def expected_tokenizer_size(cfg: Config) -> int:
    """The run's number of ids, without preparing its corpus."""
    data = cfg.data
    if cfg.model.vocab_size != "auto":
        return cfg.model.vocab_size
    if is_finished(data.dir):
        return Store(str(data.dir)).manifest["vocab_size"]
    name = cfg.model.name if _borrows_tokenizer(cfg) else data.tokenizer
    return data.vocab_size if name in UNNAMED else load_tokenizer(str(name)).size


def tokenizer_at_hand(mixture: list[DataConfig]) -> str | None:
    """The first that is named, or that a finished store holds."""
    names = (data.dir if is_finished(data.dir) else data.tokenizer for data in mixture)
    return next((name for name in names if name not in UNNAMED), None)


def next_corpus(mixture: list[DataConfig], owner: str | None, earlier: list[Path]) -> DataConfig:
    """The keys of the corpus after those whose stores are `earlier`. All take the first one's tokenizer."""
    data = mixture[len(earlier)]
    if data.tokenizer not in UNNAMED:
        return data
    if data.chat_template == "auto":  # A store of plain text keeps no template, so its tokenizer brings none.
        data = replace(data, chat_template=_template_lender(data, owner, mixture, earlier) or "auto")
    return replace(data, tokenizer=str(earlier[0])) if earlier else data


def _template_lender(data: DataConfig, owner: str | None, mixture: list[DataConfig], earlier: list[Path]) -> str | None:
    if chat := next((folder for folder in earlier if os.path.exists(f"{folder}/{TEMPLATE_FILE}")), None):
        return None if is_finished(data.dir) else str(chat)
    named = [(entry.tokenizer, entry.end_token) for entry in mixture if entry.tokenizer not in UNNAMED]
    lenders = [(owner, "auto")] if owner else named[:1]
    return next((name for name, end in lenders if load_tokenizer(name, end).template), None)


def wanted_template(data: DataConfig) -> tuple[Template, str]:
    """The template that data.chat_template stands for, and what to call it."""
    name = data.chat_template
    key = f"data.chat_template={name}"
    if name == "auto" and data.tokenizer not in UNNAMED:
        return load_tokenizer(data.tokenizer, data.end_token).template or DEFAULT, data.tokenizer
    if name in ("auto", "default"):
        return DEFAULT, key
    path = Path(name).expanduser()
    if path.suffix.lower() in (".jinja", ".jinja2", ".j2") or (path.is_file() and path.suffix != ".json"):
        return Template.written_as(read_template_file(path)), key
    if not (template := load_tokenizer(name).template):
        raise UserError(f"{key} has no chat template. Name a .jinja file or a chat model, or set it to default.")
    return template, key


def template_without_chat_data(cfg: Config, owner: str | None) -> Template | None:
    """A branch keeps its parent's template. This also refuses a broken one before hours of preparation."""
    mixture = corpora(cfg.data)
    for data in mixture:
        if data.chat_template not in ("auto", "default"):
            # Any tokenizer will do that has the special tokens which the run's will have.
            tokenizer = load_tokenizer(owner or tokenizer_at_hand(mixture) or "bytes", mixture[0].end_token)
            fitted(tokenizer, data, is_chat=True)
    if cfg.data.chat_template != "auto":
        return wanted_template(cfg.data)[0]
    return load_tokenizer(owner).template if owner and (cfg.init.checkpoint or cfg.model.is_pretrained) else None


def has_template(store: Store, data: DataConfig) -> bool:
    """Whether it has the chat template that `data` wants, or needs none."""
    return not store.has_masks or read_template_file(store.path / TEMPLATE_FILE) == wanted_template(data)[0].text


def check_tokenizer(store: Store, data: DataConfig) -> None:
    """Refuses a store that was made with another tokenizer or template than `data` names."""
    settings = read_origin(store.path)["settings"]
    made_with = settings.get("tokenizer", "bpe")
    if data.tokenizer == "bpe":
        matches = made_with == "bpe" and settings.get("vocab_size", DataConfig.vocab_size) == data.vocab_size
    elif data.tokenizer == "auto" or (data.tokenizer == made_with and not Path(data.tokenizer).exists()):
        matches = True  # A hub name is taken on trust, so that a finished store needs no network.
    else:
        matches = store.has_vocabulary_of(load_tokenizer(data.tokenizer, data.end_token))
    if not matches:
        raise UserError(
            f"The store {store.path} was made with another tokenizer ({made_with}, {store.manifest['vocab_size']} ids) "
            f"than {data.tokenizer}. Use that one, or choose another data.dir."
        )
    if data.chat_template != "auto" and not has_template(store, data):
        raise UserError(
            f"The store {store.path} was made with another chat template than that of {data.chat_template}. Choose "
            f"another data.dir, or keep its own with data.chat_template={store.path}."
        )


def fitted(tokenizer: Tokenizer, data: DataConfig, is_chat: bool) -> Tokenizer:
    """Only a store of conversations has a template and its tokens. So plain text is the same store beside chat data."""
    if not is_chat:
        return tokenizer.without_chat().with_marks(data)
    template, name = wanted_template(data)
    return open_chat(tokenizer.with_template(template).with_marks(data), name).tokenizer
