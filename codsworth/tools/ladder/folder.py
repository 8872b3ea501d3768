# SHIM: use codsworth.tools.ladder.ladder_dir.LadderDir(run_path(config))
from codsworth.checkpoint.locate import run_path
from codsworth.config.schema import Config
from codsworth.tools.ladder.ladder_dir import LadderDir as LadderFolder


def folder_of(ladder: Config) -> LadderFolder:
    return LadderFolder(run_path(ladder))
