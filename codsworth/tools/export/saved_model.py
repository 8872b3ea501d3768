"""A checkpoint, as something to make another model from."""

import shutil
from pathlib import Path
from typing import Any

from codsworth.checkpoint import checkpoints
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.files import read_json
from codsworth.model.storage import WEIGHTS
from codsworth.model.tensor_files import TensorFiles

GENERATION = "generation_config.json"


class SavedModel:
    def __init__(self, name: Path) -> None:
        """A run folder stands for its newest checkpoint. The files have passed their checksums."""
        self.path = Path(checkpoints.locate(str(name))).expanduser().resolve()  # A live run moves its latest link on.
        if not (self.path / checkpoints.STATE).exists():
            raise UserError(
                f"{name} is not a checkpoint. Name a run folder, or one such as RUN/checkpoints/step_00000100."
            )
        self.state = checkpoints.read_state(self.path, verify=lambda file: False)
        self.config = self._json("config.json")
        self.weights, self.tokenizer = TensorFiles(self.path, WEIGHTS), load_tokenizer(self.path)

    def generation_config(self) -> dict[str, Any]:
        """How a text starts and ends, and any sampling settings that a pretrained model brought."""
        special = {name: self.config.get(name) for name in ("bos_token_id", "eos_token_id")}
        return {"pad_token_id": self.tokenizer.end_id} | special | self._json(GENERATION)

    def chat_template(self) -> str | list[dict[str, str]] | None:
        """One template, or several by name."""
        if (file := self.path / "chat_template.jinja").exists():
            return file.read_text(encoding="utf-8")
        return self._json("tokenizer_config.json").get("chat_template")

    def copy_side_files(self, folder: Path) -> None:
        """All that makes it a model, apart from tensors: its config, its tokenizer, and any code or licence."""
        for name in self.state["files"]:
            if not name.endswith((".safetensors", ".safetensors.index.json")):
                shutil.copyfile(self.path / name, folder / name)

    def _json(self, name: str) -> dict[str, Any]:
        return read_json(self.path / name) if name in self.state["files"] else {}
