"""A run folder, and whether a config may go on in it."""

import itertools
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from codsworth import bucket
from codsworth.checkpoint import migrate
from codsworth.checkpoint.checkpoints import MEAN_OF, peek_state
from codsworth.checkpoint.metrics import EVALUATIONS, LARGEST_LOSS, METRICS, is_number, last_record
from codsworth.checkpoint.migrate import read_config
from codsworth.cluster.requeue import is_queued
from codsworth.config.keys import describe_changes, differing_keys
from codsworth.config.schema import Config
from codsworth.config.yaml_files import LADDER
from codsworth.data.corpus import Corpus
from codsworth.data.sampler import Position
from codsworth.data.store import MANIFEST, Store
from codsworth.errors import UserError
from codsworth.files import Json, read_json, read_versioned

FORMAT = 3
# What a run writes after its provenance.json. Without that, any of these is somebody else's.
WRITTEN = (
    *("config.yaml", "code", "checkpoints", METRICS, EVALUATIONS),
    *("plan.json", "report.png", "summary.json", "traces"),
)


@dataclass(frozen=True)
class RunDir:
    path: Path

    @staticmethod
    def existing(path: str | Path) -> "RunDir":
        folder = RunDir(Path(path).expanduser())
        if not folder.exists():
            raise UserError(f"{path} is not a run folder. Name one that holds a config.yaml.")
        folder.provenance()
        return folder

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def metrics(self) -> Path:
        return self / METRICS

    @property
    def checkpoints(self) -> Path:
        return self / "checkpoints"

    @property
    def plan(self) -> Path:
        return self / "plan.json"

    def exists(self) -> bool:
        return (self / "config.yaml").exists() and (self / "provenance.json").exists()

    def has_steps(self) -> bool:
        return self.exists() and (any(self.checkpoints.glob("*step_*")) or bucket.size(self.metrics) > 0)

    def is_finished(self) -> bool:
        return self.exists() and (self / "summary.json").exists()

    def summary(self) -> Json:
        """Empty until the run has finished."""
        return read_json(self / "summary.json", {})

    def has_diverged(self) -> bool:
        """Whether it is unfinished, and its last step was a bad one."""
        last = {} if self.is_finished() else last_record(self.metrics)
        is_finite = all(is_number(x := last.get(name, 0)) and x < LARGEST_LOSS for name in ("loss", "val_loss"))
        return not is_finite or last.get("skipped") == "non-finite"

    def finished_notice(self, config: Config) -> str:
        way = "choose another run.dir" if config.run.dir else "add run.tag=NAME"
        return f"{self.path} has already finished. For a fresh run of the same recipe, {way}."

    def pulse(self) -> bytes:
        """Changes every few seconds while a job is working here."""
        with suppress(OSError):
            return (self / (bucket.LEASE if bucket.url_of(self.path) else "lock")).read_bytes()
        return b""

    def awaits_slurm(self) -> bool:
        """Whether the job that last worked here is still in the queue, to come back."""
        jobs = []
        with suppress(OSError, ValueError, TypeError):
            jobs.append(json.loads(self.pulse())["job"][0])
        with suppress(OSError):
            jobs.append(read_json(self / "requeues.json")["job"])
        return any(map(is_queued, jobs))

    def corpus(self) -> Corpus:
        """The stores that the run last read, wherever they have been moved along with it."""
        data = self.provenance()["data"]
        places = [[path for path in self.whereabouts(store) if (path / MANIFEST).exists()] for store in data["stores"]]
        for folders in itertools.product(*places):
            if (corpus := Corpus.open(list(folders), data["weights"])).fingerprint == data["fingerprint"]:
                return corpus
        lost = next((store for store, found in zip(data["stores"], places) if not found), data["stores"][0])
        raise UserError(
            f"{lost} is gone, or is no longer the store that {self.path} was trained on. Restore it there, or put it "
            "beside the run folder."
        )

    def first_position(self, corpus: Corpus) -> Position:
        """Where in its corpus the run began."""
        record = self.provenance()
        saved = record["data"].get("first_position")
        return Position.from_dict(saved) if saved else migrate.first_position(record, corpus, self.config())

    def whereabouts(self, recorded: str) -> list[Path]:
        """Where a recorded path may be now: there, or with its last parts under a folder that holds this run."""
        path = Path(recorded)
        here = self.path.resolve()
        endings = [Path(*path.parts[start:]) for start in range(1, len(path.parts))]
        moved = [root / ending for ending in endings for root in (here, *here.parents, Path.cwd())]
        places = list(dict.fromkeys(found for found in (path, *moved) if os.path.exists(found)))
        if bucket.is_url(recorded) and (bucket.url_of(here) or not places):  # A run may be downloaded with its store.
            return [path] if (path := bucket.local(recorded)).exists() else []
        if bucket.url_of(here) and not places:  # Or it may have been uploaded with it.
            urls = (bucket.url_of(root / ending) for ending in endings[-3:] for root in here.parents[:2])
            places = list(filter(Path.exists, map(bucket.local, filter(None, urls))))
        return places

    def parent_checkpoint(self) -> Path | None:
        """The very checkpoint that this run branched from, if that still exists."""
        parent = self.provenance()["parent"]
        if not parent:
            return None
        ending = Path(parent["checkpoint"]).parts[-3:]  # RUN/checkpoints/STEP, since every run has such a step
        places = (path for path in self.whereabouts(parent["checkpoint"]) if path.parts[-3:] == ending)
        return next((path for path in places if not self._replaced_parent(run_of(path))), None)

    def parent_run(self) -> "RunDir | None":
        """For a branch. None if it is gone."""
        run = run_of(self.parent_checkpoint() or self.provenance()["parent"]["checkpoint"])
        return None if self._replaced_parent(run) else run

    def _replaced_parent(self, run: "RunDir | None") -> bool:
        """Another run may have taken the parent's folder."""
        return bool(run and self.provenance()["parent"].get("id") not in (None, run.provenance().get("id")))

    def config(self) -> Config:
        return read_config(self / "config.yaml")

    def provenance(self) -> Json:
        return read_versioned(self / "provenance.json", FORMAT)

    def check_recipe(self, config: Config) -> None:
        if not (self / "provenance.json").exists():
            names = bucket.entries(self.path)
            if taken := [name for name in (*WRITTEN, LADDER) if name in names]:
                raise UserError(f"{self.path} has a {taken[0]} and is not a run folder. Choose another run.dir.")
        elif self.provenance() and self.has_steps():
            saved = self.config()
            if keys := differing_keys([saved, config], corpus=False):
                raise UserError(
                    f"{self.path} holds a run with another recipe:{describe_changes(saved, config, keys)}\n"
                    f"To resume it, undo these, or use --config {self / 'config.yaml'} run.dir={self.path}. "
                    "Or choose another run.dir, or branch from it with init.checkpoint."
                )

    def check_data(self, config: Config, fingerprint: str) -> None:
        if not self.has_steps() or (data := self.provenance()["data"])["fingerprint"] == fingerprint:
            return
        cause = ", ".join(differing_keys([self.config(), config])) or "the files, or the code that prepares them"
        raise UserError(
            f"{self.path} was trained on other data (fingerprint {data['fingerprint'][:12]}, now {fingerprint[:12]}; "
            f"changed: {cause}). Point data.dir at the original store, {', '.join(data['stores'])}. If that is gone, "
            "move aside what is in its place, and rebuild it with the run's own code: "
            f"`PYTHONPATH={self / 'code'} python -P -m codsworth prepare --config {self / 'config.yaml'}`. "
            "Or start a fresh run with run.tag or run.dir."
        )


