"""The checkpoint that a branch starts from."""

from pathlib import Path

from codsworth.config.recipe import changed, run_path
from codsworth.config.schema import Config
from codsworth.errors import UserError
from codsworth.run import checkpoints
from codsworth.run.folder import RunFolder


def with_parent_located(config: Config) -> Config:
    """For opening a branch's corpus: its tokenizer is its parent's, or its own once retention has taken the parent."""
    if not (parent := config.init.checkpoint):
        return config
    folder = RunFolder(run_path(config))
    if not Path(parent).expanduser().exists() and (steps := checkpoints.steps_in(folder / "checkpoints")):
        own = str(checkpoints.path_of(folder / "checkpoints", steps[-1]))
        store = config.data.dir or folder.provenance()["data"]["stores"][0]
        return changed(config, init={"checkpoint": own}, data={"dir": store})
    if not Path(parent := checkpoints.locate(parent), checkpoints.STATE).exists():
        raise UserError(
            f"init.checkpoint={parent} is not a checkpoint. Name one such as RUN/checkpoints/step_00000100."
        )
    return changed(config, init={"checkpoint": parent})
