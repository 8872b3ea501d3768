"""What a run's data owes to the past: the checkpoint that it branches from, and the version that began it."""

from pathlib import Path

from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.recipe import changed, run_path
from codsworth.config.schema import Config
from codsworth.errors import UserError

LEARNS_FROM_ALL = 3  # the conventions since which a mixture's tokenizer is learned from all of its corpora


def with_parent_located(config: Config) -> Config:
    """For opening a run's corpus. A branch's tokenizer is its parent's, or its own once retention has taken that."""
    folder, data = RunDir(run_path(config)), config.data
    if data.mixture and folder.has_steps() and folder.conventions() < LEARNS_FROM_ALL:
        first, *others = data.mixture
        config = changed(config, data={"mixture": ({"tokenizer": data.tokenizer} | first, *others)})
    if not (parent := config.init.checkpoint):
        return config
    if not Path(parent).expanduser().exists() and (steps := checkpoints.steps_in(folder.checkpoints)):
        own, stores = str(checkpoints.path_of(folder.checkpoints, steps[-1])), list(map(str, folder.corpus().folders))
        entries = [{"dir": store} | entry for store, entry in zip(stores, config.data.mixture)]
        where = {"dir": data.dir or stores[0], "mixture": (*entries, *data.mixture[len(entries) :])}
        return changed(config, init={"checkpoint": own}, data=where)
    if not Path(parent := checkpoints.locate(parent), checkpoints.STATE).exists():
        is_model = Path(parent, "config.json").exists()
        way = f"Use model=pretrained model.name={parent}" if is_model else "Name one such as RUN/checkpoints/latest"
        raise UserError(f"init.checkpoint={parent} is not a checkpoint. {way}.")
    return changed(config, init={"checkpoint": parent})
