"""Every config key on one line: its type, kind, default, meaning and bounds. To add a key, add such a line.

The defaults are the demo, and the files under conf/ hold only what differs from them. A saved run has all of its own
values, so changing a default here affects new runs only.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

Auto = Literal["auto"]
Node = dict[str, Any]  # with sub-keys of the user's own choosing


def _key(kind: str, default: Any, doc: str, **bounds: float) -> Any:
    """`bounds` are pydantic's ge, gt, le and lt. Most upper ones lie far beyond any real run, to catch a slip."""
    return field(default=default, metadata={"kind": kind, "doc": doc, "bounds": bounds})


recipe = partial(_key, "recipe")  # decides the result
corpus = partial(_key, "corpus")  # decides the tokens; a resume checks their fingerprint instead of these keys
rounding = partial(_key, "rounding")  # changes the result by rounding only, so it is recipe in bitwise mode
execution = partial(_key, "execution")  # never changes the weights


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = execution(None, "Run folder or URL; by default runs/NAME[-TAG]-HASH")
    name: str = execution("demo", "NAME; an experiment gives its own")
    tag: str | None = execution(None, "TAG; a new one restarts the same recipe")
    lease: float = execution(30.0, "In a bucket: seconds of silence after which another job may take over", ge=1)


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = recipe(None, "With model=pretrained or stock: a transformers model's hub name or folder")
    weights: Literal["trained", "fresh"] = recipe("trained", "model=stock sets fresh")
    factory: Node | None = recipe(None, "Your own model: _target_ and its arguments")
    router_loss: float | Auto = recipe("auto", "Weight of the experts' load-balancing loss; auto is the model's", ge=0)
    size: int | None = recipe(None, "Non-embedding parameters; replaces the shape", ge=1000, le=10**12)
    layers: int = recipe(4, "Transformer blocks", ge=1, le=1024)
    width: int = recipe(128, "Hidden size", ge=1, le=131_072)
    heads: int = recipe(4, "Query heads", ge=1, le=4096)
    kv_heads: int = recipe(4, "Key-value heads; must divide heads", ge=1, le=4096)
    head_dim: int = recipe(32, "Head size; must be even", ge=2, le=4096)
    ffn: int = recipe(384, "MLP hidden size", ge=1, le=1_048_576)
    vocab_size: int | Auto = recipe("auto", "auto pads the tokenizer's to a multiple of 64", ge=1, le=4_194_304)
    tied: bool = recipe(True, "Tie the embedding and the head")
    rope_theta: float = recipe(10000.0, "RoPE base", gt=0)
    norm_eps: float = recipe(1e-6, "RMSNorm epsilon", gt=0)
    dropout: float = recipe(0.0, "Attention dropout", ge=0, lt=1)
    init_scale: float = recipe(0.25, "Hidden matrices' initial std is init_scale/sqrt(fan_in)", gt=0)
    embed_scale: float = recipe(0.5, "The embedding's is embed_scale/sqrt(width)", gt=0)
    init: Literal["plain", "scaled", "primed"] = recipe(
        "primed", "plain; scaled by depth; primed adds an induction head"
    )
    trust_remote_code: bool = execution(False, "Run the code that a model carries")

    @property
    def is_pretrained(self) -> bool:
        return bool(self.name) and self.weights == "trained"