def check_output(output: Path | None, inputs: Iterable[Path | None]) -> None:
    """An --output may replace an earlier one, but no input, nor what describes a run, a checkpoint or a store."""
    if output and output.exists():
        is_input = output.resolve() in (path.resolve() for path in inputs if path)
        if is_input or re.fullmatch(bucket.METADATA, output.name):
            raise UserError(f"{output} is among the inputs, or part of a run or a store. Choose another --output.")


def run_of(checkpoint: str | Path) -> RunDir | None:
    """The run that holds it, or for an average, the one that holds the last of its checkpoints."""
    for path in (checkpoint, *peek_state(checkpoint).get(MEAN_OF, [])[-1:]):
        if (run := RunDir(bucket.local(path).resolve().parent.parent)).exists():
            return run
    return None


def trained_on(run: RunDir | None) -> list[Store]:
    """The training splits of a run and of its ancestors, as far as they can still be found."""
    stores: dict[RunDir, list[Store]] = {}
    while run and run not in stores:
        stores[run] = []
        try:
            stores[run] = run.corpus().train
        except UserError:
            logger.warning(f"The store of {run.path} is gone, so a score may count text that it has trained on.")
        if not (parent := run.provenance()["parent"]):
            run = pretrained_run(run.config())
        elif not (run := run.parent_run()):
            logger.warning(
                f"The run of {parent['checkpoint']} is gone, so a score may count text that it has trained on."
            )
    return list(itertools.chain(*stores.values()))


def pretrained_run(config: Config) -> RunDir | None:
    """model.name may be a checkpoint of ours."""
    return run_of(str(config.model.name)) if config.model.is_pretrained else None
