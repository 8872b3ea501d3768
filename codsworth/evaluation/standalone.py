"""Scoring a model that lies on disk or on the hub, outside any training run."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.ancestry import run_of
from codsworth.config.keys import changed
from codsworth.config.schema import Config, DataConfig, EvalConfig
from codsworth.config.stages import corpus_names, stage_at
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.data.tokenizer import Tokenizer
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.evaluation.scoring import Scorer
from codsworth.evaluation.tasks import Item
from codsworth.evaluation.validation import Validation
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import hidden_size
from codsworth.model.loss import ModelWithLoss
from codsworth.model.pretrained import Pretrained
from codsworth.tuning import memory
from codsworth.tuning.mode import ComputeMode

Scores = dict[str, dict[str, float]]
BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}
LOSS_CHUNK = {"cpu": 256, "cuda": 4096}


@dataclass(frozen=True)
class Text:
    """What to validate on, and how. Whatever the user left open is as in the checkpoint's run."""

    corpus: Corpus
    data: DataConfig
    seq_len: int | None  # None is the model's own context
    max_tokens: int | Literal["all"]
    weights: tuple[float, ...]  # of the corpora

    def identity(self) -> list[object]:
        """All that a score depends on, apart from the model."""
        layout = [self.data.packing, self.data.mask_documents, self.seq_len, self.max_tokens]
        return [self.corpus.fingerprint, *layout, *filter(None, corpus_names(self.data))]


def validation_text(name: str, config: Config, world: World) -> Text:
    """What the config names, or else what the checkpoint's run was validated on. Every rank must call this."""
    data, max_tokens, run = config.data, config.eval.max_tokens, run_of(name)
    trained = _data_state(name)
    seq_len = config.eval.seq_len or trained.get("seq_len")
    if run and max_tokens == EvalConfig.max_tokens:
        max_tokens = run.config().eval.max_tokens
    if data.val_source and not data.source:  # A store has both splits, and only the second is read.
        data = replace(data, source=data.val_source)
    if run and not (data.source or data.dir or data.mixture):
        corpus, data = run.corpus(), run.config().data
        weights = stage_at(run.config(), trained.get("step", 1)).weights
    else:
        corpus = open_corpus(changed(replace(config, data=data), model={"name": name}), world, training=False)
        weights = tuple(corpus.weights)
    return Text(corpus, data, seq_len, max_tokens, weights)


def score_model(
    loaded: LoadedModel,
    tokenizer: Tokenizer,
    text: Text | None,
    tasks: dict[str, list[Item]],
    config: Config,
    world: World,
) -> Scores:
    mode = ComputeMode(world.device, "fp32" if config.train.precision == "auto" else config.train.precision)
    kind = "cpu" if world.device.type == "cpu" else "cuda"
    module = ModelWithLoss(loaded.model.to(world.device), mode.dtype, LOSS_CHUNK[kind]).eval()
    room = memory.tightest_budget(world, config.train.memory_limit).room - module.chunk * loaded.vocab_size * 8
    # One block's activations, a mask, and any logits that cannot be chunked.
    floats = 32 * hidden_size(loaded.model) + 2 * loaded.context + (0 if module.chunked else 3 * loaded.vocab_size)
    tokens = max(1, min(BATCH_TOKENS[kind], memory.rounded(room) // (4 * floats)))
    scores = {}
    if text:
        seq_len = text.seq_len or loaded.context
        limit = loaded.model.context_limit if isinstance(loaded.model, Pretrained) else None
        if limit and seq_len > limit:
            raise UserError(f"{loaded.config.name} has a context of {limit}. Score it at that eval.seq_len or less.")
        batch_size = max(1, tokens // seq_len)
        validation = Validation(text.corpus, text.data, text.weights, seq_len, text.max_tokens, batch_size)
        scores["val"] = validation.run(module, mode, world)
        perplexity = math.exp(min(scores["val"]["val_loss"], 700))  # A float holds no more.
        scores["val"] |= {"perplexity": perplexity, "coverage": validation.coverage}
    with mode.autocast():
        return scores | Scorer(loaded, module, tokenizer, tokens).run(tasks, world, config.eval.scheduler)


def _data_state(name: str) -> dict[str, int]:
    """The step of a checkpoint of ours, and its context then."""
    path = Path(name).expanduser()
    if not (path / checkpoints.STATE).exists():
        return {}
    return checkpoints.read_state(path, verify=lambda file: False)["parts"]["data"]
