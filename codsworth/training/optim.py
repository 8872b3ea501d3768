"""Which optimizer updates which parameter, and at what peak learning rate.

For another optimizer, write a function like `adamw`, enter it in OPTIMIZERS, and choose it with optim.name. Any of
torch's, or one from your own package, needs no code here: see optim.factory.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from codsworth.config.schema import Config, OptimConfig
from codsworth.config.stages import total_tokens
from codsworth.errors import UserError
from codsworth.model.creation import LoadedModel
from codsworth.model.interface import Role, hidden_size
from codsworth.model.shards import is_sharded
from codsworth.model.tensor_files import StateDict, read_like
from codsworth.plugins import instantiate
from codsworth.training.muon import Muon
from codsworth.training.sharded_muon import ShardedMuon
from codsworth.tuning.footprint import OptimizerMemory

Group = dict[str, Any]  # a torch parameter group: params, lr, weight_decay, and the params' role
LR_KEYS: dict[Role, str] = {"hidden": "lr", "head": "head_lr", "embedding": "embed_lr", "gain": "gain_lr"}


class Rank(Protocol):
    rank: int
    world_size: int


def auto_settings(cfg: Config, width: int, layers: int) -> dict[str, Any]:
    """What `auto` means for each key of the optim section. docs/recipe.md gives the grounds.

    A launch prints the values, and so does `codsworth plan`. A checkpoint holds them, and a resumed run keeps them.
    """
    muon = cfg.optim.name == "muon" and not cfg.optim.factory
    if cfg.model.is_pretrained:
        return fine_tuning_lrs(cfg.optim) | {"momentum": 0.95, "weight_decay": 0.025 if muon else 0.1}

    # Each factor is 1 for the demo. A longer run takes smaller steps, and a larger batch allows larger ones.
    length = max(1, cfg.train.steps / 400)
    batch = total_tokens(cfg) // cfg.train.steps / 2048
    pace = length ** (-1 / 3)
    depth = layers / 4
    narrow = min(1, width / 128)
    # Muon's update has the same spectral norm at any width. Adam's grows with it, so its learning rates must shrink.
    hidden_lr = 0.017 * pace * depth ** (-1 / 4) * narrow ** (1 / 2) if muon else 0.014 * width**-0.5
    from_scratch = {
        "lr": hidden_lr * batch ** (1 / 8),
        "head_lr": 1.4 / width * pace * batch ** (1 / 4),
        "embed_lr": 0.3 * width**-0.5 * pace,
        "gain_lr": 0.014 * pace,
        "momentum": 1 - 0.11 * pace,
        "weight_decay": 0.04 * length ** (1 / 4) if muon else 0.1,
    }
    return from_scratch | (fine_tuning_lrs(cfg.optim) if cfg.init.checkpoint and cfg.init.state == "weights" else {})


def fine_tuning_lrs(optim: OptimConfig) -> dict[str, float]:
    """Trained weights need far smaller steps than random ones."""
    return dict.fromkeys(LR_KEYS.values(), 5e-5) | ({"lr": 1e-3} if optim.name == "muon" and not optim.factory else {})


def adamw(groups: list[Group], optim: OptimConfig, *_: object) -> list[Optimizer]:
    return [torch.optim.AdamW(groups, betas=(optim.beta1, optim.beta2), eps=optim.eps, fused=True)] if groups else []


def muon(groups: list[Group], optim: OptimConfig, dtype: torch.dtype, world: Rank, model: nn.Module) -> list[Optimizer]:
    """Muon is for the hidden matrices. An embedding's rows and the head's are looked up, not multiplied as a whole."""
    if groups[0]["role"] != "hidden":
        return adamw(groups, optim)
    hidden, *others = groups
    dtype = torch.float32 if dtype == torch.float16 else dtype  # The iteration needs bf16's range.
    settings = hidden["lr"], hidden["weight_decay"], float(optim.momentum), dtype, world.rank, world.world_size
    kind = ShardedMuon if is_sharded(hidden["params"][0]) else Muon
    heads = head_sizes(model) if optim.by_head else {}
    return [kind(hidden["params"], *settings, optim.momentum_warmup, optim.balance, heads), *adamw(others, optim)]


OPTIMIZERS: dict[str, Callable[..., list[Optimizer]]] = {"muon": muon, "adamw": adamw}


def build_optimizer(
    loaded: LoadedModel, cfg: Config, dtype: torch.dtype, world: Rank, saved_auto: Mapping[str, float] | None = None
) -> "Optimizers":
    """One parameter group for each role. Only hidden matrices decay. `saved_auto` is a checkpoint's, which wins."""
    model = loaded.model
    roles = model.roles()
    by_rule = auto_settings(cfg, hidden_size(model), len(model.get_blocks()) or 1) | dict(saved_auto or {})
    auto: dict[str, Any] = {key: value for key, value in by_rule.items() if getattr(cfg.optim, key) == "auto"}
    optim = replace(cfg.optim, **auto)
    groups: list[Group] = []
    for role, key in LR_KEYS.items():
        if params := [p for p in model.parameters() if roles[p] == role and p.requires_grad]:
            decay = optim.weight_decay if role == "hidden" else 0.0
            groups.append({"params": params, "lr": getattr(optim, key), "weight_decay": decay, "role": role})
    if optim.factory:
        optimizers = _from_factory(groups, cfg.optim)
    else:
        optimizers = OPTIMIZERS[optim.name](groups, optim, dtype, world, model)
    return Optimizers(optimizers, {parameter: name for name, parameter in loaded.module.named_parameters()}, auto)


