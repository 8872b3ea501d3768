"""A checkpoint, as something to make another model from."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from codsworth.checkpoint import checkpoints
from codsworth.data.tokenizer import Tokenizer, load_tokenizer
from codsworth.errors import UserError
from codsworth.files import read_json
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles

GENERATION = "generation_config.json"


@dataclass(frozen=True)
class Source:
    path: Path
    state: dict[str, Any]  # state.json
    description: dict[str, Any]  # config.json

    @staticmethod
    def open(name: str | Path) -> "Source":
        """A run folder stands for its newest checkpoint. The files have passed their checksums."""
        path = Path(checkpoints.locate(str(name))).expanduser()
        if not (path / checkpoints.STATE).exists():
            raise UserError(
                f"{name} is not a checkpoint. Name a run folder, or one such as RUN/checkpoints/step_00000100."
            )
        path = path.resolve()  # A live run moves its latest link on.
        return Source(path, checkpoints.read_state(path, verify=lambda file: False), read_json(path / "config.json"))

    @cached_property
    def weights(self) -> TensorFiles:
        return TensorFiles(self.path, WEIGHTS)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path)

    @property
    def generation(self) -> dict[str, Any]:
        """How a text starts and ends, and any sampling settings that a pretrained model brought."""
        marks = {name: self.description.get(name) for name in ("bos_token_id", "eos_token_id")}
        own = read_json(self.path / GENERATION) if (self.path / GENERATION).exists() else {}
        return {"pad_token_id": self.tokenizer.end_id} | marks | own

    @property
    def chat_template(self) -> str | list[dict[str, str]] | None:
        """One template, or several by name."""
        if (file := self.path / "chat_template.jinja").exists():
            return file.read_text(encoding="utf-8")
        settings = self.path / "tokenizer_config.json"
        return read_json(settings).get("chat_template") if settings.exists() else None

    def copy_side_files(self, folder: Path) -> None:
        """All that makes it a model, apart from tensors: its config, its tokenizer, and any code or licence."""
        for name in self.state["files"]:
            if not name.endswith((".safetensors", ".safetensors.index.json")):
                shutil.copyfile(self.path / name, folder / name)
