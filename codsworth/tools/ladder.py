"""`codsworth ladder`: train a few small sizes, and predict the score of a large one."""

from contextlib import ExitStack

from loguru import logger

from codsworth.checkpoint import provenance
from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.run_dir import RunDir
from codsworth.checkpoint.start import recorded_stores
from codsworth.cluster import requeue
from codsworth.config.schema import Config
from codsworth.data.corpus import open_corpus
from codsworth.distributed import signals
from codsworth.distributed.lock import locked
from codsworth.distributed.world import connect, init_distributed
from codsworth.errors import Diverged
from codsworth.ladder.ladder_dir import LadderDir, Results
from codsworth.ladder.prediction import plan_ladder, predict, with_scores
from codsworth.ladder.rungs import rungs
from codsworth.ladder.summary import format_plan, write_results
from codsworth.training.loop import train
from codsworth.training.setup import check_config
from codsworth.tuning import memory


def ladder(config: Config) -> None:
    """Under any launcher, and only the rungs that have not finished. rungs.py has completed `config`."""
    folder = LadderDir(run_path(config))
    fit_only = config.ladder.fit_only
    memory.steady_allocator()
    with init_distributed(config.dist, folder.path, device="cpu" if fit_only else None) as world, ExitStack() as held:
        waiting = world.on_main(waiting_rungs, config)
        for rung in waiting.values():
            check_config(rung, world.world_size)
        world.on_main(lambda: held.enter_context(locked(folder.path, world)))
        try:
            known = world.on_main(recorded_stores, config)
            corpus = open_corpus(config, world, stage=False, known=known)  # the one store that all rungs read
            plan = world.on_main(plan_ladder, config, corpus)
            world.on_main(folder.save_config, config)
            if waiting and world.is_main:
                log_plan(config, plan)
            for index, (size, rung) in enumerate(waiting.items(), 1):
                logger.info(f"Rung {index} of the {len(waiting)} to train: size {size:,}.")
                try:
                    if not world.on_main(RunDir(train(rung)).is_finished) or signals.stopped:
                        return logger.info("The ladder has not finished. The same command resumes it.")
                except Diverged as error:  # As a sweep does, it goes on.
                    logger.warning(f"The rung of size {size:,} diverged. {error}")
            world.on_main(lambda: write_results(config, predict(with_scores(config, plan), folder.path)))
        except signals.Interrupted as stop:  # while the data was being prepared; a rung sees to its own
            logger.info(str(stop))
            requeue.after_signal(world, config.cluster, stop)


def waiting_rungs(config: Config) -> dict[int, Config]:
    """Those to train, by size. Refuses a folder in which this ladder cannot resume."""
    LadderDir(run_path(config)).check(config)
    wanted = {} if config.ladder.fit_only else rungs(config)
    return {size: rung for size, rung in wanted.items() if not RunDir(run_path(rung)).is_finished()}


def claim(config: Config) -> None:
    """For a ladder that other jobs will train."""
    with connect(rank=0, world_size=1, device="cpu") as world, locked(run_path(config), world):
        LadderDir(run_path(config)).save_config(config)


def log_plan(config: Config, plan: Results) -> None:
    logger.info(f"Ladder folder: {run_path(config)}\n{format_plan(plan)}")
    for warning in plan["warnings"]:
        logger.warning(warning)
    if earlier := [run for run in LadderDir(run_path(config)).begun().values() if run.is_finished()]:
        provenance.warn_of_changed_source(earlier[0])
