"""Every config key, once: its type, default, meaning, and whether it can change the result.

The defaults are the demo under recipe=v1, and versions.py has those that a later version changes.
Run folder names hash only values that differ from them, so a new key whose default keeps the old behaviour
renames no run. For the same reason a released default must never change.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

Auto = Literal["auto"]


def _key(kind: str, default: Any, doc: str, **bounds: float) -> Any:
    return field(default=default, metadata={"kind": kind, "doc": doc, **bounds})


recipe = partial(_key, "recipe")  # decides the result
corpus = partial(_key, "corpus")  # decides the tokens; a resume checks their fingerprint instead of these keys
rounding = partial(_key, "rounding")  # changes the result by rounding only, so it is recipe in bitwise mode
execution = partial(_key, "execution")  # never changes the weights


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = execution(None, "The run folder; by default runs/NAME[-TAG]-HASH, with a hash of the recipe")
    name: str = execution("demo", "NAME in the default run folder")
    tag: str | None = execution(None, "TAG in the default run folder; a new tag starts the same recipe afresh")


@dataclass(frozen=True)
class ModelConfig:
    name: str | None = recipe(None, "With model=pretrained or stock: a hub name or folder of a transformers causal LM")
    weights: Literal["trained", "fresh"] = recipe("trained", "Set by the group: model=stock starts model.name afresh")
    factory: dict[str, Any] | None = recipe(None, "Your own model: +model.factory._target_=pkg.Net, and its arguments")
    router_loss: float | Auto = recipe("auto", "Weight of the experts' balancing loss; auto is the model's", least=0)
    size: int | None = recipe(None, "Stands in for the shape: parameters outside the embedding and head", least=1000)
    layers: int = recipe(4, "Transformer blocks", least=1)
    width: int = recipe(128, "Size of the residual stream", least=1)
    heads: int = recipe(4, "Query heads", least=1)
    kv_heads: int = recipe(4, "Key-value heads; must divide heads", least=1)
    head_dim: int = recipe(32, "Size of each head; must be even", least=2)
    ffn: int = recipe(384, "Hidden size of the feed-forward layer", least=1)
    vocab_size: int | Auto = recipe("auto", "Embedding rows; auto pads the tokenizer's to a multiple of 64", least=1)
    tied: bool = recipe(True, "Share one matrix between the embedding and the head")
    rope_theta: float = recipe(10000.0, "Base of the rotary frequencies", above=0)
    norm_eps: float = recipe(1e-6, "RMSNorm epsilon", above=0)
    dropout: float = recipe(0.0, "Attention dropout", least=0, below=1)
    init_scale: float = recipe(0.25, "Hidden matrices start with standard deviation init_scale/sqrt(fan-in)", above=0)
    embed_scale: float = recipe(0.5, "The embedding starts with standard deviation embed_scale/sqrt(width)", above=0)
    init: Literal["plain", "scaled", "primed"] = recipe(
        "plain",
        "scaled suits the weights to the depth and width, and lets attention copy; primed also wires an induction head",
    )
    trust_remote_code: bool = execution(False, "Let a model run the Python code that it carries")


@dataclass(frozen=True)
class DataConfig:
    source: str | None = corpus(None, "File, folder, glob or hf://owner/name; else the store in dir, else the stdlib")
    val_source: str | None = corpus(None, "Validation text; by default a held-out share of source")
    val_fraction: float = corpus(0.01, "The share held out when there is no val_source", above=0, below=1)
    format: str = corpus("auto", "text, json, csv, parquet, arrow or bin; auto goes by each file's extension")
    text_field: str = corpus("text", "The field or column that holds the text; a.b reaches into a JSON object")
    prompt_field: str | None = corpus(None, "A field with a prompt, to which text_field then holds the answer")
    chat_template: str = corpus("auto", "auto is the tokenizer's, else ours; default is ours; or a .jinja file")
    separator: str | None = corpus(None, "Splits a plain-text file into documents; \\n stands for a line break")
    encoding: str = corpus("utf-8", "Encoding of files that have no byte-order mark and are not plainly UTF-8")
    quotes: bool | Literal["always"] = corpus(True, "A double quote opens a CSV cell; always, even around whole rows")
    header_line: int | None = corpus(None, "The line of a CSV header; by default the first with text_field", least=1)
    id_type: Literal["auto", "uint16", "uint32", "int64"] = corpus("auto", "Of the ids in a .bin without metadata")
    splits: bool = corpus(True, "Leave out files whose names say test or validation; false reads them all")
    skip_bad: bool = corpus(False, "Count and skip bad records instead of stopping")
    hub_config: str | None = corpus(None, "The hub dataset's config, such as sample-10BT")
    hub_split: str = corpus("train", "The split of a hub dataset, or of a folder that holds several")
    hub_revision: str | None = corpus(None, "The hub dataset's revision; by default the one that fetch pinned")
    max_tokens: int | None = corpus(None, "Stop reading source after the document that reaches this count", least=1)
    tokenizer: str = corpus("auto", "bytes, bpe, a hub name or a path; auto is the store's or model's own, else bpe")
    vocab_size: int = corpus(2048, "Size of the vocabulary that bpe learns", least=257)
    start_token: str = corpus("auto", "Begins each document: a token, none, or auto for what the tokenizer puts first")
    end_token: str = corpus("auto", "Ends each document; auto is the tokenizer's end of a text, not of a chat turn")
    dir: str | None = corpus(None, "The token store; by default data/NAME-HASH. Prepared on first use")
    mixture: tuple[dict[str, Any], ...] = corpus((), "Several corpora: [{source: a, weight: 3}, {dir: b, name: code}]")
    packing: Literal["packed", "whole", "padded"] = recipe(
        "packed", "Fill every row; fill it but cut no document that fits one; or give each document its own rows"
    )
    mask_documents: bool = recipe(False, "In shared rows, confine attention and positions to each document")
    stage_dir: str | None = execution(None, "A folder on each node's local disk to copy the store to")
    checksums: bool = execution(True, "Refuse a store whose files fail their checksums")
    num_workers: int | Auto = execution("auto", "Loader processes per rank; auto is 2 on CUDA, 0 on CPU", least=0)
    prefetch_factor: int = execution(2, "Steps that each loader process reads ahead", least=1)
    pin_memory: bool = execution(True, "On CUDA, pin batches so that their copy overlaps compute")


@dataclass(frozen=True)
class OptimConfig:
    name: str = recipe("muon", "Set by the group: optim=muon or optim=adamw")
    factory: dict[str, Any] | None = recipe(None, "Your own: +optim.factory._target_=torch.optim.NAdam, and arguments")
    lr: float | Auto = recipe(
        "auto", "Peak rate of hidden matrices; here and below, auto is the recipe's rule", above=0
    )
    embed_lr: float | Auto = recipe("auto", "Peak rate of an untied embedding", above=0)
    head_lr: float | Auto = recipe("auto", "Peak rate of the head, tied or not", above=0)
    gain_lr: float | Auto = recipe("auto", "Peak rate of norm gains and biases", above=0)
    momentum: float | Auto = recipe(0.95, "Muon's Nesterov momentum", least=0, below=1)
    momentum_warmup: int = recipe(0, "Steps over which that momentum rises to its value", least=0)
    balance: bool = recipe(False, "Even out the rows and columns of Muon's input, and the neurons of its update")
    by_head: bool = recipe(False, "Muon takes each head's rows of the queries and the keys as a matrix")
    beta1: float = recipe(0.8, "AdamW's decay of the gradient's mean", least=0, below=1)
    beta2: float = recipe(0.95, "AdamW's decay of the gradient's square", least=0, below=1)
    eps: float = recipe(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float | Auto = recipe(0.025, "Decoupled decay of hidden matrices", least=0)
    clip: float = recipe(1.0, "Largest gradient norm; 0 turns clipping off", least=0)


@dataclass(frozen=True)
class ScheduleConfig:
    name: Literal["wsd", "cosine"] = recipe("wsd", "Warmup-stable-decay, or a cosine after the warmup")
    warmup: int = recipe(10, "Steps of linear warmup", least=0)
    decay: float = recipe(0.7, "wsd: the share of steps, at the end, that decay linearly", least=0, most=1)
    decay_start: int | None = recipe(None, "wsd: the last step at the full rate; replaces decay", least=0)
    floor: float = recipe(0.0, "Where the decay ends, as a share of the peak rate", least=0, most=1)


@dataclass(frozen=True)
class TrainConfig:
    steps: int = recipe(300, "Optimizer steps", least=1)
    tokens: int | None = recipe(None, "Stands in for steps, rounded up to a whole step", least=1)
    seq_len: int = recipe(128, "Context length", least=1)
    global_batch: int = recipe(16, "Sequences per step, over all ranks", least=1)
    stages: tuple[dict[str, Any], ...] = recipe(
        (), "Changes on the way: [{from_step: 11, global_batch: 8, seq_len: 256, weights: [3, 7], rope_theta: 1e5}]"
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = recipe("auto", "auto is the fastest that the hardware has")
    bitwise: bool = recipe(False, "The same weights, bit for bit, on any number of ranks")
    skip_spikes: float | None = recipe(None, "Skip a step whose gradient norm is this many times the usual", above=1)
    average: float = recipe(0.0, "The share of steps, at the end, over which to average the weights", least=0, most=1)
    shard: bool | int | Auto = rounding("auto", "Ranks that split one copy of the weights; true is all", least=1)
    micro_batch: int | Auto = rounding("auto", "Most sequences in one forward pass", least=1)
    loss_chunk: int | Auto = rounding("auto", "Most tokens whose logits exist at once", least=1)
    compile: bool | Auto = rounding("auto", "auto compiles on CUDA, and on CPU for runs of hours")
    threads: int | Auto = rounding("auto", "CPU threads per rank; auto shares out the node's cores", least=1)
    reduce_dtype: Literal["fp32", "bf16"] = rounding("fp32", "bf16 halves the gradient traffic between ranks")
    activation_checkpointing: bool | int | Auto = execution("auto", "Blocks to recompute; true is all", least=0)
    memory_limit: str | None = execution(None, "A cap per rank, such as 3GiB")
    stop_at: int | None = execution(None, "Save and exit after this step", least=1)
    max_bad_steps: int = execution(5, "Stop after this many non-finite steps in a row", least=1)


@dataclass(frozen=True)
class InitConfig:
    checkpoint: str | None = recipe(None, "A checkpoint to branch from")
    state: Literal["weights", "all"] = recipe("weights", "all also keeps the optimizer, step and data position")
    continue_data: bool = recipe(False, "Go on from the parent's data position, even with init.state=weights")
    skip_batches: int = recipe(0, "Batches to pass over before the first step", least=0)


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = execution(0, "Save every so many steps; 0 saves by the clock only", least=0)
    minutes: float = execution(15.0, "Save when this long has passed since the last save; 0 never does", least=0)
    keep: int = execution(3, "How many of the newest checkpoints to keep", least=1)
    keep_every: int = execution(0, "Also save, and keep for good, every so many steps", least=0)
    keep_weights_only: bool = execution(False, "Drop the optimizer state of those kept by keep_every")


@dataclass(frozen=True)
class EvalConfig:
    every: int = execution(100, "Validate after step 1 and every so many steps; 0 is the last step only", least=0)
    max_tokens: int | Literal["all"] = execution(131072, "Most validation tokens to score, or all", least=1)
    seq_len: int | None = execution(
        None, "codsworth eval: the context; by default the run's, or else the model's", least=1
    )
    tasks: tuple[str, ...] = execution((), "hellaswag, arc_easy, piqa, lambada_openai, val, or your own TASK")
    tasks_every: int | None = execution(None, "Run tasks every so many steps; by default as eval.every", least=0)
    data_dir: str | None = execution(None, "A folder of TASK.jsonl files, read instead of the hub")
    limit: int | None = execution(None, "Score only the first so many items of each task", least=1)
    shots: int = execution(0, "Solved examples to put before each item of a task", least=0)
    model: str | None = execution(None, "codsworth eval: a checkpoint, run folder or hub name")
    output: str | None = execution(None, "codsworth eval: a JSON file for the scores")
    watch: bool = execution(False, "codsworth eval: score each new checkpoint until the run ends")
    scheduler: bool = execution(False, "Rank 0 only hands out task work, and does none itself")


@dataclass(frozen=True)
class LogConfig:
    every: int = execution(20, "Steps between progress lines when the output is not a terminal", least=1)
    layer_norms: bool = execution(False, "Record each layer's gradient norm and update norm")
    tensorboard: bool = execution(False, "Also write the metrics to the run folder's tensorboard/")
    profile: tuple[int, ...] = execution((), "Steps to trace into the run folder's traces/, such as [10,11]")


@dataclass(frozen=True)
class DistConfig:
    device: Literal["auto", "cpu", "mps"] = execution("auto", "auto is CUDA where there is a GPU, and else the CPU")
    rendezvous: Literal["auto", "tcp", "file"] = execution("auto", "auto is tcp where rank 0's address is known")
    file: str | None = execution(None, "Where the rendezvous file goes, if not in the run folder")
    timeout: float | None = execution(None, "Seconds without progress; by default 600, and 3600 for the file", above=0)


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["disabled", "offline", "online"] = execution("disabled", "Whether and how to log to wandb")
    project: str = execution("codsworth", "The wandb project")
    entity: str | None = execution(None, "The wandb team; by default your own")


@dataclass(frozen=True)
class ClusterConfig:
    launcher: Literal["auto", "slurm", "local"] = execution("auto", "submit: auto is slurm where sbatch exists")
    nodes: int = execution(1, "submit: nodes", least=1)
    gpus: int = execution(8, "submit: GPUs per node; preparation asks for none", least=0)
    tasks: int | Auto = execution("auto", "submit: tasks per node; auto is one per GPU, or one", least=1)
    cpus: int = execution(8, "submit: CPUs per task", least=1)
    memory: str | None = execution(None, "submit: memory per node, such as 200G")
    time: str = execution("240", "submit: the time limit, in minutes or as [D-]HH:MM:SS")
    partition: str | None = execution(None, "submit: the partition")
    cpu_partition: str | None = execution(None, "submit: the partition for preparation, if it differs")
    account: str | None = execution(None, "submit: the account")
    qos: str | None = execution(None, "submit: the quality of service")
    nodelist: str | None = execution(None, "submit: the nodes to run on")
    constraint: str | None = execution(None, "submit: the features that nodes must have")
    sbatch: dict[str, Any] | None = execution(None, "submit: any other sbatch flags, as in +cluster.sbatch.exclude=n3")
    job_name: str | None = execution(None, "submit: the job's name; by default run.name")
    log_dir: str = execution("runs/jobs/%j", "submit: the log folder; %j is the job id")
    setup: str | None = execution(None, "submit: a shell file that jobs source; by default slurm/env.sh, if there")
    parallel: int = execution(8, "submit: most jobs of a sweep that run at once", least=1)
    dry_run: bool = execution(False, "submit: show the script and submit nothing")
    signal_delay: int = execution(120, "submit: seconds between the warning and the time limit", least=0)
    signal: Literal["USR1", "USR2"] = execution("USR1", "submit: the warning signal; jobs react to both")
    requeue: bool = execution(True, "Requeue a Slurm job that was warned, preempted or out of time")
    max_requeues: int = execution(30, "Most requeues in a row without progress", least=0)


@dataclass(frozen=True)
class PlanConfig:
    card: str = execution("H100", "plan: a card such as H100, B200, A100-40, V100, T4 or RTX4090, or a size: 24GiB")
    gpus: int = execution(8, "plan: how many cards", least=1)
    mfu: float = execution(0.4, "plan: the share of peak FLOP/s to assume", above=0, most=1)


@dataclass(frozen=True)
class BenchConfig:
    steps: int = execution(10, "bench: steps to time", least=1)
    warmup: int = execution(2, "bench: steps to take first, which compile and allocate", least=1)
    output: str | None = execution(None, "bench: a JSON file for the figures")
    trace: str | None = execution(None, "bench: a file for the Chrome trace of one more step")


@dataclass(frozen=True)
class LadderConfig:
    sizes: tuple[int, ...] = execution((), "ladder: each rung's model.size; by default five, chosen from predict")
    tokens_per_parameter: float | Auto = execution(
        "auto", "ladder: each run's length; auto is 20, or without predict that of the config's own run", above=0
    )
    predict: int | None = execution(None, "ladder: the model.size to predict; by default the config's", least=1000)
    keep: tuple[str, ...] = execution((), "ladder: keys of the shape that all sizes share; by default those typed")
    scale_batch: bool = execution(True, "ladder: shrink a batch or a warmup that would starve a short rung")
    fit_only: bool = execution(False, "ladder: train nothing, and fit the rungs that have finished")


@dataclass(frozen=True)
class Config:
    seed: int = recipe(0, "Seeds the init, the sample order and dropout", least=0)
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
    callbacks: dict[str, Any] | None = recipe(None, "Your own: +callbacks.NAME._target_=pkg.Thing, and its arguments")
    ladder: LadderConfig = LadderConfig()
    recipe: Literal["v1", "v2"] = recipe("v1", "The version of the defaults and of the shipped experiments")
