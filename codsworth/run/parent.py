"""Whose tokenizer a run takes: its parent's, its model's, or its own."""

from pathlib import Path

from codsworth.config.recipe import changed, run_path
from codsworth.config.schema import Config
from codsworth.data.prepare.build import is_finished
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer, tokenizer_files
from codsworth.errors import UserError
from codsworth.run import checkpoints
from codsworth.run.folder import RunFolder


def with_parent_located(config: Config) -> Config:
    """For opening a branch's corpus: its tokenizer is its parent's, or its own once retention has taken the parent."""
    if config.model.weights == "fresh" and not _borrows_tokenizer(config):
        config = changed(config, model={"name": None})
    if not (parent := config.init.checkpoint):
        return config
    folder = RunFolder(run_path(config))
    if not Path(parent).expanduser().exists() and (steps := checkpoints.steps_in(folder.checkpoints)):
        own = str(checkpoints.path_of(folder.checkpoints, steps[-1]))
        store = config.data.dir or str(folder.corpus().folders[0])
        return changed(config, init={"checkpoint": own}, data={"dir": store})
    if not Path(parent := checkpoints.locate(parent), checkpoints.STATE).exists():
        raise UserError(
            f"init.checkpoint={parent} is not a checkpoint. Name one such as RUN/checkpoints/step_00000100."
        )
    return changed(config, init={"checkpoint": parent})


def expected_tokenizer_size(config: Config) -> int:
    """The run's number of ids, without preparing its corpus."""
    data = config.data
    if config.model.vocab_size != "auto":
        return config.model.vocab_size
    if data.dir and is_finished(Path(data.dir).expanduser()):
        return Store(data.dir).manifest["vocab_size"]
    if data.tokenizer not in ("auto", "bpe"):
        return load_tokenizer(data.tokenizer).size
    return (
        load_tokenizer(config.model.name).size if config.model.name and _borrows_tokenizer(config) else data.vocab_size
    )


def _borrows_tokenizer(config: Config) -> bool:
    """Fresh weights are bound to no tokenizer. They take their architecture's only if nothing else names one."""
    data = config.data
    if data.tokenizer != "auto" or data.mixture or not config.model.name or not tokenizer_files(config.model.name):
        return False
    if data.dir and is_finished(Path(data.dir).expanduser()):
        return Store(data.dir).manifest["tokenizer"] == load_tokenizer(config.model.name).fingerprint
    return True
