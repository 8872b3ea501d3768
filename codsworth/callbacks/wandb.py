"""wandb, as a mirror of metrics.jsonl that can fail without harm."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loguru import logger

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record, iter_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import to_dict
from codsworth.errors import first_line, require

# Quiet, with nothing of the user's machine, and with no wait that lacks a limit in seconds.
SETTINGS = {"silent": True, "console": "off", "disable_git": True, "x_disable_meta": True}
TIMEOUTS = {"login_timeout": 1, "init_timeout": 20, "finish_timeout": 20}


class Wandb:
    _run: Any = None

    def __init__(self, folder: RunDir) -> None:
        self._folder = folder

    def on_start(self, run: Run) -> None:
        with self._forgiving():
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            self._wandb = require("wandb", "wandb", "wandb.mode")
            mode = run.config.wandb.mode
            if mode == "online":  # Without a key, wandb would prompt.
                from requests.utils import get_netrc_auth

                settings = self._wandb.setup().settings
                if not (settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)):
                    raise ValueError("there is no API key; run `wandb login` or set WANDB_API_KEY")
            # Offline runs with one id replace each other when they are synced. So only the newest is left to be found.
            for earlier in list(self._folder.path.glob("wandb/offline-run-*")):
                os.renames(earlier, self._folder / f"wandb/replaced/{earlier.name.removeprefix('offline-')}")
            self._run = self._wandb.init(
                id=self._folder.provenance()["id"],
                name=self._folder.path.resolve().name,
                dir=self._folder.path,
                project=run.config.wandb.project,
                entity=run.config.wandb.entity,
                config=to_dict(run.config),
                mode=mode,
                resume="allow" if mode == "online" else None,
                settings=SETTINGS | TIMEOUTS,
            )
            # wandb drops a point whose own step is lower than before, as it is after a resume. Ours is just a value.
            self._run.define_metric("*", step_metric="step")
            # An offline run gets all steps again. The server's last step may since have gained its evaluation.
            on_server = self._run.summary.get("step", 0) if self._run.resumed else 0
            for record in iter_metrics(self._folder.metrics):
                if record["step"] >= on_server:
                    self.on_step(run, record)

    def on_step(self, run: Run, record: Record) -> None:
        if self._run:
            with self._forgiving():
                self._run.log({name: x for name, x in record.items() if isinstance(x, int | float)})

    def close(self) -> None:
        if self._run:
            with self._forgiving():
                if summary := self._folder.summary():
                    samples = self._wandb.Table(["text"], [[text] for text in summary["samples"]])
                    self._run.log({"step": summary["step"], "samples": samples})
                self._run.finish()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning(f"Going on without wandb: {first_line(error)}. metrics.jsonl has everything.")
