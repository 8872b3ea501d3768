import os

import harness
import pytest
from harness import SMALL, run, stories, write_jsonl
from loguru import logger


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")
    parser.addoption("--on-cpu", action="store_true", help="run those of the GPU tests that can on the CPU")


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # These tests start more ranks than a machine has cards.
    os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and idle threads spin.
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # Otherwise datasets reports even a local file's loading.
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]  # A test that is run inside a job must never requeue it.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    while harness.started:
        harness.started.pop().close()


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    source = write_jsonl(folder / "stories.jsonl", stories(600))
    run(
        [
            "prepare",
            f"data.source={source}",
            "data.tokenizer=bytes",
            "data.val_fraction=0.05",
            f"data.dir={folder}/store",
        ]
    ).ok()
    return folder / "store"


@pytest.fixture(scope="session")
def small(store):
    """The command line of a run that takes a fraction of a second."""
    return ["train", *SMALL, f"data.dir={store}"]


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """A run to read, and not to change."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    run([*small, f"run.dir={folder}", "checkpoint.every=2", "checkpoint.keep=9"], env={"FULL": 1}).ok()
    return folder


@pytest.fixture
def warned():
    lines = []
    sink = logger.add(lambda line: lines.append(line.record["message"]), level="WARNING")
    yield lines
    logger.remove(sink)
