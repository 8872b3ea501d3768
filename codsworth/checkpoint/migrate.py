"""Reading a checkpoint of format 1 as today's. The files on disk stay as they are."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no parts: state.json held the trainer's history and one data position itself."""
    history = state["history"]
    spikes = {name: history[name] for name in ("usual_norm", "norms_seen")}
    trainer = {"tokens": history["tokens"], "bad_in_a_row": 0, "spikes": spikes, "loss_scale": None}
    data = {"step": state["step"], "samples": state["position"], "seq_len": state["seq_len"]}
    return state | {"conventions": 1, "parts": {"trainer": trainer, "data": data, "optimizer": {}, "callbacks": {}}}


class OptimizerState(Mapping[str, Any]):
    """Format 1 put "inner." before a transformers model's names, and stored a number as a tensor named ".../number"."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._stored = {name.removeprefix("inner.").removesuffix("/number"): name for name in tensors}

    def __getitem__(self, key: str) -> Any:
        tensor = self._tensors[self._stored[key]]
        return tensor.item() if self._stored[key].endswith("/number") else tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def upgrade_config(tree: dict[str, Any]) -> dict[str, Any]:
    """A saved config, with every value that its run used. One of today's, or a hand-written one, is left as it is."""
    model = tree.get("model")
    has_no_version = isinstance(model, dict) and "init" not in model and {"optim", "train", "plan"} <= tree.keys()
    if "recipe" not in tree and not has_no_version:
        return tree
    tree = deepcopy(tree)
    if tree.pop("recipe", "v1") != "v1":
        return tree
    model, optim = tree.setdefault("model", {}), tree.setdefault("optim", {})
    model.setdefault("init", "plain")
    tree["optim"] = optim = {"momentum_warmup": 0, "balance": False, "by_head": False} | optim
    if "width" in model and not (model.get("name") or model.get("factory") or optim.get("factory")):
        auto = _v1_auto(model["width"], optim.get("name") == "muon")
        optim |= {key: value for key, value in auto.items() if optim.get(key) == "auto"}
    if "stages" not in tree.get("train", {}) and (mixture := tree.get("data", {}).get("mixture")):
        mixture[0].setdefault("tokenizer", tree["data"]["tokenizer"])  # It was learned from the first corpus alone.
    return tree


def _v1_auto(width: int, muon: bool) -> dict[str, float]:
    lr, weight_decay = (0.02, 0.025) if muon else (0.02 * width**-0.5, 0.1)
    others = {"head_lr": 2 / width, "embed_lr": 1.5 * width**-0.5, "gain_lr": 0.01, "momentum": 0.95}
    return {"lr": lr, "weight_decay": weight_decay, **others}
