"""What earlier releases stored, converted as it is read. No other file knows an old format, and none is rewritten.

Format 1 had a count of samples for a data position, and other names for the optimizer's state. Formats 1 and 2 named a
version of the defaults, `recipe`, where today a run holds the values themselves.
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from codsworth.config.checks import build, corpora
from codsworth.config.keys import SECTIONS, changed, flatten
from codsworth.config.schema import Config
from codsworth.config.yaml_files import read_yaml
from codsworth.errors import UserError
from codsworth.files import Json, read_json

if TYPE_CHECKING:  # These import torch, which reading a config must not wait for.
    from codsworth.data.corpus import Corpus
    from codsworth.data.sampler import Position


def read_config(path: Path) -> Config:
    """A saved config of any release. It is data: this resolves no interpolation and imports no target.

    Keys and values that only an edited Codsworth allows are set aside in `foreign`.
    """
    tree, header = read_yaml(path)
    if wrong := [name for name in SECTIONS if not isinstance(tree.get(name, {}), dict)]:
        raise UserError(f"{path}: {wrong[0]} is a section, not a value. Put its keys under it.")
    values = flatten(upgrade_config(tree))
    foreign = {}
    for key in list(values):
        try:
            corpora(build({key: values[key]}).data)
        except UserError:
            foreign[key] = values.pop(key)
    return replace(build(values), foreign=foreign, command=header.get("command"))


def upgrade_config(tree: Json) -> Json:
    """A saved config, with every value that its run used. One of today's, or a hand-written one, is left as it is."""
    model = tree.get("model")
    has_no_version = isinstance(model, dict) and "init" not in model and {"optim", "train", "plan"} <= tree.keys()
    tree = deepcopy(tree)
    if tree.pop("recipe", "v1" if has_no_version else None) != "v1":
        return tree
    tree["model"] = {"init": "plain"} | tree.get("model", {})
    tree["optim"] = {"momentum_warmup": 0, "balance": False, "by_head": False} | tree.get("optim", {})
    return tree


def upgrade_state(state: Json) -> Json:
    """A checkpoint's state.json."""
    if state["format"] == 1:  # It held the trainer's history and one data position itself.
        history = state["history"]
        spikes = {name: history[name] for name in ("usual_norm", "norms_seen")}
        trainer = {"tokens": history["tokens"], "bad_in_a_row": 0, "spikes": spikes}
        data = {"step": state["step"], "samples": state["position"], "seq_len": state["seq_len"]}
        state = state | {"conventions": 1, "parts": {"trainer": trainer, "data": data, "optimizer": {}}}
    return {"auto": {}} | state | {"plan": {"shard": 1} | state.get("plan", {})}


def auto_settings(checkpoint: Path, state: Json, cfg: Config) -> dict[str, float]:
    """The values of the optimizer's `auto` keys, which not every old checkpoint holds."""
    if state["format"] > 2 or state["auto"] or cfg.model.is_pretrained:
        return state["auto"]
    from codsworth.model.tensor_files import TensorFiles

    ids = read_json(checkpoint / "config.json").get("vocab_size")
    shapes = TensorFiles(checkpoint, "model").shapes
    width = next((shape[1] for shape in shapes.values() if shape[:-1] == (ids,)), cfg.model.width)
    if state.get("recipe", "v1") == "v1":
        lr = 0.02 if state["optimizer"] == "muon" else 0.02 * width**-0.5
        return {"lr": lr, "head_lr": 2 / width, "embed_lr": 1.5 * width**-0.5, "gain_lr": 0.01}
    pace = max(1, state["rates_for"]["steps"] / 400) ** (-1 / 3)
    batch = state["rates_for"]["tokens_per_step"] / 2048
    return {  # Under v2, only a run with an optimizer of its own left them out.
        "lr": 0.014 * width**-0.5 * batch ** (1 / 8),
        "head_lr": 1.4 / width * pace * batch ** (1 / 4),
        "embed_lr": 0.3 * width**-0.5 * pace,
        "gain_lr": 0.014 * pace,
    }


def optimizer_state(state: Json, stored: Mapping[str, Any], shapes: Mapping[str, tuple]) -> Json:
    """That of a run which began in format 1."""
    # It took experts for norm gains, and their biases for matrices. Each starts anew with its right optimizer.
    misplaced = tuple(
        name.partition("/")[0] + "/"
        for name, shape in shapes.items()
        if state["optimizer"] == "muon"
        and ((len(shape) == 3 and min(shape) > 1) or (len(shape) == 2 and "bias/" in name))
    )
    # It put "inner." before a transformers model's names, and stored a number as a tensor named ".../number".
    return {
        name.removeprefix("inner.").removesuffix("/number"): value.item() if name.endswith("/number") else value
        for name, value in stored.items()
        if not name.startswith(misplaced)
    }


def first_position(provenance: Json, corpus: "Corpus", cfg: Config) -> "Position":
    """Of a run that says only how many samples it is ahead of a fresh one."""
    step = provenance["after_step"]
    return _by_count(corpus, cfg, step, provenance["data"]["offset"] + step * cfg.train.global_batch)


def position(state: Json, corpus: "Corpus", cfg: Config, its_run: Any) -> "Position | None":
    """Of a checkpoint that has only a count of samples, whose meaning its RunDir knows. None if its stores are gone."""
    saved = state["parts"]["data"]
    if its_run.exists():
        cfg = its_run.config()
        with suppress(UserError):
            corpus = corpus if state["data"] == corpus.fingerprint else its_run.corpus()
    elif cfg.data.packing == "whole":
        cfg = changed(cfg, data={"packing": "packed"})
    cfg = changed(cfg, train={"seq_len": saved["seq_len"], "stages": ()})
    return _by_count(corpus, cfg, saved["step"], saved["samples"]) if state["data"] == corpus.fingerprint else None


def _by_count(corpus: "Corpus", cfg: Config, step: int, samples: int) -> "Position":
    """A count is enough, since those runs changed neither their weights nor their sequence length."""
    from codsworth.data.dataset import TrainData

    return TrainData(corpus, cfg).dataset(1).sampler.advance(samples, step)
