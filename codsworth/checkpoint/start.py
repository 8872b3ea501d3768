"""Where a launch starts: from nothing, from its run's latest checkpoint, or from init.checkpoint.

A branch goes on from its parent's data position, or says how much it will see again. training/inherit.py has the
settings that it inherits.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from loguru import logger

from codsworth import bucket
from codsworth.checkpoint import checkpoints, migrate
from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.run_dir import RunDir, pretrained_run, run_of, trained_on
from codsworth.config.checks import corpora
from codsworth.config.keys import changed
from codsworth.config.schema import Config, OptimConfig
from codsworth.config.stages import stage_at
from codsworth.config.yaml_files import LADDER
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.data.dataset import TrainData, check_conversations_fit, initial_position
from codsworth.data.sampler import Position, open_shuffle
from codsworth.data.shuffle import Cursor
from codsworth.data.store import Store
from codsworth.distributed.world import World
from codsworth.errors import UserError
from codsworth.files import Json, read_json

MOST_SKIPPED_EPOCHS = 10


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
    located = world.on_main(with_parent_located, cfg)
    earlier = world.on_main(
        lambda: trained_on(run_dir if run_dir.has_steps() else _parent_run(cfg) or pretrained_run(cfg))
    )
    corpus = open_corpus(located, world, known=world.on_main(recorded_stores, cfg), earlier=earlier)
    world.on_main(run_dir.check_data, cfg, corpus.fingerprint)
    return corpus


def recorded_stores(cfg: Config) -> list[Path]:
    """Those of the run, its ladder or its parent, if the config still means them. Today's code might make others."""
    run = RunDir(run_path(cfg))
    mixture = corpora(cfg.data)
    with suppress(UserError, OSError):
        if run.has_steps() and not run.is_finished() and corpora(run.config().data) == mixture:
            # A resume lists no source. It only asks whether that file or folder itself has changed.
            sources = (Path(name).expanduser() for data in mixture for name in (data.source, data.val_source) if name)
            began = (run / "config.yaml").stat().st_mtime
            if not any(source.exists() and source.stat().st_mtime > began for source in sources):
                return run.corpus().folders
        ladders = (folder for folder in (run.path, run.path.parent) if (folder / LADDER).exists())
        rungs = (RunDir(rung) for ladder in ladders for rung in sorted(ladder.glob("size-*")))
        earlier = next(filter(RunDir.has_steps, [run, *rungs]), None) or _parent_run(cfg)
        if earlier and len(folders := earlier.corpus().folders) == len(mixture):
            from codsworth.prepare.origin import check_same

            for folder, data, before in zip(folders, mixture, corpora(earlier.config().data)):
                if data.dir != before.dir:
                    return []
                check_same(folder, data)
            return folders
    return []


def _parent_run(cfg: Config) -> RunDir | None:
    return run_of(find_parent(cfg)) if cfg.init.checkpoint else None


def find_start(cfg: Config, run_dir: RunDir, corpus: Corpus) -> Start:
    plan = read_json(run_dir.plan, {})
    start = Start(plans=[plan, *plan.get("stages", [])])
    if state := checkpoints.latest_valid(run_dir.checkpoints):
        start.checkpoint = checkpoints.path_of(run_dir.checkpoints, state["step"])
        start.resuming = True
        start.position = checkpoints.data_position(state, corpus, cfg, run_dir)
    elif cfg.init.checkpoint:
        start.checkpoint, state = open_parent(cfg, run_dir)
    if state and start.checkpoint:
        start.state = state
        start.step = state["step"]
        start.precision = state["hardware"]["precision"]
        start.auto = migrate.auto_settings(start.checkpoint, state, cfg)

    if run_dir.has_steps():  # Its first launch decided these.
        start.precision = run_dir.provenance()["hardware"]["precision"]
        start.first_position = run_dir.first_position(corpus)
        return start
    check_conversations_fit(corpus, cfg, start.step)
    start.first_position = first = initial_position(corpus, cfg, start.step)
    if start.checkpoint:
        start.first_position = continue_data(first, start.checkpoint, cfg, corpus)
    elif cfg.init.skip_batches:
        start.first_position = skip_batches(first, cfg, corpus)
    return start


def optimizer_name(optim: OptimConfig) -> str:
    return optim.factory["_target_"] if optim.factory else optim.name


def with_parent_located(cfg: Config) -> Config:
    """For opening a run's corpus. A branch's tokenizer is its parent's, until it has a sound checkpoint of its own."""
    if not cfg.init.checkpoint:
        return cfg
    run_dir = RunDir(run_path(cfg))
    for step in reversed(checkpoints.steps_in(run_dir.checkpoints)):
        with suppress(checkpoints.Damaged):
            checkpoints.read_state(own := checkpoints.path_of(run_dir.checkpoints, step), lambda file: "token" in file)
            return changed(cfg, init={"checkpoint": str(own)})
    return changed(cfg, init={"checkpoint": str(find_parent(cfg, run_dir))})


