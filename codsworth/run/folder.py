"""A run folder, and whether a config may go on in it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from codsworth.cluster.requeue import is_queued
from codsworth.config.compose import read_config
from codsworth.config.recipe import differing_keys, value
from codsworth.config.schema import Config
from codsworth.data.corpus import Corpus
from codsworth.errors import UserError
from codsworth.files import check_format, read_json

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def existing(path: str | Path) -> "RunFolder":
        folder = RunFolder(Path(path).expanduser())
        if not folder.exists():
            raise UserError(f"{path} is not a run folder. Name one that holds a config.yaml.")
        folder.provenance()
        return folder

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def metrics(self) -> Path:
        return self / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self / "checkpoints"

    def exists(self) -> bool:
        return (self / "config.yaml").exists() and (self / "provenance.json").exists()

    def has_steps(self) -> bool:
        metrics = self / "metrics.jsonl"
        return self.exists() and (
            any((self / "checkpoints").glob("*step_*")) or (metrics.exists() and metrics.stat().st_size > 0)
        )

    def is_finished(self) -> bool:
        return (self / "summary.json").exists()

    def finished_notice(self) -> str:
        return f"{self.path} has already finished. For a fresh run of the same recipe, add run.tag=NAME."

    def pulse(self) -> bytes | None:
        """Changes every few seconds while a job is working here."""
        try:
            return (self / "lock").read_bytes()
        except OSError:
            return None

    def awaits_slurm(self) -> bool:
        """Whether the job that last worked here is still in the queue, to come back."""
        jobs = []
        with suppress(OSError, ValueError, TypeError):
            jobs.append(json.loads(self.pulse() or b"")["job"][0])
        with suppress(OSError):
            jobs.append(read_json(self / "requeues.json")["job"])
        return any(map(is_queued, jobs))

    def corpus(self) -> Corpus:
        """The stores that the run last read."""
        data = self.provenance()["data"]
        corpus = Corpus.open([Path(store) for store in data["stores"]], data["weights"])
        if corpus.fingerprint != data["fingerprint"]:
            raise UserError(f"{data['stores'][0]} is no longer the store that {self.path} was trained on. Restore it.")
        return corpus

    def config(self) -> Config:
        return read_config(self / "config.yaml")

    def provenance(self) -> dict[str, Any]:
        found = read_json(self / "provenance.json")
        check_format(self.path, found["format"], FORMAT)
        return found

    def check_recipe(self, config: Config) -> None:
        if not (self / "provenance.json").exists():
            if taken := [
                name for name in ("config.yaml", "code", "checkpoints", "metrics.jsonl") if (self / name).exists()
            ]:
                raise UserError(f"{self.path} has a {taken[0]} and is not a run folder. Choose another run.dir.")
        elif self.provenance() and self.has_steps():
            saved = self.config()
            if keys := differing_keys([saved, config], corpus=False):
                changes = "".join(f"\n  {key}: {value(saved, key)} there, {value(config, key)} now" for key in keys)
                raise UserError(
                    f"{self.path} holds a run with another recipe:{changes}\n"
                    "Undo these to resume it, choose another run.dir, or branch from it with init.checkpoint."
                )

    def check_data(self, config: Config, fingerprint: str) -> None:
        if self.has_steps() and (before := self.provenance()["data"]["fingerprint"]) != fingerprint:
            keys = ", ".join(differing_keys([self.config(), config])) or "the files' content"
            raise UserError(
                f"{self.path} was trained on other data (fingerprint {before[:12]}, now {fingerprint[:12]}; "
                f"changed: {keys}). Point data.dir at the original store, or start a fresh run with run.tag or run.dir."
            )
