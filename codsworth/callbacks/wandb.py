"""wandb, as a mirror of metrics.jsonl that can fail without harm."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loguru import logger

from codsworth.callbacks.interface import Run
from codsworth.checkpoint.metrics import Record, iter_metrics
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.compose import to_dict
from codsworth.config.schema import Config
from codsworth.errors import first_line, require
from codsworth.files import read_json, write_json

PATIENCE_SECONDS = 20


class Wandb:
    def __init__(self, folder: RunDir) -> None:
        self._folder = folder
        self._run: Any = None
        self._file = folder / "wandb/delivered.json"  # the last record that a launch handed over for certain
        self._last: dict[str, Any] = {"step": 0}

    def on_start(self, run: Run) -> None:
        with self._forgiving():
            self._wandb = require("wandb", "wandb", "wandb.mode")
            self._run = self._start(run.config, self._folder)
            # wandb drops a point whose own step is lower than before, as it is after a resume. Ours is just a value.
            self._run.define_metric("*", step_metric="step")
            delivered = read_json(self._file) if self._file.exists() else self._last
            known = min(run.step, max(delivered["step"], self._run.summary.get("step", 0) if self._run.resumed else 0))
            self._last = delivered | {"step": known}
            for record in iter_metrics(self._folder.metrics):
                # A killed launch may have died with records in its buffer, and a redone evaluation adds to the last.
                has_grown = record["step"] == delivered["step"] and len(record) > delivered.get("fields", len(record))
                if record["step"] > known or has_grown:
                    self.on_step(run, record)

    def on_step(self, run: Run, record: Record) -> None:
        if self._run:
            with self._forgiving():
                self._run.log({name: x for name, x in record.items() if isinstance(x, int | float)})
                self._last = {"step": record["step"], "fields": len(record)}

    def on_end(self, run: Run) -> None:
        if self._run and self._folder.is_finished():
            with self._forgiving():
                texts = read_json(self._folder / "summary.json")["samples"]
                self._run.log({"step": run.step, "samples": self._wandb.Table(["text"], [[text] for text in texts])})

    def close(self) -> None:
        if self._run:
            with self._forgiving():
                self._run.finish()
                write_json(self._file, self._last)

    def _start(self, config: Config, folder: RunDir) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        settings = {"silent": True, "console": "off", "disable_git": True, "x_disable_meta": True, "login_timeout": 1}
        settings |= {"init_timeout": PATIENCE_SECONDS, "finish_timeout": PATIENCE_SECONDS}
        online = config.wandb.mode == "online"
        if online and not self._has_key():
            raise ValueError("there is no API key; run `wandb login` or set WANDB_API_KEY")
        return self._wandb.init(
            id=folder.provenance()["id"],
            name=folder.path.resolve().name,
            dir=folder.path,
            project=config.wandb.project,
            entity=config.wandb.entity,
            config=to_dict(config),
            mode=config.wandb.mode,
            resume="allow" if online else None,
            settings=self._wandb.Settings(**settings),
        )

    def _has_key(self) -> bool:
        """Asked first, because without one wandb would prompt."""
        from requests.utils import get_netrc_auth

        settings = self._wandb.setup().settings
        return bool(settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url))

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            logger.warning(f"Going on without wandb: {first_line(error)}. metrics.jsonl has everything.")
