"""A ladder's folder, and whether a config may resume in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codsworth.checkpoint.migrate import read_config
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import changed, describe_changes, differing_keys
from codsworth.config.schema import Config
from codsworth.config.yaml_files import LADDER, to_yaml
from codsworth.data.store import MANIFEST
from codsworth.errors import UserError
from codsworth.files import read_versioned, write_text
from codsworth.ladder.rungs import rung

FORMAT = 1
OUTPUTS = RESULTS, TABLE, PLOT, PREDICTED = "ladder.json", "ladder.md", "ladder.png", "predicted.yaml"

Results = dict[str, Any]  # the content of ladder.json


@dataclass
class LadderDir:
    path: Path

    def exists(self) -> bool:
        return (self.path / LADDER).exists()

    def config(self) -> Config:
        """As the last launch had it."""
        return read_config(self.path / LADDER)

    def results(self) -> Results | None:
        """None until the rungs of the last launch have ended."""
        return read_versioned(file, FORMAT) if (file := self.path / RESULTS).exists() else None

    def begun(self) -> dict[int, RunDir]:
        """By size, the rungs that have taken a step, whether or not the last launch named them."""
        named = {path.name.removeprefix("size-"): RunDir(path) for path in self.path.glob("size-*")}
        return dict(sorted((int(size), run) for size, run in named.items() if size.isdecimal() and run.has_steps()))

    def check(self, ladder: Config) -> None:
        """Refuse a folder that is something else, or whose rungs were trained or scored in another way."""
        if not self.exists():
            for name in "provenance.json", "*/provenance.json", "config.yaml", MANIFEST, *OUTPUTS:
                for path in self.path.glob(name):
                    raise UserError(
                        f"{self.path} has a {path.relative_to(self.path)} and is not a ladder's folder. "
                        "Choose another run.dir."
                    )
            if ladder.ladder.fit_only:
                raise UserError(f"{self.path} holds no ladder to fit. Check run.dir, or remove ladder.fit_only.")
        self.results()
        for size, run in self.begun().items():
            before = run.config()
            now = rung(ladder, size)
            if changes := describe_changes(before, now, [*differing_keys([before, now], False), "eval.max_tokens"]):
                changes += describe_changes(
                    self.config(), ladder, ["ladder.tokens_per_parameter", "ladder.scale_batch"]
                )
                raise UserError(
                    f"{self.path} holds a ladder with other settings. For its rung {run.path.name}:{changes}\n"
                    f"To resume it, undo these or use --config {self.path / LADDER}. Or choose another run.dir."
                )

    def save_config(self, ladder: Config) -> None:
        """Results for other sizes must not pass for this launch's. They can be fitted again at no cost."""
        ladder = changed(ladder, ladder={"fit_only": False}, train={"stop_at": None})
        if self.exists() and ((saved := self.config()).ladder != ladder.ladder or differing_keys([saved, ladder])):
            for name in OUTPUTS:
                (self.path / name).unlink(missing_ok=True)
        write_text(self.path / LADDER, to_yaml(ladder))