@dataclass(frozen=True)
class DataConfig:
    source: str | None = corpus(None, "File, folder, glob, URL or hf://owner/name; else data.dir, else the stdlib")
    val_source: str | None = corpus(None, "Validation text; by default held out of source")
    val_fraction: float = corpus(0.01, "The fraction held out", gt=0, lt=1)
    format: str = corpus("auto", "text, json, csv, parquet, arrow or bin")
    text_field: str = corpus("text", "Field or column with the text; a.b is nested")
    prompt_field: str | None = corpus(None, "Field with a prompt, which text_field answers")
    chat_template: str = corpus("auto", "auto (the tokenizer's), default (ours) or a .jinja file")
    template_may_drop: bool = corpus(False, "Go on if it leaves out an answer's words, a message or the tools")
    ignore_fields: str | None = corpus(None, "Fields of a conversation to leave unread, joined by +")
    special_tokens: Literal["text", "parse"] = corpus("text", "parse reads their strings in a text as those tokens")
    separator: str | None = corpus(None, "Splits plain text into documents; \\n is a newline")
    encoding: str = corpus("utf-8", "Encoding of files without a byte-order mark")
    quotes: bool | Literal["always"] = corpus(True, "Quotes enclose CSV cells; always, even whole rows")
    header_line: int | None = corpus(None, "The CSV header's line; by default the first with text_field", ge=1)
    id_type: Literal["auto", "uint16", "uint32", "int64"] = corpus("auto", "uint16, uint32 or int64, for a bare .bin")
    splits: bool = corpus(True, "Leave out files named test or validation")
    skip_bad: bool = corpus(False, "Count and skip bad records")
    hub_config: str | None = corpus(None, "The hub dataset's config")
    hub_split: str = corpus("train", "Split of a hub dataset or folder")
    hub_revision: str | None = corpus(None, "By default the one that fetch pinned")
    max_tokens: int | None = corpus(None, "Stop reading source at this count", ge=1)
    tokenizer: str = corpus("auto", "bytes, bpe, hub name or path; auto is the store's or model's, else bpe")
    vocab_size: int = corpus(2048, "Vocabulary that bpe learns", ge=257, le=4_194_304)
    start_token: str = corpus("auto", "Begins each document: a token, none, or the tokenizer's")
    end_token: str = corpus("auto", "Ends each document; auto is the tokenizer's end-of-text")
    dir: str | None = corpus(None, "Token store; by default data/NAME-HASH, or stores/ beside a run in a bucket")
    mixture: tuple[Node, ...] = corpus((), "Several corpora: [{source:a,weight:3},{dir:b,name:code}]")
    packing: Literal["packed", "whole", "padded"] = recipe("packed", "For plain text: packed, whole or padded")
    mask_documents: bool = recipe(False, "Confine attention and positions to each document")
    exclude: tuple[str, ...] = recipe((), "Documents to replace by padding: a list from `find`, or FILE:LINE")
    stage_dir: str | None = execution(None, "Node-local folder to copy the store to")
    checksums: bool = execution(True, "Verify the store's files")
    num_workers: int | Auto = execution("auto", "Loader processes per rank; auto is 2 on CUDA, else 0", ge=0, le=256)
    prefetch_factor: int = execution(2, "Steps that each reads ahead", ge=1, le=1024)
    pin_memory: bool = execution(True, "Pin batches on CUDA")


@dataclass(frozen=True)
class OptimConfig:
    """`auto` follows the model's shape, the batch and the steps, by auto_settings in training/optim.py."""

    name: str = recipe("muon", "Set by optim=muon or optim=adamw")
    factory: Node | None = recipe(None, "Your own optimizer: _target_ and its arguments")
    lr: float | Auto = recipe("auto", "Peak learning rate of hidden matrices; for auto, see auto_settings", gt=0)
    embed_lr: float | Auto = recipe("auto", "That of an untied embedding", gt=0)
    head_lr: float | Auto = recipe("auto", "That of the head, tied or not", gt=0)
    gain_lr: float | Auto = recipe("auto", "That of norm gains and biases", gt=0)
    momentum: float | Auto = recipe("auto", "Muon's Nesterov momentum", ge=0, lt=1)
    momentum_warmup: int = recipe(100, "Steps over which it rises", ge=0)
    balance: bool = recipe(True, "Normalize rows and columns of Muon's input, and neurons of its update")
    by_head: bool = recipe(True, "Orthogonalize each head's queries and keys separately")
    beta1: float = recipe(0.8, "AdamW's first-moment decay", ge=0, lt=1)
    beta2: float = recipe(0.98, "AdamW's second-moment decay", ge=0, lt=1)
    eps: float = recipe(1e-10, "AdamW's epsilon", gt=0)
    weight_decay: float | Auto = recipe("auto", "Decoupled, on hidden matrices", ge=0)
    clip: float = recipe(1.0, "Gradient clipping norm; 0 is off", ge=0)


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = recipe("wsd", "wsd (warmup-stable-decay) or cosine")
    warmup: int = recipe(10, "Linear warmup steps", ge=0)
    decay: float = recipe(0.8, "wsd: final fraction of steps that decay linearly", ge=0, le=1)
    decay_start: int | None = recipe(None, "wsd: last step at the peak; replaces decay", ge=0)
    floor: float = recipe(0.0, "Final learning rate over the peak", ge=0, le=1)


