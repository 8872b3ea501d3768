"""Going on from a model starts from that model: the settings that a run takes from init.checkpoint or model.name."""

from dataclasses import replace
from pathlib import Path

from codsworth.checkpoint import checkpoints, migrate
from codsworth.checkpoint.run_dir import run_of
from codsworth.checkpoint.start import find_parent
from codsworth.config.keys import Tree, differing_keys, flatten, owner, recipe_keys, value
from codsworth.config.load import Loaded, finish
from codsworth.config.schema import Config
from codsworth.config.stages import first_steps, stage_at, weights
from codsworth.errors import UserError
from codsworth.files import read_json
from codsworth.model.pretrained import USUAL_CONTEXT, context_limit, read_settings
from codsworth.training.optim import LR_KEYS, fine_tuning_lrs
from codsworth.training.schedule import lr_multiplier

GENTLE = 1 / 4  # the most that a branch from weights alone takes of its parent's peak learning rates
STEEPEST_RISE = 2  # of the learning rate, from the parent's last step to the first of a branch with its optimizer
WARMUP = "schedule.warmup"
_LRS = tuple(f"optim.{key}" for key in LR_KEYS.values())
_SOURCES = {"data.source", "data.dir", "data.mixture"}


def inherit(loaded: Loaded, saved: Config | None, begun: Config | None) -> Config:
    """The config, with what the user has left open taken from the model.

    `saved` is that of --config. `begun` is the run's own, if this command has launched it before: the model may have
    moved on since, or be gone.
    """
    config = loaded.config
    if loaded.is_whole and not (saved and "init.checkpoint" in loaded.typed):
        return config
    keys = _inheritable(loaded)

    def taking(values: Tree) -> Config:
        return replace(finish(loaded.values | values, loaded.typed), command=loaded.config.command)

    if begun:
        return taking({key: value(begun, key) for key in keys})
    if not keys:
        return config
    if not config.init.checkpoint:
        limit = context_limit(read_settings(config.model, 1).get_text_config()) or USUAL_CONTEXT
        return taking(dict.fromkeys(keys, min(limit, USUAL_CONTEXT)))

    for _ in range(2):  # Which checkpoint is meant may depend on the steps, and those on the inherited batch size.
        checkpoint = find_parent(config)
        run = run_of(checkpoint)
        parent = run.config() if run else Config()
        if not (run or any(value(config, key) for key in _SOURCES)):
            raise UserError(f"{checkpoint} lies outside its run, so its data is unknown. Set data.source or data.dir.")
        if saved and differing_keys([saved, parent]):  # It is another run's config, and leaves nothing open.
            break
        # A key is open while it has its default, or the value that the parent began with.
        unset = {key for key in keys if value(loaded.config, key) in (value(Config(), key), value(parent, key))}
        named = {key: value(loaded.config, key) for key in _SOURCES if value(loaded.config, key)}
        has_its_data = all(x == value(parent, key) for key, x in named.items())
        settings = _settings_at(checkpoint, parent, config, has_its_data)
        taken = {key: settings[key] for key in unset & settings.keys()}
        for key in ("model.factory", "optim.factory"):
            if taken.get(key) and not (value(loaded.config, key) or config.model.trust_remote_code):
                raise UserError(
                    f"{checkpoint} needs the code of {taken[key]['_target_']}. If you trust that, set "
                    "model.trust_remote_code=true."
                )
        if WARMUP in keys:  # It finishes its parent's, and has no new one.
            step = checkpoints.peek_state(checkpoint)["step"]
            taken[WARMUP] = parent.schedule.warmup if run else min(config.schedule.warmup, step)
        config = taking(taken)
    if config.init.state == "all" and any(value(config, key) == value(parent, key) for key in _LRS):
        _check_no_jump(checkpoint, parent if run else None, config)
    return config


def _inheritable(loaded: Loaded) -> set[str]:
    config = loaded.config
    typed = set(map(owner, loaded.typed))
    if not config.init.checkpoint:
        return {"train.seq_len"} - typed if config.train.seq_len == Config.train.seq_len else set()
    starts = {"seed", "model.", "data.", "train.seq_len", "train.stages"}
    if config.init.state == "all":
        starts |= {"optim.", "schedule.", "train.global_batch"}
    starts -= {word.partition("=")[0] + "." for word in loaded.typed if "=" in word}  # a chosen group, as model=124m
    starts |= {"model.rope_theta", "data.exclude", *(() if "lr" in (config.optim.factory or {}) else _LRS)}
    keys = {key for key in [*recipe_keys(config), "data.dir"] if key.startswith(tuple(starts))} - typed
    return keys | {WARMUP} if config.init.state == "all" else keys


def _settings_at(checkpoint: Path, parent: Config, config: Config, has_its_data: bool) -> Tree:
    """The parent's, as they stood at that checkpoint. One that was copied away from its run knows only its model."""
    state = checkpoints.peek_state(checkpoint)
    stage = stage_at(parent, state["step"])
    settings = {key: value(parent, key) for key in [*recipe_keys(parent), "data.dir"]}
    if not has_its_data:
        settings = {key: x for key, x in settings.items() if not key.startswith("data.")}
        settings |= {"data.packing": parent.data.packing, "data.mask_documents": parent.data.mask_documents}
        settings["data.exclude"] = [f"?{name.lstrip('?')}" for name in parent.data.exclude]  # wherever they still occur
    del settings["train.stages"], settings["schedule.decay_start"]
    settings |= {"model.rope_theta": stage.rope_theta, "train.global_batch": stage.global_batch}
    settings["train.seq_len"] = state["parts"]["data"]["seq_len"]
    if ours := read_json(checkpoint / "config.json").get("codsworth"):
        settings |= flatten({"model": ours["model"]})
    elif not (parent.model.name or parent.model.factory):
        settings["model.name"] = str(checkpoint)

    stages = [{"from_step": 1, "weights": stage.weights}] if stage.weights != weights(parent.data) else []
    if config.init.state == "weights":
        peaks = migrate.auto_settings(checkpoint, state, parent)
        for key, lr in fine_tuning_lrs(config.optim).items():
            peak = peaks.get(key, getattr(parent.optim, key))
            if peak != "auto" and key in ("head_lr", "embed_lr"):  # A narrow model would never learn a new token.
                lr = max(lr, peak / 10)
            settings[f"optim.{key}"] = lr if peak == "auto" else min(lr, GENTLE * peak)
        settings["train.stages"] = stages if has_its_data else []
    elif has_its_data and config.train.stages != parent.train.stages:
        if config.train.steps == parent.train.steps:  # It is the same run over again, with the stages still to come.
            stages += [one for one, first in zip(parent.train.stages, first_steps(parent)) if first > state["step"]]
        settings["train.stages"] = stages
    return settings


def _check_no_jump(checkpoint: Path, parent: Config | None, config: Config) -> None:
    state = checkpoints.peek_state(checkpoint)
    if state["decayed"] and state["step"] < config.train.steps:
        now = lr_multiplier(config, state["step"] + 1)
        if now > STEEPEST_RISE * lr_multiplier(parent, state["step"]) if parent else now == 1:
            raise UserError(
                f"The learning rate had decayed by {checkpoint}, and would jump back up. Branch from a checkpoint "
                f"before the decay, use init.state=weights, or set each of {', '.join(_LRS)}."
            )
