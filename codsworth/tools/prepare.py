"""Getting a run's inputs ready ahead of it: `codsworth fetch` and `codsworth prepare`."""

from pathlib import Path

from loguru import logger

from codsworth import hub
from codsworth.checkpoint.start import with_parent_located
from codsworth.cluster import requeue
from codsworth.config.checks import corpora
from codsworth.config.schema import Config
from codsworth.data.corpus import open_corpus
from codsworth.data.lineage import UNNAMED, wanted_template
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer
from codsworth.distributed.world import init_distributed
from codsworth.evaluation.tasks import load_tasks
from codsworth.prepare import health, remote
from codsworth.prepare.build import prepared_folders


def fetch(config: Config) -> None:
    for name in filter(None, (config.model.name, config.eval.model)):
        logger.info(f"Model {name}: {hub.model_folder(name, 'weights')}")
    for name, task in load_tasks(config.eval).items():
        logger.info(f"Task {name}: {len(task.items):,} items")
    for data in corpora(config.data):
        if data.tokenizer not in UNNAMED:
            logger.info(f"Tokenizer {data.tokenizer}: {load_tokenizer(data.tokenizer, data.end_token).size:,} ids")
        if data.chat_template != "auto":
            wanted_template(data)  # It may be that of a model on the hub.
        for source in (data.source, data.val_source):
            if source and source.startswith("hf://"):
                files = remote.files(source, data)
                logger.info(f"Corpus {source}: {len(files)} files, {sum(size for _, size in files) / 1e9:,.2f} GB")
                remote.download(files, data.max_tokens, data.text_field)
    logger.info("Everything that this config needs is now on disk.")


def prepare(config: Config) -> None:
    with (
        init_distributed(config.dist, Path("data"), device="cpu") as world,
        requeue.on_interruption(world, config.cluster),
    ):
        config = world.on_main(with_parent_located, config)
        for folder in world.on_main(prepared_folders, config):
            logger.info(f"Already prepared. {health.report(Store(folder))}")
        open_corpus(config, world, stage=False)