@dataclass(frozen=True)
class TrainConfig:
    steps: int = recipe(300, "Optimizer steps", ge=1, le=10**12)
    tokens: int | None = recipe(None, "Replaces steps, rounding up", ge=1)
    seq_len: int = recipe(128, "Sequence length", ge=1, le=16_777_216)
    global_batch: int = recipe(16, "Sequences per step, over all ranks", ge=1, le=1_048_576)
    stages: tuple[Node, ...] = recipe((), "Mid-run changes: [{from_step:11,global_batch:8,seq_len:256}]")
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = recipe("auto", "fp32, bf16, fp16; or fp8, never auto")
    bitwise: bool = recipe(False, "Bit-identical weights at any world size")
    skip_spikes: float | None = recipe(None, "Skip steps with this multiple of the usual gradient norm", gt=1)
    average: float = recipe(0.0, "Final fraction of steps whose weights are averaged", ge=0, le=1)
    shard: bool | int | Auto = rounding("auto", "Ranks per FSDP group; true is all", ge=1)
    micro_batch: int | Auto = rounding("auto", "Most sequences per forward pass", ge=1)
    loss_chunk: int | Auto = rounding("auto", "Most tokens whose logits exist at once", ge=1)
    compile: bool | Auto = rounding("auto", "auto compiles on CUDA, and long CPU runs")
    threads: int | Auto = rounding("auto", "CPU threads per rank", ge=1, le=4096)
    reduce_dtype: Literal["fp32", "bf16"] = rounding("fp32", "bf16 halves gradient traffic")
    activation_checkpointing: bool | int | Auto = execution("auto", "Blocks to checkpoint; true is all", ge=0)
    memory_limit: str | None = execution(None, "Per rank, such as 3GiB")
    stop_at: int | None = execution(None, "Save and exit after this step", ge=1)
    max_bad_steps: int = execution(5, "Stop after this many consecutive non-finite steps", ge=1)


@dataclass(frozen=True)
class InitConfig:
    checkpoint: str | None = recipe(None, "Run or checkpoint to branch from, and to inherit settings from")
    state: Literal["weights", "all"] = recipe("weights", "all also keeps the optimizer and the step")
    continue_data: bool | Auto = recipe("auto", "Read on where the parent stopped; auto does unless seed differs")
    skip_batches: int = recipe(0, "Batches to skip first", ge=0, le=10**12)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = execution(0, "Steps between saves; 0 is off", ge=0)
    minutes: float = execution(15.0, "Minutes between saves; 0 is off", ge=0)
    keep: int = execution(3, "Newest checkpoints to keep", ge=1)
    keep_every: int = execution(0, "Steps between permanent checkpoints", ge=0)
    keep_weights_only: bool = execution(False, "Drop their optimizer state")


@dataclass(frozen=True)
class EvalConfig:
    every: int = execution(100, "Steps between validations; 0 is the last step only", ge=0)
    max_tokens: int | Literal["all"] = execution(131072, "Most validation tokens, or all", ge=1)
    seq_len: int | None = execution(None, "eval: by default the run's or model's", ge=1)
    tasks: tuple[str, ...] = execution((), "core, core/TASK, hellaswag, arc_easy, piqa, lambada_openai, val, or yours")
    tasks_every: int | None = execution(None, "Steps between tasks; by default eval.every", ge=0)
    data_dir: str | None = execution(None, "Folder of TASK.jsonl files, replacing the hub")
    limit: int | None = execution(None, "Most items per task", ge=1)
    shots: int = execution(0, "Few-shot examples", ge=0)
    model: str | None = execution(None, "eval: checkpoint, run folder or hub name")
    output: str | None = execution(None, "eval: JSON file for the scores")
    items: str | None = execution(None, "JSON Lines file for each item's result, at the latest scoring")
    contamination: bool = execution(False, "Count the items that were trained on, and score the rest")
    watch: bool = execution(False, "eval: score each new checkpoint")
    scheduler: bool = execution(False, "Rank 0 only dispatches task work")


@dataclass(frozen=True)
class LogConfig:
    every: int = execution(20, "Steps between progress lines", ge=1)
    layer_norms: bool = execution(False, "Record per-layer gradient and update norms")
    tensorboard: bool = execution(False, "Write metrics to RUN/tensorboard/")
    profile: tuple[int, ...] = execution((), "Steps to trace into RUN/traces/")


@dataclass(frozen=True)
class DistConfig:
    device: Literal["auto", "cpu", "mps"] = execution("auto", "cpu or mps; auto prefers CUDA")
    rendezvous: Literal["auto", "tcp", "file"] = execution("auto", "tcp or file; auto prefers tcp")
    file: str | None = execution(None, "Rendezvous file; by default in the run folder")
    timeout: float | None = execution(None, "Seconds without progress: 600, or 3600 for the file", gt=0, le=10**9)


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["disabled", "offline", "online"] = execution("disabled", "Or offline, or online")
    project: str = execution("codsworth", "Project")
    entity: str | None = execution(None, "Team")


