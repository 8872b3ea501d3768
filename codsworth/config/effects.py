"""Which keys act, and when. A key that the user gave and that does nothing gets a warning.

A new key needs a line in READ_BY. Until it has one, it is taken to act everywhere.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from codsworth.config.compose import Composed
from codsworth.config.keys import KEYS, owner
from codsworth.config.saved import describe_foreign
from codsworth.config.schema import Config, TrainConfig
from codsworth.config.sizing import TOLERANCE, size_of
from codsworth.config.stages import without_steps


def _keys(section: str, names: str) -> tuple[str, ...]:
    return tuple(f"{section}.{name}" for name in names.split())


_SHAPE = _keys("model", "size layers width heads kv_heads head_dim ffn tied")
_INIT = _keys("model", "init_scale embed_scale init")
_RATES = _keys("optim", "lr embed_lr head_lr gain_lr")
_OUR_OPTIMIZERS = _keys("optim", "momentum momentum_warmup balance by_head beta1 beta2 eps")
_FOR_SLURM = _keys(
    "cluster",
    "nodes cpus memory time partition cpu_partition account qos nodelist constraint sbatch job_name parallel signal "
    "signal_delay setup",
)

# The commands that read each key. `submit` also reads all that the command which it submits does.
_READERS = [
    (("seed",), "train bench"),
    (("callbacks",), "train"),
    (("recipe",), "train bench plan"),
    (_keys("run", "dir tag"), "train"),
    (_keys("run", "name"), "train submit"),
    (_keys("model", "name"), "train bench plan prepare fetch"),
    (_keys("model", "trust_remote_code"), "train bench plan eval"),
    ((*_SHAPE, *_keys("model", "factory vocab_size dropout")), "train bench plan"),
    ((*_INIT, *_keys("model", "weights router_loss rope_theta norm_eps")), "train bench"),
    (
        _keys("data", "source val_source mixture max_tokens hub_config hub_split hub_revision"),
        "train prepare fetch eval",
    ),
    (_keys("data", "tokenizer"), "train prepare fetch eval bench plan"),
    (_keys("data", "vocab_size dir"), "train prepare eval bench plan"),
    (_keys("data", "packing mask_documents"), "train eval bench plan"),
    (_keys("data", "stage_dir"), "train eval"),
    (_keys("data", "num_workers prefetch_factor pin_memory"), "train bench"),
    (_keys("optim", "name factory"), "train bench plan"),
    ((*_RATES, *_OUR_OPTIMIZERS, *_keys("optim", "weight_decay clip")), "train bench"),
    (_keys("schedule", "name warmup decay decay_start floor"), "train"),
    (_keys("train", "seq_len precision memory_limit"), "train bench plan eval"),
    (_keys("train", "steps tokens stages global_batch bitwise micro_batch loss_chunk"), "train bench plan"),
    (_keys("train", "reduce_dtype activation_checkpointing compile shard average"), "train bench plan"),
    (_keys("train", "skip_spikes threads"), "train bench"),
    (_keys("train", "stop_at max_bad_steps"), "train"),
    (_keys("init", "checkpoint"), "train prepare"),
    (_keys("init", "state continue_data skip_batches"), "train"),
    (_keys("checkpoint", "every minutes keep keep_every keep_weights_only"), "train"),
    (_keys("eval", "every tasks_every"), "train"),
    (_keys("eval", "max_tokens limit scheduler"), "train eval"),
    (_keys("eval", "tasks data_dir shots"), "train eval fetch"),
    (_keys("eval", "model"), "eval fetch"),
    (_keys("eval", "output watch seq_len"), "eval"),
    (_keys("log", "every profile tensorboard"), "train"),
    (_keys("log", "layer_norms"), "train plan"),
    (_keys("dist", "device"), "train bench eval"),
    (_keys("dist", "rendezvous file timeout"), "train bench eval prepare"),
    (_keys("wandb", "mode project entity"), "train"),
    ((*_FOR_SLURM, *_keys("cluster", "launcher gpus tasks log_dir dry_run")), "submit"),
    (_keys("cluster", "requeue max_requeues"), "train prepare eval submit"),
    (_keys("plan", "card gpus mfu"), "plan"),
    (_keys("bench", "steps warmup output trace"), "bench"),
    (_keys("ladder", "sizes tokens_per_parameter predict keep scale_batch fit_only"), "ladder"),
]
_DATA = tuple(key for key in KEYS if key.startswith("data."))
# Any other data key says how text becomes a store, which these commands do when they find none.
READ_BY = dict.fromkeys(_DATA, ("train", "prepare", "eval")) | {
    key: tuple(commands.split()) for keys, commands in _READERS for key in keys
}
READ_BY |= {key: (*commands, "ladder") for key, commands in READ_BY.items() if "train" in commands}  # for its rungs


@dataclass(frozen=True)
class Idle:
    """Keys that a command reads, but that another key's value leaves with nothing to do."""

    keys: tuple[str, ...]
    when: Callable[[Config], object]
    why: str
    only_in: str | None = None  # a command


