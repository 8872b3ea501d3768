"""Where a launch starts: from nothing, from its run's latest checkpoint, or from init.checkpoint.

A branch goes on from its parent's data position, or says how much it will see again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from loguru import logger

from codsworth.checkpoint import checkpoints, migrate
from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import changed
from codsworth.config.schema import Config, ModelConfig, OptimConfig
from codsworth.config.stages import stage_at
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.data.dataset import TrainData, initial_position
from codsworth.data.sampler import Position, open_shuffle
from codsworth.data.shuffle import Cursor
from codsworth.data.store import Store
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import Json, read_json


@dataclass
class Start:
    checkpoint: Path | None = None  # whose weights to take
    state: Json | None = None  # its state.json, if all its other parts are to be taken too
    resuming: bool = False
    step: int = 0  # the last one done
    first_position: Position | None = None  # in the data: the run's, and not this launch's
    position: Position | None = None  # this launch's, if it resumes
    precision: str | None = None  # of the steps that came before
    auto: dict[str, float] = field(default_factory=dict)  # the values of the optimizer's `auto` keys in those steps
    plans: Sequence[Json] = ()  # from an earlier launch's plan.json


def open_run_corpus(cfg: Config, run_dir: RunDir, world: World) -> Corpus:
    """Prepared if need be, and refused if the run has begun on other data. Every rank must call this."""
    located = world.on_main(with_parent_located, cfg) if cfg.init.checkpoint else cfg
    corpus = open_corpus(located, world)
    world.on_main(run_dir.check_data, cfg, corpus.fingerprint)
    return corpus


def find_start(cfg: Config, run_dir: RunDir, corpus: Corpus) -> Start:
    plan = read_json(run_dir.plan, {})
    start = Start(plans=[plan, *plan.get("stages", [])])
    if state := checkpoints.latest_valid(run_dir.checkpoints):
        start.checkpoint = checkpoints.path_of(run_dir.checkpoints, state["step"])
        start.resuming = True
        start.position = checkpoints.data_position(state, corpus, cfg, run_dir)
    elif cfg.init.checkpoint:
        start.checkpoint, state = open_parent(cfg, run_dir, corpus)
    if state and start.checkpoint:
        start.state = state
        start.step = state["step"]
        start.precision = state["hardware"]["precision"]
        start.auto = migrate.auto_settings(start.checkpoint, state, cfg)

    if run_dir.has_steps():  # Its first launch decided these.
        start.precision = run_dir.provenance()["hardware"]["precision"]
        start.first_position = run_dir.first_position(corpus)
        return start
    start.first_position = first = initial_position(corpus, cfg, start.step)
    if start.checkpoint:
        start.first_position = continue_data(first, start.checkpoint, cfg, corpus)
    elif cfg.init.skip_batches:
        start.first_position = skip_batches(first, cfg, corpus)
    return start


def optimizer_name(optim: OptimConfig) -> str:
    return optim.factory["_target_"] if optim.factory else optim.name


def with_parent_located(cfg: Config) -> Config:
    """For opening a run's corpus. A branch's tokenizer is its parent's, or its own once retention has taken that."""
    if not (parent := cfg.init.checkpoint):
        return cfg
    run_dir = RunDir(run_path(cfg))
    data = cfg.data
    if not Path(parent).expanduser().exists() and (own := checkpoints.newest(run_dir.checkpoints)):
        stores = list(map(str, run_dir.corpus().folders))
        entries = [{"dir": store} | entry for store, entry in zip(stores, data.mixture)]
        where = {"dir": data.dir or stores[0], "mixture": (*entries, *data.mixture[len(entries) :])}
        return changed(cfg, init={"checkpoint": str(own)}, data=where)
    if not Path(parent := checkpoints.locate(parent), checkpoints.STATE).exists():
        raise UserError(
            f"init.checkpoint={parent} is not a checkpoint. Name one such as RUN/checkpoints/latest. For a "
            f"transformers model, use model=pretrained model.name={parent}."
        )
    return changed(cfg, init={"checkpoint": parent})


def open_parent(cfg: Config, run_dir: RunDir, corpus: Corpus) -> tuple[Path, Json | None]:
    """The checkpoint to branch from, and its state if init.state=all."""
    # A run folder, or its latest link, may have moved on since this branch began.
    recorded = run_dir.parent_checkpoint() if run_dir.has_steps() else None
    parent = Path(checkpoints.locate(str(recorded or cfg.init.checkpoint)))
    state = checkpoints.read_state(parent) if cfg.init.state == "all" else None
    stage = stage_at(cfg, state["step"] + 1 if state else 1)
    base = read_json(parent / "config.json").get("codsworth", {}).get("model", {}).get("rope_theta", stage.rope_theta)
    if base != stage.rope_theta == ModelConfig.rope_theta:  # It may only have been forgotten.
        logger.warning(f"The RoPE base goes from {base:g} to the default. model.rope_theta={base:g} keeps it.")
    if not state:
        return parent, None

    if not checkpoints.has_optimizer(state):
        raise UserError(
            f"{parent} was kept without its optimizer state. Use init.state=weights, or another checkpoint."
        )
    if state["optimizer"] != optimizer_name(cfg.optim):
        raise UserError(f"{parent} has the state of optim={state['optimizer']}. Use that, or init.state=weights.")
    if state["step"] >= cfg.train.steps:
        raise UserError(f"{parent} is at step {state['step']}, and train.steps counts from the very start. Raise it.")
    if state["data"] != corpus.fingerprint and not (cfg.data.source or cfg.data.dir or cfg.data.mixture):
        raise UserError(
            f"{parent} was not trained on the default corpus. Repeat its run's overrides, "
            "or add --config RUN/config.yaml."
        )
    if cfg.train.stages and stage.seq_len < (before := state["parts"]["data"]["seq_len"]):
        logger.warning(
            f"The sequence length falls from the parent's {before} to {stage.seq_len}. If more steps have moved the "
            "stages' from_share, give each stage its from_step instead."
        )
    if state["decayed"]:
        logger.warning("The parent's learning rate had begun to decay. To extend a run, branch from before its decay.")
    return parent, state


