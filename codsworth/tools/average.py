"""`codsworth average`: the plain mean of checkpoints, as a checkpoint."""

from collections.abc import Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

from loguru import logger
from torch import Tensor

from codsworth.checkpoint import checkpoints as stored
from codsworth.checkpoint.ancestry import MEAN_OF, run_of
from codsworth.config.keys import leaves
from codsworth.errors import UserError
from codsworth.model import carried
from codsworth.model.identity import Identity
from codsworth.tools.export.output import appearing_whole, check_unused
from codsworth.tools.export.pieces import read_pieces, write_weights
from codsworth.tools.export.source import Source

# Entries of config.json that say how a model was trained, and not what it computes.
INCIDENTAL = (
    *("context", "max_position_embeddings", "probe", "dropout", "attention_dropout", "init_scale", "embed_scale"),
    "init",
    *("trust_remote_code", "transformers_version", "_name_or_path", "use_cache", "eos_token_id", "bos_token_id"),
)


def average(checkpoints: list[Path], output: Path) -> None:
    check_unused(output)
    sources = sorted(_open(checkpoints), key=lambda source: source.state["step"])
    if len(sources) < 2:
        raise UserError("Name two checkpoints or more, such as RUN/checkpoints/step_*.")
    last = sources[-1]  # The mean takes its context, its step and its run.
    for source in sources[:-1]:
        _check_alike(source, last)
    configs = [run.config() for run in {run_of(source.path) for source in sources} if run]
    if len({config.seed for config in configs if not (config.init.checkpoint or config.model.name)}) > 1:
        logger.warning("These runs began with different seeds. Their weights don't line up, so expect a poor mean.")

    def fill(folder: Path) -> None:
        last.copy_side_files(folder)
        write_weights(folder, last.weights, partial(_mean, sources))

    with appearing_whole(output) as made:
        stored.write(made, last.state | {MEAN_OF: [str(source.path) for source in sources]}, fill)
    print(f"Wrote {output}, the mean of steps {', '.join(str(source.state['step']) for source in sources)}.")


def _open(paths: list[Path]) -> list[Source]:
    """RUN/checkpoints/* matches the newest checkpoint twice, and nobody means it to count double."""
    named = [Source.open(path) for path in paths if path.name != stored.LATEST]
    sources = list(named)
    for path in paths:
        if path.name == stored.LATEST:
            latest = Source.open(path)
            if any(latest.state == source.state for source in named):
                logger.info(f"{path} is step {latest.state['step']} again, which counts once.")
            else:
                sources.append(latest)
    return sources


def _mean(sources: list[Source], name: str) -> Iterator[Tensor]:
    for pieces in zip(*(read_pieces(source.weights, name) for source in sources), strict=True):
        if pieces[-1].is_floating_point():  # In fp64, so that the result is rounded once, however many there are.
            yield reduce(Tensor.add_, pieces[1:], pieces[0].double()).div_(len(pieces))
        else:  # a mask or a counter, which has no mean
            yield pieces[-1]


def _check_alike(one: Source, other: Source) -> None:
    ours, theirs = one.tokenizer, other.tokenizer
    if ours.fingerprint_with(0) != theirs.fingerprint_with(0) or not ours.cuts_text_like(theirs):
        raise UserError(
            f"{one.path} and {other.path} have different tokenizers, so their ids mean different text. "
            "Average checkpoints of one run, or of its branches."
        )
    if difference := _difference(one, other):
        raise UserError(
            f"{one.path} and {other.path} are different models: {difference}. "
            "Average checkpoints of one run, or of its branches, that agree in this."
        )


def _difference(one: Source, other: Source) -> str | None:
    ours, theirs = _settings(one), _settings(other)
    for key in ours:
        if ours[key] != theirs.get(key, ours[key]):  # A later version may write more keys.
            return f"{key} is {ours[key]} in one and {theirs[key]} in the other"
    if differing := one.weights.shapes.items() ^ other.weights.shapes.items():
        return f"their tensors differ in name or shape, starting at {min(differing)[0]}"
    if carried.MODEL_FILE in one.state["files"]:
        code = {source.state["files"].get(carried.MODEL_FILE) for source in (one, other)}
        probes = [source.description["codsworth"]["probe"] for source in (one, other)]
        if len(code) > 1 and not Identity(False, probes[0]).matches(probes[1]):
            return f"each has its own edit of {carried.MODEL_FILE}"
    return None


def _settings(source: Source) -> dict[str, Any]:
    """With ours first, under the names of the config keys."""
    description = dict(source.description)
    settings = leaves(description.pop("codsworth", {})) | leaves(description)
    return {key: value for key, value in settings.items() if key.rpartition(".")[2] not in INCIDENTAL}