@dataclass(frozen=True)
class ClusterConfig:
    launcher: Literal["auto", "slurm", "local"] = execution("auto", "slurm or local; auto looks for sbatch")
    nodes: int = execution(1, "Nodes", ge=1, le=65_536)
    gpus: int = execution(8, "GPUs per node", ge=0, le=1024)
    tasks: int | Auto = execution("auto", "Tasks per node; auto is one per GPU", ge=1, le=1024)
    cpus: int = execution(8, "CPUs per task", ge=1)
    memory: str | None = execution(None, "Per node, such as 200G")
    time: str = execution("240", "Time limit: minutes or [D-]HH:MM:SS")
    partition: str | None = execution(None, "sbatch --partition")
    cpu_partition: str | None = execution(None, "The partition for preparation")
    account: str | None = execution(None, "sbatch --account")
    qos: str | None = execution(None, "sbatch --qos")
    nodelist: str | None = execution(None, "sbatch --nodelist")
    constraint: str | None = execution(None, "sbatch --constraint")
    sbatch: Node | None = execution(None, "Other flags: +cluster.sbatch.exclude=n3")
    job_name: str | None = execution(None, "By default run.name")
    log_dir: str = execution("runs/jobs/%j", "%j is the job id")
    setup: str | None = execution(None, "Script that jobs source; by default slurm/env.sh")
    parallel: int = execution(8, "Most concurrent jobs of a sweep", ge=1)
    dry_run: bool = execution(False, "Only show the script")
    signal_delay: int = execution(120, "Seconds of warning before the time limit", ge=0)
    signal: Literal["USR1", "USR2"] = execution("USR1", "The warning signal, or USR2")
    requeue: bool = execution(True, "Requeue after a warning or preemption")
    max_requeues: int = execution(30, "Most consecutive requeues without progress", ge=0)


@dataclass(frozen=True)
class PlanConfig:
    card: str = execution("H100", "A GPU (B200, A100-40, T4, ...) or its memory (24GiB)")
    gpus: int = execution(8, "How many", ge=1, le=1_048_576)
    mfu: float = execution(0.4, "Assumed model FLOPs utilization", gt=0, le=1)


@dataclass(frozen=True)
class BenchConfig:
    steps: int = execution(10, "Steps to time", ge=1)
    warmup: int = execution(2, "Untimed steps first", ge=1)
    output: str | None = execution(None, "JSON file for the figures")
    trace: str | None = execution(None, "File for a Chrome trace")


@dataclass(frozen=True)
class LadderConfig:
    sizes: tuple[int, ...] = execution((), "Each rung's model.size; by default five", ge=1000, le=10**12)
    tokens_per_parameter: float | Auto = execution("auto", "auto is 20, or without predict the config's own", gt=0)
    predict: int | None = execution(None, "The model.size to predict; by default the config's", ge=1000, le=10**12)
    keep: tuple[str, ...] = execution((), "Shape keys fixed at all sizes; by default those typed")
    scale_batch: bool = execution(True, "Shrink the batch and warmup for short rungs")
    fit_only: bool = execution(False, "Only fit the finished rungs")


@dataclass(frozen=True)
class Config:
    seed: int = recipe(0, "Seeds initialization, data order and dropout", ge=0, le=2**64 - 1)
    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    train: TrainConfig = TrainConfig()
    init: InitConfig = InitConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    dist: DistConfig = DistConfig()
    wandb: WandbConfig = WandbConfig()
    cluster: ClusterConfig = ClusterConfig()
    plan: PlanConfig = PlanConfig()
    bench: BenchConfig = BenchConfig()
    callbacks: Node | None = recipe(None, "Your own: +callbacks.NAME._target_ and its arguments")
    ladder: LadderConfig = LadderConfig()

    # These two are not keys. They say where the config came from.
    # What an edited Codsworth saved and this schema does not allow. Such a config can be read, but not trained.
    foreign: dict[str, object] = field(default_factory=dict, hash=False)
    # A hash of the recipe as the user gave it, before any default. See checkpoint/locate.py.
    command: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class StageEntry:
    """What an entry of train.stages may hold. It lasts until the next entry, which inherits what it does not name."""

    from_step: int = recipe(None, "Its first step", ge=1)
    from_share: float = recipe(None, "Or the fraction of the run that comes before it", ge=0, lt=1)
    global_batch: int = recipe(None, "As train.global_batch", ge=1, le=1_048_576)
    seq_len: int = recipe(None, "As train.seq_len", ge=1, le=16_777_216)
    weights: tuple[float, ...] = recipe(None, "One for each corpus of data.mixture", ge=0)
    rope_theta: float = recipe(None, "As model.rope_theta", gt=0)