def find_parent(cfg: Config, run_dir: RunDir | None = None) -> Path:
    """The checkpoint that init.checkpoint stands for. A run folder may move on, so a branch's first launch pins it."""
    if run_dir and run_dir.has_steps():
        if pinned := run_dir.parent_checkpoint():
            return pinned
        raise UserError(
            f"{run_dir.path} has no checkpoint of its own, and {run_dir.provenance()['parent']['checkpoint']}, which "
            "it branched from, is gone. Restore that, or start afresh with another run.tag or run.dir."
        )
    name = str(cfg.init.checkpoint)
    if not (state := checkpoints.peek_state(parent := Path(checkpoints.locate(name, checks=False)).expanduser())):
        raise UserError(
            f"init.checkpoint={name} is not a checkpoint. Name a run folder, or one such as RUN/checkpoints/latest. "
            f"For a transformers model, use model=pretrained model.name={name}."
        )
    run = run_of(parent)
    is_extension = run and cfg.init.state == "all" and cfg.train.steps > run.config().train.steps
    if (
        is_extension
        and state["decayed"]
        and (Path(name).name == checkpoints.LATEST or RunDir(bucket.local(name)).exists())
    ):
        earlier = (checkpoints.path_of(parent.parent, step) for step in reversed(checkpoints.steps_in(parent.parent)))
        return next((path for path in earlier if not checkpoints.peek_state(path)["decayed"]), parent)
    return parent


def open_parent(cfg: Config, run_dir: RunDir) -> tuple[Path, Json | None]:
    """The checkpoint to branch from, and its state if init.state=all."""
    parent = bucket.local(bucket.resolve(find_parent(cfg, run_dir)))  # A live run moves its latest link on.
    if cfg.init.state == "weights":
        checkpoints.locate(str(parent))
        return parent, None
    if not checkpoints.has_optimizer(state := checkpoints.read_state(parent)):
        raise UserError(
            f"{parent} was kept without its optimizer state. Use init.state=weights, or another checkpoint."
        )
    if state["optimizer"] != optimizer_name(cfg.optim):
        raise UserError(f"{parent} has the state of optim={state['optimizer']}. Use that, or init.state=weights.")
    if state["step"] >= cfg.train.steps:
        raise UserError(f"{parent} is at step {state['step']}, and train.steps counts from the very start. Raise it.")
    seq_len = stage_at(cfg, state["step"] + 1).seq_len
    if cfg.train.stages and seq_len < (before := state["parts"]["data"]["seq_len"]):
        logger.warning(
            f"The sequence length falls from the parent's {before} to {seq_len}. If more steps have moved the "
            "stages' from_share, give each stage its from_step instead."
        )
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
    count = cfg.init.skip_batches * following.stage.global_batch
    for shuffle, skipped in zip(following.sampler.shuffles, following.sampler.count_by_corpus(count)):
        if skipped and not shuffle.cursor.block and shuffle.epochs(skipped) - shuffle.epochs() > MOST_SKIPPED_EPOCHS:
            raise UserError(  # Each skipped document must be packed, which takes time.
                f"init.skip_batches is over its limit of {MOST_SKIPPED_EPOCHS} epochs of a corpus. Lower it."
            )
    return following.sampler.advance(count, position.step)


def _take(cursors: list[Cursor], content: str) -> Cursor | None:
    """A corpus is known by its tokens, wherever it stands in a mixture. One that was never read is as good as new."""
    found = next((cursor for cursor in cursors if cursor.content == content), None)
    if found:
        cursors.remove(found)
    return found if found and found.rows else None


def _going_on(ours: Cursor, theirs: Cursor | None, cfg: Config) -> Cursor:
    if not theirs:
        return ours
    if _can_follow(ours, theirs) and (theirs.shuffle[0] == cfg.seed or cfg.init.continue_data is True):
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
    begin, end = epochs
    seen = min(1.0, open_shuffle(store, theirs, their_seq_len).epochs())
    again = (end - begin) * seen  # in an unrelated order
    if (ours.shuffle, ours.packing, ours.block) == (theirs.shuffle, theirs.packing, theirs.block):
        again = max(0, min(end, seen) - begin) + max(0, end - max(begin, 1)) * seen
    if _can_follow(ours, theirs):
        cause = "a new seed shuffles it anew" if ours.shuffle[0] != theirs.shuffle[0] else "it starts afresh"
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
