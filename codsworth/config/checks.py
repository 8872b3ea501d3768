"""From plain values to a checked Config before any work starts, and the warnings for keys that have no effect."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise

from codsworth import bucket
from codsworth.config.keys import KEYS, SECTIONS, Tree, as_number, checked, nest, owner, scalars
from codsworth.config.schema import Config, DataConfig, TrainConfig
from codsworth.config.sizing import SHAPE_KEYS, TOLERANCE, shape_for, size_of
from codsworth.config.stages import check_stages, checked_entry, first_steps, with_tokens
from codsworth.errors import UserError, first_line
from codsworth.files import refuse_url

URL_KEYS = r"run\.dir|init\.checkpoint|eval\.model|data\.(mixture\.\d+\.)?(source|val_source|dir|exclude.*)"


def build(values: Tree, typed: Collection[str] = KEYS) -> Config:
    """Each value checked by itself, by dotted key. Missing keys take their defaults.

    model.size and train.tokens give way to what they stand for. Only the `typed` keys of the shape hold beside a size.
    """
    # Backwards, so that a bad ladder.predict is blamed and not the model.size that refers to it.
    values = {key: checked(key, values[key]) for key in reversed(list(values))}
    if size := values.pop("model.size", None):
        if values.get("model.name") or values.get("model.factory"):
            raise UserError("model.size shapes our own model, and model.name or model.factory is another. Remove one.")
        fixed = {key.removeprefix("model."): values[key] for key in SHAPE_KEYS if key in typed and key in values}
        values |= zip(SHAPE_KEYS, shape_for(size, **fixed))
    if not values.get("init.checkpoint") and values.get("init.continue_data") is False:
        del values["init.continue_data"]  # Without a parent, it is one recipe either way.
    values["data.exclude"] = tuple(sorted({one for name in values.get("data.exclude", ()) for one in _documents(name)}))
    entries = enumerate(values.get("train.stages", TrainConfig.stages))
    values["train.stages"] = tuple(checked_entry(f"train.stages[{index}]", entry) for index, entry in entries)
    for key in values:
        if isinstance(values[key], dict):  # Removing its last sub-key leaves the same recipe as never having had one.
            kept = {name: item for name, item in values[key].items() if item is not None or key != "callbacks"}
            values[key] = kept or None
    tree = nest(values)
    config = Config(**tree | {name: SECTIONS[name](**tree[name]) for name in tree.keys() & SECTIONS})
    return with_tokens(config, config.train.tokens) if config.train.tokens else config


def _documents(name: str) -> list[str]:
    """A list gives way to the documents that it names, so the recipe holds its content, and a resume needs no file."""
    if re.fullmatch(r".+:\d{1,12}", name):
        return [name]
    file = bucket.local(name)
    try:
        entries = [entry for entry in json.loads(file.read_bytes()) if entry.get("split") != "val"]
        fields = (("store", "document") if "document" in entry else ("file", "line") for entry in entries)
        return [f"{entry[place]}:{as_number(entry[number]):d}" for entry, (place, number) in zip(entries, fields)]
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(
            f"data.exclude={name} is no list of documents ({first_line(error)}). Name the --output of `codsworth "
            'find`, or a JSON file like [{"file": "corpus.jsonl", "line": 7}]. To resume without it, use '
            "--config RUN/config.yaml."
        ) from None


def check(config: Config) -> None:
    """The keys against each other."""
    model = config.model
    train = config.train
    init = config.init
    if model.heads % model.kv_heads:
        raise UserError(f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}. Change one of them.")
    if model.head_dim % 2:
        raise UserError(f"model.head_dim={model.head_dim} must be even, because RoPE rotates pairs.")
    if model.name and model.factory:
        raise UserError("model.factory and model.name each say which model to train. Remove one of them.")
    if model.weights == "fresh" and not model.name:
        raise UserError("model.weights=fresh needs an architecture. Write model=stock model.name=NAME.")
    is_sharded = train.shard is True or train.shard not in ("auto", False, 1)
    if train.bitwise and (is_sharded or train.precision == "fp16" or train.reduce_dtype != "fp32"):
        raise UserError(
            "train.bitwise sums whole gradients as integers, so it goes with none of train.shard, "
            "train.precision=fp16 and train.reduce_dtype=bf16. Remove one or the other."
        )
    if (init.state == "all" or init.continue_data is True) and not init.checkpoint:
        raise UserError("init.state=all and init.continue_data need a checkpoint to branch from. Set init.checkpoint.")
    if train.memory_limit:
        parse_size(train.memory_limit, "train.memory_limit")
    if not init.checkpoint:  # A branch's are checked once it has inherited its mixture.
        check_stages(config)

    # Only that a target is named. Importing it would run its code, which is for training to do.
    nodes = {f"callbacks.{name}": node for name, node in (config.callbacks or {}).items()}
    for key, node in (nodes | {"model.factory": model.factory, "optim.factory": config.optim.factory}).items():
        if node is not None and not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
            raise UserError(f"{key} does not say what to call. Add +{key}._target_=package.Name.")
    for data in corpora(config.data):
        try:
            b"text".decode(data.encoding, "replace")  # Python also has codecs, such as hex, that do not give text.
        except (LookupError, ValueError):
            raise UserError(f"data.encoding={data.encoding} is not an encoding of text. Try utf-8 or cp1252.") from None
    for path, text in scalars(asdict(config), "The config"):
        key = ".".join(map(str, path))
        if isinstance(text, str) and "\0" in text and not key.endswith("separator"):
            raise UserError(f"{key} holds a NUL character, which no name or path can. Remove it.")
        is_users_own = key.startswith(("callbacks.", "model.factory.", "optim.factory.", "cluster.sbatch."))
        if bucket.is_url(text) and re.fullmatch(URL_KEYS, key):
            bucket.check_url(str(text))
        elif not (is_users_own or re.match(r".*separator=|.*(source|exclude.*)=hf://", f"{key}={text}")):
            refuse_url(str(text), f"{key}=")
        if re.search("(dir|checkpoint|model|items|output)$", key) and os.path.expanduser(str(text)).startswith("~"):
            raise UserError(f"{key}={text} begins with the home of a user who does not exist. Write ~/ for your own.")


def corpora(data: DataConfig) -> list[DataConfig]:
    """The keys of each corpus. An entry of a mixture overrides the data keys around it."""
    shared = replace(data, source=None, val_source=None, dir=None, mixture=())
    found = []
    for entry in data.mixture:
        own = {name: checked(f"data.{name}", entry[name]) for name in entry.keys() - {"weight", "name"}}
        if not own.keys() & {"source", "dir"}:
            raise UserError(f"The data.mixture entry {entry} needs a source or a dir.")
        found.append(replace(shared, **own))
    return found or [data]


def parse_size(text: str, key: str) -> int:
    """Bytes in a size such as 3GiB or 500MB. A bare G or M is binary, as in Slurm."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMGT])(I?B)?|B)?", text.strip().upper())
    if not match or not float(match[1]):
        raise UserError(f"{key}={text} is not a size. Write it like 3GiB or 512MiB.")
    base = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * base ** " KMGT".index(match[2] or " "))