def continue_data(fresh: Position, checkpoint: Path, cfg: Config, corpus: Corpus) -> Position:
    """Where a branch begins in its data. `fresh` is where it would without a parent."""
    state = checkpoints.peek_state(checkpoint)
    its_run = RunDir(checkpoint.resolve().parents[1])
    seq_len = state["parts"]["data"]["seq_len"]
    if not (parent := checkpoints.data_position(state, corpus, cfg, its_run)):
        logger.warning(f"The stores of {checkpoint} are gone, so this branch may see some of their text again.")
        return skip_batches(fresh, cfg, corpus)

    left = [*parent.corpora, *parent.set_aside]
    goes_on = cfg.init.state == "all" or cfg.init.continue_data
    theirs = [_take(left, cursor.content) for cursor in fresh.corpora]
    first = replace(fresh, set_aside=tuple(left))
    if goes_on:
        cursors = tuple(_going_on(ours, their, cfg) for ours, their in zip(fresh.corpora, theirs))
        first = replace(parent, step=fresh.step, corpora=cursors, set_aside=first.set_aside)
    repeated = [their if their != ours else None for ours, their in zip(first.corpora, theirs)]
    first = skip_batches(first, cfg, corpus)

    for store, ours, their, epochs in zip(
        corpus.train, first.corpora, repeated, TrainData(corpus, cfg, first).epochs()
    ):
        if their:
            _warn_of_repeats(store, ours, their, epochs, seq_len, cfg)
    dropped = sum(cursor.rows for cursor in parent.corpora if cursor in left) * seq_len
    known = {cursor.content for cursor in (*parent.corpora, *parent.set_aside)}
    for store in corpus.train:
        if dropped and store.content not in known and not store.has_masks:  # It may be the old one, grown by a file.
            logger.log(
                "WARNING" if goes_on else "INFO",
                f"{store.path} is new to this branch, which leaves out a corpus of its parent's. If the two share "
                f"text, up to about {min(dropped, store.tokens):,} tokens come again. To add text without that, give "
                "it an entry of its own in data.mixture.",
            )
    return first


def skip_batches(position: Position, cfg: Config, corpus: Corpus) -> Position:
    following = TrainData(corpus, cfg, position).dataset(position.step + 1)
    return following.sampler.advance(cfg.init.skip_batches * following.stage.global_batch, position.step)


def _take(cursors: list[Cursor], content: str) -> Cursor | None:
    """A corpus is known by its tokens, wherever it stands in a mixture. One that was never read is as good as new."""
    found = next((cursor for cursor in cursors if cursor.content == content), None)
    if found:
        cursors.remove(found)
    return found if found and found.rows else None


def _going_on(ours: Cursor, theirs: Cursor | None, cfg: Config) -> Cursor:
    if not theirs:
        return ours
    if _can_follow(ours, theirs) and (theirs.shuffle[0] == cfg.seed or cfg.init.continue_data):
        return theirs
    # In another order no place is better than any other, and the count of sequences goes on.
    return replace(ours, rows=theirs.rows, at=theirs.rows * ours.block)


def _can_follow(ours: Cursor, theirs: Cursor) -> bool:
    """Whether what the parent shuffled can be cut into this run's sequences."""
    if ours.packing != theirs.packing:
        return False
    return theirs.block % ours.block == 0 if ours.packing == "packed" else theirs.block in (0, ours.block)


def _warn_of_repeats(
    store: Store, ours: Cursor, theirs: Cursor, epochs: tuple[float, float], their_seq_len: int, cfg: Config
) -> None:
    """`epochs` are those of this store that the branch has read at its beginning and at its end."""
    (begin, end) = epochs
    seen = min(1.0, open_shuffle(store, theirs, their_seq_len).epochs())
    again = (end - begin) * seen  # in an unrelated order
    if (ours.shuffle, ours.packing, ours.block) == (theirs.shuffle, theirs.packing, theirs.block):
        again = max(0, min(end, seen) - begin) + max(0, end - max(begin, 1)) * seen
    if _can_follow(ours, theirs):
        cause = "a new seed shuffles it anew" if cfg.init.state == "all" else "init.state=weights starts it afresh"
        fix = "Set init.continue_data=true to go on from the parent's position."
    elif ours.packing != theirs.packing:
        cause = "it is packed otherwise"
        fix = f"To go on from the parent's, keep data.packing={theirs.packing}."
    else:
        cause = f"the parent shuffled it for a sequence length of {theirs.block}"
        fix = "To avoid that, name every seq_len in the parent's train.stages, or train both with data.packing=whole."
    if tokens := round(again * store.tokens):
        logger.warning(
            f"This branch repeats about {tokens:,} tokens of {store.path} that its parent has seen, "
            f"{again / (end - begin):.0%} of what it reads there, because {cause}. {fix}"
        )
