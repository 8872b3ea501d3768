"""`codsworth ladder`: train a few small sizes, and predict the score of a large one."""

from collections.abc import Iterable
from contextlib import ExitStack

from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.checkpoint.run_dir import RunDir
from codsworth.cluster import requeue
from codsworth.config.recipe import run_path
from codsworth.config.schema import Config
from codsworth.config.stages import stages
from codsworth.data.corpus import Corpus, open_corpus
from codsworth.distributed import signals
from codsworth.distributed.lock import locked
from codsworth.distributed.session import connect, init_distributed
from codsworth.distributed.world import World
from codsworth.errors import Diverged, UserError
from codsworth.tools.ladder import findings, output
from codsworth.tools.ladder.folder import FINDINGS, PLOT, TABLE, Findings, folder_of
from codsworth.tools.ladder.rungs import rungs
from codsworth.training.loop import train
from codsworth.training.optim import check_optimizer
from codsworth.tuning import memory


def ladder(config: Config) -> None:
    """Under any launcher, and only the rungs that have not finished. rungs.py has completed `config`."""
    folder, fit_only = folder_of(config), config.ladder.fit_only
    check_optimizer(config.optim)
    memory.steady_allocator()
    with init_distributed(config.dist, folder.path, device="cpu" if fit_only else None) as world, ExitStack() as held:
        world.on_main(lambda: check_folder(config))
        waiting = world.on_main(lambda: waiting_rungs(config))
        check_ranks(waiting.values(), world.world_size)
        world.on_main(lambda: held.enter_context(locked(folder.path, world)))
        try:
            corpus = open_corpus(config, world, stage=False)  # This prepares the one store that all rungs read.
            planned = world.on_main(lambda: checked_plan(config, corpus))
            world.on_main(lambda: folder.claim(config))
            if waiting and world.is_main:
                introduce(config, planned)
            if _climb(waiting, world):
                world.on_main(lambda: _conclude(config, planned))
        except signals.Interrupted as stop:  # while the data was being prepared; a rung sees to its own
            logger.info(str(stop))
            requeue.after_signal(world, config.cluster, stop)


def waiting_rungs(config: Config) -> dict[int, Config]:
    """Those to train, by size."""
    wanted = {} if config.ladder.fit_only else rungs(config)
    return {size: rung for size, rung in wanted.items() if not RunDir(run_path(rung)).is_finished()}


def claim(config: Config) -> None:
    """For a ladder that other jobs will train."""
    folder = folder_of(config)
    with connect(rank=0, world_size=1, device="cpu") as world, locked(folder.path, world):
        folder.claim(config)


def check_folder(config: Config) -> None:
    folder = folder_of(config)
    folder.check(config)
    if config.ladder.fit_only and not folder.exists():
        raise UserError(f"{folder.path} holds no ladder to fit. Check run.dir, or remove ladder.fit_only.")


def check_ranks(waiting: Iterable[Config], world_size: int) -> None:
    for rung in waiting:
        if (batch := min(stage.global_batch for stage in stages(rung))) < world_size and not rung.train.bitwise:
            raise UserError(
                f"The rung {run_path(rung)} has a batch of {batch}, which cannot be shared among {world_size} ranks. "
                "Use fewer ranks, or raise train.global_batch or the smallest of ladder.sizes."
            )


def checked_plan(config: Config, corpus: Corpus) -> Findings:
    folder_of(config).check_data(config, corpus.fingerprint)
    return findings.plan(config, corpus)


def introduce(config: Config, planned: Findings) -> None:
    folder = folder_of(config)
    logger.info(f"Ladder folder: {folder.path}\n{output.as_plan(planned)}")
    for warning in planned["warnings"]:
        logger.warning(warning)
    if earlier := [run for run in folder.begun().values() if run.is_finished()]:
        provenance.warn_of_changed_source(earlier[0])


def _climb(waiting: dict[int, Config], world: World) -> bool:
    """Whether every rung has come to its end. As a sweep does, it goes on past one that diverges."""
    for index, (size, rung) in enumerate(waiting.items(), 1):
        logger.info(f"Rung {index} of the {len(waiting)} to train: size {size:,}.")
        try:
            run = RunDir(train(rung))
        except Diverged as error:
            logger.warning(f"The rung of size {size:,} diverged. {error}")
            continue
        if signals.stopped or not world.on_main(run.is_finished):
            logger.info("The ladder has not finished. It goes on from here when it is run again.")
            return False
    return True


def _conclude(config: Config, planned: Findings) -> None:
    folder, found = folder_of(config), findings.conclude(config, planned)
    output.write(config, found)
    print(f"{output.as_text(found)}\nWrote {FINDINGS}, {TABLE} and {PLOT} in {folder.path}.", flush=True)