def _names_text(config: Config) -> bool:
    data = config.data
    return bool(data.source or data.val_source or data.dir or data.mixture)


def _reads_the_hub(config: Config) -> bool:
    return "hf://" in str((config.data.source, config.data.val_source, config.data.mixture))


IDLE = [
    Idle(
        (*_SHAPE, *_INIT, *_keys("model", "norm_eps")),
        lambda c: c.model.name,
        "a transformers model follows its own config.json",
    ),
    Idle(
        (*_SHAPE, *_INIT, *_keys("model", "norm_eps dropout rope_theta")),
        lambda c: c.model.factory,
        "your own model takes its arguments as +model.factory.NAME=VALUE",
    ),
    Idle(
        ("model.vocab_size",),
        lambda c: c.model.name and c.model.weights == "trained",
        "a transformers model follows its own config.json",
    ),
    Idle(
        ("eval.max_tokens",),
        lambda c: c.eval.max_tokens == KEYS["eval.max_tokens"].default,
        "for a run's checkpoint, the default stands for that run's own",
        only_in="eval",
    ),
    Idle(
        ("model.rope_theta",),
        lambda c: c.model.name and c.model.rope_theta == KEYS["model.rope_theta"].default,
        "for a transformers model, the default stands for the value in its config.json",
    ),
    Idle(("model.router_loss",), lambda c: not c.model.name, "only a transformers model has a router's loss to weigh"),
    Idle(_INIT, lambda c: c.init.checkpoint, "the weights come from init.checkpoint"),
    Idle(
        (*_OUR_OPTIMIZERS, "optim.name"),
        lambda c: c.optim.factory,
        "your own optimizer takes its arguments as +optim.factory.NAME=VALUE",
    ),
    Idle(("optim.momentum",), lambda c: c.optim.name == "adamw", "AdamW's momentum is optim.beta1"),
    Idle(
        _keys("optim", "momentum_warmup balance by_head"), lambda c: c.optim.name == "adamw", "that is for optim=muon"
    ),
    Idle(
        ("optim.embed_lr",),
        lambda c: c.model.tied and not (c.model.name or c.model.factory),
        "a tied embedding is the head, whose rate is optim.head_lr",
    ),
    Idle(_keys("schedule", "decay decay_start"), lambda c: c.schedule.name == "cosine", "a cosine decays throughout"),
    Idle(("schedule.decay",), lambda c: c.schedule.decay_start is not None, "schedule.decay_start replaces it"),
    Idle(
        ("schedule.warmup",),
        lambda c: c.init.state == "all" and c.schedule.name == "wsd",
        "a branch with init.state=all has no new warmup",
    ),
    Idle(
        ("train.stop_at",), lambda c: (c.train.stop_at or 0) > c.train.steps, "the run ends before that step", "train"
    ),
    Idle(
        ("log.profile",),
        lambda c: not any(0 < n <= c.train.steps for n in c.log.profile),
        "the run has no such step",
        only_in="train",
    ),
    Idle(
        _keys("train", "steps tokens"),
        lambda c: c.ladder.predict or c.ladder.tokens_per_parameter != "auto" or c.train.steps == TrainConfig.steps,
        "ladder.tokens_per_parameter gives each run its length",
        only_in="ladder",
    ),
    Idle(
        ("model.size",),
        lambda c: c.ladder.predict and abs(size_of(c.model) / c.ladder.predict - 1) > TOLERANCE,
        "ladder.predict is the size to predict",
        only_in="ladder",
    ),
    Idle(("checkpoint.keep_weights_only",), lambda c: not c.checkpoint.keep_every, "checkpoint.keep_every is 0"),
    Idle(_keys("wandb", "project entity"), lambda c: c.wandb.mode == "disabled", "wandb.mode is disabled"),
    Idle(("dist.file",), lambda c: c.dist.rendezvous == "tcp", "dist.rendezvous is tcp"),
    Idle(_FOR_SLURM, lambda c: c.cluster.launcher == "local", "the job runs on this machine, without Slurm"),
    Idle(_keys("data", "source val_source dir"), lambda c: c.data.mixture, "each entry of data.mixture names its own"),
    Idle(("data.val_fraction",), lambda c: c.data.val_source, "data.val_source is the validation text"),
    Idle(
        ("data.vocab_size",),
        lambda c: not c.data.mixture and c.data.tokenizer not in ("auto", "bpe"),
        "only data.tokenizer=bpe learns a vocabulary",
    ),
    Idle(
        ("data.vocab_size",),
        lambda c: c.data.tokenizer == "auto" and ((c.model.name and c.model.weights == "trained") or c.init.checkpoint),
        "the model brings its own tokenizer",
    ),
    Idle(_keys("data", "hub_config hub_revision"), lambda c: not _reads_the_hub(c), "no source begins with hf://"),
    Idle(("data.mask_documents",), lambda c: c.data.packing == "padded", "a padded row holds one document"),
    Idle(
        _keys("eval", "tasks_every data_dir limit shots scheduler"),
        lambda c: set(c.eval.tasks) <= {"val"},
        "eval.tasks names no task",
        only_in="train",
    ),
    Idle(
        (*_DATA, "eval.max_tokens", "eval.seq_len", "train.seq_len"),
        lambda c: c.eval.tasks and "val" not in c.eval.tasks,
        "eval.tasks does not include val",
        only_in="eval",
    ),
    Idle(
        _DATA,
        lambda c: not _names_text(c),
        "without data.source or data.dir, a run is scored on its own data, as it was trained",
        only_in="eval",
    ),
    Idle(
        _keys("eval", "limit shots scheduler data_dir"), lambda c: c.eval.tasks == ("val",), "no task is scored", "eval"
    ),
]