def format_size(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


# The sections and keys that each command ignores. One that is listed nowhere, such as a new section, is taken to act.
SUBMIT = (
    "cluster.launcher cluster.nodes cluster.gpus cluster.tasks cluster.cpus cluster.memory cluster.time "
    "cluster.partition cluster.cpu_partition cluster.account cluster.qos cluster.nodelist cluster.constraint "
    "cluster.sbatch cluster.job_name cluster.log_dir cluster.setup cluster.parallel cluster.dry_run cluster.signal "
    "cluster.signal_delay "
)
SHAPE = "model.size model.layers model.width model.heads model.kv_heads model.head_dim model.ffn model.tied"
INIT = "model.init model.init_scale model.embed_scale"
MUON = "optim.momentum optim.momentum_warmup optim.balance optim.by_head"
CORPUS = " ".join(key for key, field in KEYS.items() if field.metadata["kind"] == "corpus")
NO_RUN = "run schedule checkpoint log wandb callbacks ladder hydra init train.stop_at train.max_bad_steps"
IGNORED = {
    "train": "plan bench ladder eval.model eval.output eval.watch eval.seq_len",
    "ladder": "plan bench hydra eval.model eval.output eval.watch eval.seq_len",
    "prepare": f"{NO_RUN} seed model optim train eval plan bench data.packing data.mask_documents data.stage_dir "
    "data.exclude data.num_workers data.prefetch_factor data.pin_memory",
    "fetch": f"{NO_RUN} seed model optim train dist cluster plan bench data.packing data.dir eval.every eval.limit",
    "eval": f"{NO_RUN} seed model optim train plan bench eval.every eval.tasks_every data.num_workers",
    "bench": f"{NO_RUN} eval cluster plan {CORPUS}",
    "plan": f"{NO_RUN} seed optim eval dist cluster bench {INIT} {CORPUS}",
}
# The exceptions, in sections that the command otherwise ignores.
READ = {
    "prepare": "model.name init.checkpoint run.dir run.lease",
    "fetch": "model.name",
    "eval": "model.trust_remote_code train.seq_len train.precision train.memory_limit",
    "bench": "init.checkpoint data.tokenizer data.vocab_size data.dir",
    "plan": "init.checkpoint data.tokenizer data.vocab_size data.dir optim.name optim.factory log.layer_norms",
}


def unused_key_warnings(config: Config, typed: Mapping[str, Collection[str]], commands: Sequence[str]) -> list[str]:
    """`typed` has the keys that each word of the user's sets, where a word is a key or a choice such as model=124m.

    `commands` is one command, or "submit" and the one that it submits.
    """
    read = READ.get(commands[-1], "").split()
    ignored = IGNORED[commands[-1]]
    rules = [(f"{ignored} {'' if 'submit' in commands else SUBMIT}", f"not read by `codsworth {' '.join(commands)}`")]
    if "submit" in commands:
        rules.append(("hydra", "submit is its own launcher"))
    rules += _overruled(config, commands[-1])
    unused: dict[str, list[str]] = {}

    def reason(key: str) -> str | None:
        names = {owner(key), re.split("[./]", key)[0]}
        return next((why for keys, why in (rules[1:] if key in read else rules) if names & set(keys.split())), None)

    for word, keys in typed.items():
        reasons = [reason(key) for key in keys]
        if reasons and all(reasons):
            unused.setdefault(str(reasons[0]), []).append(word)
    said = [f"{', '.join(words)} ha{'ve' if words[1:] else 's'} no effect: {why}." for why, words in unused.items()]
    for index, (first, stop) in enumerate(pairwise([*first_steps(config), config.train.steps + 1])):
        if first >= stop:
            said.append(f"train.stages[{index}] gets no step of its own in a run of {config.train.steps} steps.")
    return said


def _overruled(config: Config, command: str) -> Iterator[tuple[str, str]]:
    """Keys that another key's value leaves with nothing to do, and why."""
    model = config.model
    data = config.data
    ladder = config.ladder
    if model.name:
        yield f"{SHAPE} {INIT} model.norm_eps", "a transformers model follows its own config.json"
        if model.weights == "trained":
            yield "model.vocab_size data.vocab_size", "a pretrained model brings its own vocabulary"
    else:
        yield "model.router_loss", "only a transformers model has a router"
    if model.factory:
        yield f"{SHAPE} {INIT} model.norm_eps model.dropout model.rope_theta", "use +model.factory.NAME=VALUE instead"
    elif model.tied and not model.name:
        yield "optim.embed_lr", "a tied embedding is the head, which takes optim.head_lr"
    if config.init.checkpoint:
        yield INIT, "the weights come from init.checkpoint"
    if config.optim.factory:
        yield f"{MUON} optim.name optim.beta1 optim.beta2 optim.eps", "use +optim.factory.NAME=VALUE instead"
    if config.optim.name == "adamw":
        yield MUON, "that is for optim=muon, and AdamW's momentum is optim.beta1"
    if config.schedule.name == "cosine":
        yield "schedule.decay schedule.decay_start", "a cosine decays throughout"
    if config.init.state == "all":
        yield "schedule.warmup", "a branch with init.state=all keeps its parent's"
    if config.schedule.decay_start is not None:
        yield "schedule.decay", "schedule.decay_start replaces it"
    if data.mixture:
        yield "data.source data.val_source data.dir", "each entry of data.mixture names its own"
    elif data.tokenizer not in ("auto", "bpe"):
        yield "data.vocab_size", "only data.tokenizer=bpe learns a vocabulary"
    if data.val_source:
        yield "data.val_fraction", "data.val_source is the validation text"
    if "hf://" not in str(data):
        yield "data.hub_config data.hub_revision", "no source begins with hf://"
    if config.wandb.mode == "disabled":
        yield "wandb.project wandb.entity", "wandb.mode is disabled"
    if command == "train" and set(config.eval.tasks) <= {"val"}:
        of_tasks = "eval.limit eval.shots eval.scheduler eval.data_dir eval.tasks_every eval.items eval.contamination"
        yield of_tasks, "eval.tasks names no task"
    if {"." not in name and name.partition("/")[0] for name in config.eval.tasks} - {"val"} == {"core"}:
        yield "eval.shots", "each of CORE's tasks has its own"
    if command == "eval":
        if config.eval.tasks and "val" not in config.eval.tasks:
            yield "data eval.max_tokens eval.seq_len train.seq_len", "eval.tasks does not include val"
        if not (data.source or data.val_source or data.dir or data.mixture):
            yield "data", "without data.source or data.dir, a run is scored on its own data, as it was trained"
    if command == "ladder" and ladder.predict and abs(size_of(model) / ladder.predict - 1) > TOLERANCE:
        yield "model.size", "ladder.predict is the size to predict"
    if command == "ladder" and (ladder.predict or ladder.tokens_per_parameter != "auto"):
        yield "train.steps train.tokens", "ladder.tokens_per_parameter gives each run its length"
