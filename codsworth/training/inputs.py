"""Getting a run's inputs ready ahead of it: `codsworth fetch` and `codsworth prepare`."""

from itertools import chain
from pathlib import Path

from loguru import logger

from codsworth.cluster import hub, requeue
from codsworth.cluster.session import join
from codsworth.config.recipe import changed, run_path
from codsworth.config.schema import Config
from codsworth.config.validation import corpora
from codsworth.data import remote
from codsworth.data.corpus import open_corpus, prepared_folders
from codsworth.data.prepare import summary_lines
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.evaluation.tasks import load_tasks
from codsworth.run import checkpoints
from codsworth.run.folder import RunFolder


def fetch(config: Config) -> None:
    for name in filter(None, (config.model.name, config.eval.model)):
        logger.info(f"Model {name}: {hub.model_folder(name, 'weights')}")
    for name, items in load_tasks(config.eval).items():
        logger.info(f"Task {name}: {len(items):,} items")
    for data, _ in corpora(config.data):
        if data.tokenizer not in ("auto", "bpe"):
            logger.info(f"Tokenizer {data.tokenizer}: {load_tokenizer(data.tokenizer).size:,} ids")
        for source in (data.source, data.val_source):
            if source and source.startswith("hf://"):
                files = remote.files(source, data)
                logger.info(f"Corpus {source}: {len(files)} files, {sum(size for _, size in files) / 1e9:,.2f} GB")
                remote.download(files, data.max_tokens)
    logger.info("Everything that this config needs is now on disk.")


def prepare(config: Config) -> None:
    with join(config.dist, Path("data"), device="cpu") as world, requeue.on_interruption(world, config.cluster):
        config = world.on_main(lambda: with_parent_located(config))
        if folders := world.on_main(lambda: prepared_folders(config)):
            logger.info("\n".join(["Already prepared.", *chain(*map(summary_lines, folders))]))
        open_corpus(config, world, stage=False)


def with_parent_located(config: Config) -> Config:
    """For opening a branch's corpus: its tokenizer is its parent's, or its own once retention has taken the parent."""
    if not (parent := config.init.checkpoint):
        return config
    folder = RunFolder(run_path(config))
    if not Path(parent).expanduser().exists() and (steps := checkpoints.steps_in(folder / "checkpoints")):
        own = str(checkpoints.path_of(folder / "checkpoints", steps[-1]))
        store = config.data.dir or folder.provenance()["data"]["stores"][0]
        return changed(config, init={"checkpoint": own}, data={"dir": store})
    if not Path(parent := checkpoints.locate(parent), checkpoints.STATE).exists():
        raise UserError(
            f"init.checkpoint={parent} is not a checkpoint. Name one such as RUN/checkpoints/step_00000100."
        )
    return changed(config, init={"checkpoint": parent})
