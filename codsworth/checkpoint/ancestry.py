"""Which run a checkpoint came from."""

from pathlib import Path

from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.run_dir import RunDir

MEAN_OF = "mean_of"  # in the state.json of an average: the paths of its checkpoints, with the latest step last


def averaged(checkpoint: str | Path) -> list[str]:
    """The checkpoints that this one is the mean of, if it is."""
    path = Path(checkpoint).expanduser()
    if not (path / checkpoints.STATE).exists():
        return []
    return checkpoints.read_state(path, verify=lambda file: False).get(MEAN_OF, [])


def run_of(checkpoint: str | Path) -> RunDir | None:
    """The run that holds it, or for an average, the one that holds the last of its checkpoints."""
    holding = _holding(checkpoint)
    return holding or next((_holding(last) for last in averaged(checkpoint)[-1:]), None)


def _holding(checkpoint: str | Path) -> RunDir | None:
    run = RunDir(Path(checkpoint).expanduser().resolve().parent.parent)
    return run if run.exists() else None