def head_sizes(model: nn.Module) -> dict[Tensor, int]:
    """For each matrix of queries or keys, the rows of one head. This goes by the names that transformers uses too."""
    return {
        projection.weight: size
        for attention in model.modules()
        if isinstance(size := getattr(attention, "head_dim", None), int)
        for name, projection in attention.named_children()
        if name in ("q_proj", "k_proj") and isinstance(projection, nn.Linear) and projection.out_features % size == 0
    }


def _from_factory(groups: list[Group], optim: OptimConfig) -> list[Optimizer]:
    assert optim.factory
    for group in groups:  # In torch a group's own value wins, which would silence the one that the user typed.
        if "lr" in optim.factory and getattr(optim, LR_KEYS[group["role"]]) == "auto":
            group["lr"] = optim.factory["lr"]
        if "weight_decay" in optim.factory:
            group["weight_decay"] = optim.factory["weight_decay"]
    try:
        created = instantiate("optim.factory", optim.factory, groups)
    except ValueError as error:  # how torch's optimizers refuse their arguments
        raise UserError(f"optim.factory refuses its arguments, with one group for each role: {error}") from error
    optimizers = list(created) if isinstance(created, list | tuple) else [created]
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise UserError(f"{optim.factory['_target_']} must return a torch.optim.Optimizer, or a list of them.")
    return optimizers


class Optimizers:
    """Several torch optimizers as one. Its state goes by parameter name, so it depends on no rank and no grouping."""

    def __init__(self, optimizers: list[Optimizer], names: Mapping[Tensor, str], auto: dict[str, float]) -> None:
        """`auto` has the value of each key of the optim section that is auto."""
        self.optimizers = optimizers
        self._names = names
        self.auto = auto
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._as_configured = [copy.deepcopy(_settings(group)) for group in self._groups]
        self._peak_lrs = [group["lr"] for group in self._groups]

    def set_lr(self, multiplier: float) -> float:
        """Returns that of the hidden matrices, which is logged."""
        for group, peak in zip(self._groups, self._peak_lrs):
            group["lr"] = peak * multiplier
        return self._groups[0]["lr"]

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def describe_auto(self) -> str:
        values = " ".join(f"optim.{key}={value:.3g}" for key, value in self.auto.items())
        return f"The optimizer's auto values: {values or 'none'}."

    def memory(self) -> OptimizerMemory:
        """An optimizer that doesn't say is taken to be like Adam, with a copy for scratch unless it is fused."""
        each = []
        for one in self.optimizers:
            size = sum(parameter.nbytes for parameter in _parameters(one))
            like_adam = 2 * size, 2 * size, 0 if one.defaults.get("fused") else size, 0, 0
            each.append(one.memory() if isinstance(one, Muon) else like_adam)
        return OptimizerMemory(*map(sum, zip(*each)))

    def state_dict(self) -> StateDict:
        """Whole on rank 0, or sharded as the weights are, with keys such as "lm_head.weight/exp_avg". All must call."""
        state: dict[str, Any] = {}
        for number, optimizer in enumerate(self.optimizers):
            if isinstance(optimizer, Muon):
                by_parameter = dict(optimizer.whole_state())
            else:
                own = optimizer.state_dict()
                parameters = _parameters(optimizer)
                by_parameter = {parameters[i]: values for i, values in own["state"].items() if isinstance(i, int)}
                own["state"] = {key: values for key, values in own["state"].items() if not isinstance(key, int)}
                state[f"optimizer {number}"] = {key: value for key, value in own.items() if key != "param_groups"}
            for parameter, values in by_parameter.items():
                _check_shards(optimizer, parameter, values)
                state |= {f"{self._names[parameter]}/{key}": value for key, value in values.items()}
        # Some optimizers count in their groups. What came from the config stays out, since a branch may change it.
        state["groups"] = [
            {
                key: value
                for key, value in _settings(group).items()
                if isinstance(value, Tensor) or not (callable(value) or repr(value) == repr(configured.get(key, ...)))
            }
            for group, configured in zip(self._groups, self._as_configured)
        ]
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Each rank takes the state of what it owns now, whoever owned it before."""
        keys = defaultdict(list)
        for entry in state:
            name, _, key = entry.partition("/")
            keys[name].append(key)
        for number, optimizer in enumerate(self.optimizers):
            own = optimizer.state_dict() | state.get(f"optimizer {number}", {})
            for index, parameter in enumerate(_parameters(optimizer)):
                name = self._names[parameter]
                if keys[name] and (not isinstance(optimizer, Muon) or optimizer.owns(parameter)):
                    own["state"][index] = {key: read_like(parameter, state, f"{name}/{key}") for key in keys[name]}
            optimizer.load_state_dict(own)
        self._groups = [group for one in self.optimizers for group in one.param_groups]  # torch made new ones
        for group, counted in zip(self._groups, state.get("groups", ())):
            group.update(counted)


def _check_shards(optimizer: Optimizer, parameter: Any, values: dict[str, Any]) -> None:
    """A checkpoint records no layouts, so a sharded tensor can only come back in its parameter's."""
    for key, value in values.items() if is_sharded(parameter) else ():
        alike = is_sharded(value) and (value.shape, value.placements) == (parameter.shape, parameter.placements)
        if not alike and any(map(is_sharded, tree_leaves(value))):
            raise UserError(
                f"{type(optimizer).__name__} keeps {key!r} in another shape than its parameter's, which a sharded run "
                "cannot save. Set train.shard=false, or use an optimizer whose state is elementwise."
            )


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _settings(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in ("params", "lr")}
