"""`codsworth average`: the plain mean of checkpoints, as a checkpoint."""

import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

from loguru import logger
from torch import Tensor

from codsworth import bucket
from codsworth.checkpoint import checkpoints as stored
from codsworth.checkpoint.run_dir import run_of
from codsworth.config.keys import leaves
from codsworth.errors import UserError
from codsworth.export.saved_model import SavedModel, read_chunks, write_weights
from codsworth.files import Json, atomic_output
from codsworth.model.identity import MODEL_FILE, Identity

# Entries of config.json that say how a model was trained, and not what it computes.
INCIDENTAL = re.compile(
    r"(.*\.)?(context|max_position_embeddings|probe|(attention_)?dropout|init|(init|embed)_scale|trust_remote_code"
    r"|transformers_version|_name_or_path|use_cache|[be]os_token_id)"
)


def average(checkpoints: list[Path], output: Path) -> None:
    # RUN/checkpoints/* matches the newest checkpoint twice, and nobody means it to count double.
    models = [SavedModel(path) for path in checkpoints if path.name != stored.LATEST]
    latest = [SavedModel(path) for path in checkpoints if path.name == stored.LATEST]
    models += [one for one in latest if all(one.state != model.state for model in models)]
    if len(models) < 2:
        raise UserError("Name two checkpoints or more, such as RUN/checkpoints/step_*.")
    models.sort(key=lambda model: model.state["step"])
    *others, last = models  # The mean takes the last one's context, step and run.
    for model in others:
        if difference := _difference(model, last):
            raise UserError(
                f"{model.path} and {last.path} {difference}. "
                "Average checkpoints of one run, or of its branches, that agree in this."
            )
    configs = [run.config() for run in {run_of(model.path) for model in models} if run]
    if len({config.seed for config in configs if not (config.init.checkpoint or config.model.name)}) > 1:
        logger.warning("These runs began with different seeds. Their weights don't line up, so expect a poor mean.")

    def mean(name: str) -> Iterator[Tensor]:
        for *earlier, chunk in zip(*(read_chunks(model.weights, name) for model in models), strict=True):
            # In fp64, so that the result is rounded once. A mask or a counter has no mean.
            yield reduce(Tensor.add_, earlier, chunk.double()).div_(len(models)) if chunk.is_floating_point() else chunk

    def fill(folder: Path) -> None:
        last.copy_side_files(folder)
        write_weights(folder, last.weights, mean)

    with atomic_output(output) as path:
        stored.write(path, last.state | {stored.MEAN_OF: [bucket.to_url(model.path) for model in models]}, fill)
    print(f"Wrote {output}, the mean of steps {', '.join(str(model.state['step']) for model in models)}.")


def _difference(one: SavedModel, other: SavedModel) -> str | None:
    same_ids = one.tokenizer.fingerprint_with(0) == other.tokenizer.fingerprint_with(0)
    if not (same_ids and one.tokenizer.cuts_text_like(other.tokenizer)):
        return "have different tokenizers, so their ids mean different text"
    ours = _architecture(one)
    theirs = _architecture(other)
    for key in ours:
        if ours[key] != theirs.get(key, ours[key]):  # An edited Codsworth may write more keys.
            return f"are different models: {key} is {ours[key]} in one and {theirs[key]} in the other"
    if differing := one.weights.shapes.items() ^ other.weights.shapes.items():
        return f"are different models: their tensors differ in name or shape, starting at {min(differing)[0]}"
    if (code := one.state["files"].get(MODEL_FILE)) and code != other.state["files"].get(MODEL_FILE):
        probes = [model.config["codsworth"]["probe"] for model in (one, other)]
        if not Identity(False, probes[0]).matches(probes[1]):
            return f"are different models: each has its own edit of {MODEL_FILE}"
    return None


def _architecture(model: SavedModel) -> Json:
    """With our own entries first, under the names of the config keys."""
    config = dict(model.config)
    entries = leaves(config.pop("codsworth", {})) | leaves(config)
    return {key: value for key, value in entries.items() if not INCIDENTAL.fullmatch(key)}