def why_idle(key: str, config: Config, commands: Sequence[str]) -> str | None:
    """None if the key acts. `commands` is one command, or "submit" and the one that it submits."""
    if not (known := owner(key)):
        return "Hydra only composes this config, and run.dir says where the output goes"
    if not set(commands) & set(READ_BY.get(known, commands)):
        return f"not read by `codsworth {' '.join(commands)}`"
    rules = (rule for rule in IDLE if known in rule.keys and rule.only_in in (None, *commands))
    return next((rule.why for rule in rules if rule.when(config)), None)


def warnings(runs: Iterable[Composed], commands: Sequence[str]) -> list[str]:
    """All that the user should hear about these configs, with each thing said once."""
    said: list[str] = []
    idle: dict[str, str] = {}
    for run in runs:
        said += run.warnings
        if foreign := describe_foreign(run.config):
            said.append(f"This Codsworth does not know {foreign}, and goes on without.")
        if set(commands) & set(READ_BY["train.stages"]):
            said += [
                f"train.stages[{index}] gets no step of its own in a run of {run.config.train.steps} steps."
                for index in without_steps(run.config)
            ]
        for choice, keys in run.groups.items():
            if choice.startswith("optim=") and not keys:  # The default's file is empty, and still names one.
                keys = ["optim.name"]
            reasons = [why_idle(key, run.config, commands) for key in keys]
            if reasons and all(reasons):
                idle.setdefault(choice, str(reasons[0]))
        for key in run.typed:
            if why := why_idle(key, run.config, commands):
                idle.setdefault(key, why)
    for why in dict.fromkeys(idle.values()):
        keys = [key for key in idle if idle[key] == why]
        said.append(f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect: {why}.")
    return list(dict.fromkeys(said))
