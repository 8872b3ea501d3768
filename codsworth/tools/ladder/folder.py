"""A ladder's folder, and whether a config may go on in it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from codsworth.checkpoint.run_dir import LADDER, RunDir
from codsworth.config.compose import read_config, to_yaml
from codsworth.config.recipe import changed, differing_keys, recipe_hash, run_path, value
from codsworth.config.schema import Config
from codsworth.data.store import MANIFEST
from codsworth.errors import UserError
from codsworth.files import check_format, read_json, write_text
from codsworth.tools.ladder.rungs import rung

FORMAT = 1
FINDINGS, TABLE, PLOT, PREDICTED = "ladder.json", "ladder.md", "ladder.png", "predicted.yaml"
RESULTS = (FINDINGS, TABLE, PLOT, PREDICTED)

Findings = dict[str, Any]  # the content of ladder.json


@dataclass(frozen=True)
class LadderFolder:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def exists(self) -> bool:
        return (self / LADDER).exists()

    def config(self) -> Config:
        """As the last launch had it."""
        return read_config(self / LADDER)

    def findings(self) -> Findings | None:
        """None until the rungs of the last launch have ended."""
        if not (self / FINDINGS).exists():
            return None
        found = read_json(self / FINDINGS)
        if not (isinstance(found, dict) and isinstance(found.get("format"), int)):
            raise UserError(f"{self / FINDINGS} is not ours. Move it, and run the ladder's command again.")
        check_format(self / FINDINGS, found["format"], FORMAT)
        return found

    def begun(self) -> dict[int, RunDir]:
        """By size, the rungs that have taken a step, whether or not the last launch named them."""
        named = {path.name.removeprefix("size-"): RunDir(path) for path in self.path.glob("size-*")}
        return dict(sorted((int(size), run) for size, run in named.items() if size.isdecimal() and run.has_steps()))

    def check(self, ladder: Config) -> None:
        """Refuse a folder that is something else, or whose rungs were trained or scored in another way."""
        if not self.exists():
            if taken := self._someone_elses():
                raise UserError(f"{self.path} has a {taken[0]} and is not a ladder's folder. Choose another run.dir.")
            return
        self.findings()
        for size, run in self.begun().items():
            before, now = run.config(), rung(ladder, size)
            keys = [*differing_keys([before, now], corpus=False), "eval.max_tokens"]
            if "train.steps" in keys:  # These are what the user chose it by.
                before, now = replace(before, ladder=self.config().ladder), replace(now, ladder=ladder.ladder)
                keys += ["ladder.tokens_per_parameter", "ladder.scale_batch"]
            if keys := [key for key in keys if value(before, key) != value(now, key)]:
                changes = "".join(f"\n  {key}: {value(before, key)} there, {value(now, key)} now" for key in keys)
                raise UserError(
                    f"{self.path} holds a ladder with other settings. For its rung {run.path.name}:{changes}\n"
                    f"To go on with it, undo these or use --config {self / LADDER}. Or choose another run.dir."
                )

    def check_data(self, ladder: Config, fingerprint: str) -> None:
        for size, run in self.begun().items():
            run.check_data(rung(ladder, size), fingerprint)

    def claim(self, ladder: Config) -> None:
        """Results of other sizes must not pass for this launch's. They can be had again at no cost."""
        if self.exists() and _question(self.config()) != _question(ladder):
            for name in RESULTS:
                (self / name).unlink(missing_ok=True)
        write_text(self / LADDER, to_yaml(changed(ladder, ladder={"fit_only": False}, train={"stop_at": None})))

    def _someone_elses(self) -> list[str]:
        names = ("provenance.json", "config.yaml", MANIFEST, *RESULTS)
        runs = [f"run called {path.parent.name}" for path in sorted(self.path.glob("*/provenance.json"))]
        return [*(name for name in names if os.path.lexists(self / name)), *runs]


def folder_of(ladder: Config) -> LadderFolder:
    return LadderFolder(run_path(ladder))


def _question(ladder: Config) -> tuple[object, ...]:
    return ladder.ladder.sizes, ladder.ladder.predict, recipe_hash(ladder)
