"""Against a real S3 server, with real processes."""

import itertools
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from buckets import READER, WRITER, Proxy, Server, machine, on_nodes, slowed
from harness import SMALL, Job, assert_same_run, column, contents, run, same_weights, until, weights_of
from soak import soak_in_bucket
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.s3


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def url(server):
    return f"{server.new_bucket()}/runs/a"


def wait_for(job, sign, count=1):
    until(lambda: job.output().count(sign) >= count or not job.processes[0].is_alive())
    assert job.processes[0].is_alive(), job.output()


def assert_as_unbroken(server, url, words):
    run([*words, "run.dir=unbroken"]).ok()
    assert same_weights("unbroken", server.download(url, "run"))
    assert column("run", "step") == column("unbroken", "step") and column("run", "loss") == column("unbroken", "loss")


def test_a_run_that_loses_its_disk_at_random_moments_ends_in_the_same_bits(server, tmp_path):
    assert soak_in_bucket(tmp_path, server, kills=6, seed=0)[0] >= 4


def test_two_nodes_that_share_no_folder_are_lost_and_one_finishes(server, url, small, store):
    server.files.put(f"{store}/", f"{url}-store/", recursive=True)
    words = [*small, "train.steps=60", "checkpoint.every=5", f"data.dir={url}-store", f"run.dir={url}"]
    proxy = Proxy(server)
    with machine():
        job = Job(on_nodes([*words, "train.shard=4"], ranks_on_a_node=2), 4, proxy.variables)
        wait_for(job, "Saved")
        job.signal(signal.SIGKILL)
        job.wait()
    assert Counter(Path(path).name for path in proxy.fetched())["train-00000.bin"] == 2
    with machine():
        assert "Resuming" in run(on_nodes([*words, "train.shard=2", "train.stop_at=58"]), 2).ok().output
    sharded = server.download(url, "sharded")
    theirs = AutoModelForCausalLM.from_pretrained(sharded / "checkpoints/latest").state_dict()
    assert all(torch.equal(theirs[name], weight) for name, weight in weights_of(sharded).items())
    with machine():
        assert "step_00000058" in run(words, env={}).ok().output
    run([*small, "train.steps=60", "run.dir=unbroken"]).ok()
    assert_same_run("unbroken", server.download(url, "run"), 1e-3)


def test_two_jobs_cannot_write_one_run_and_one_that_comes_back_stops(server, url, small):
    words = [*small, "train.steps=600", "checkpoint.every=10", "run.lease=2"]
    thawed = threading.Event()
    # The old job's last requests are under way when it freezes, and arrive after the new one has finished.
    proxy = Proxy(server)
    with machine():
        old = Job([*words, f"run.dir={url}", "train.threads=1", "log.every=1"], env=proxy.variables)
    wait_for(old, "Saved")
    proxy.fault = slowed(0.5)
    with machine():
        run([*words, f"run.dir={url}"], env={}).refused("is in use by a job on")
    proxy.fault = lambda method, path: thawed.wait() and None if method == "PUT" and "metrics" in path else None
    sent = len(proxy.requests)
    until(lambda: any(method == "PUT" and "metrics" in path for method, path in proxy.requests[sent:]))
    old.signal(signal.SIGSTOP)
    with machine():
        assert "Waiting up to 2 s" in run([*words, f"run.dir={url}"], env={}).ok().output
    before = contents(server.download(url, "before"))
    thawed.set()
    old.signal(signal.SIGCONT)
    done = old.wait()
    assert done.codes == [1] and "Another job took" in done.output
    assert contents(server.download(url, "after")) == before
    assert_as_unbroken(server, url, words)


def test_training_goes_on_through_throttling_and_errors(server, url, small):
    answers = itertools.cycle([None] * 9 + [503] + [None] * 13 + [500] + [None] * 11 + [502])
    proxy = Proxy(server, lambda method, path: "/code/" not in path and next(answers))
    words = [*small, "checkpoint.every=4"]
    run([*words, f"run.dir={url}"], env=proxy.variables | {"AWS_MAX_ATTEMPTS": 1}).ok()
    assert_as_unbroken(server, url, words)


def test_nothing_is_lost_while_the_server_is_stopped_for_a_minute(small, tmp_path):
    words = [*small, "train.steps=400", "checkpoint.every=10", "checkpoint.keep=2", "checkpoint.keep_every=150"]
    with Server(tmp_path / "server") as server:
        url = f"{server.new_bucket()}/a"
        job = Job([*words, f"run.dir={url}"], env=server.variables)
        wait_for(job, "Saved")
        server.stop()
        time.sleep(60)
        assert "step 400/400" in job.output() and "step_00000400" not in job.output()
        assert len(list(Path(".buckets").rglob("model.safetensors"))) <= 2 + 2 + 3
        server.start()
        job.wait().ok()
        assert_as_unbroken(server, url, words)
    assert contents("run/checkpoints").keys() == contents("unbroken/checkpoints").keys()


def test_a_signal_waits_for_the_upload_and_saved_means_in_the_bucket(server, url, small):
    proxy = Proxy(server, slowed(1))
    words = [*small, "train.steps=100000", "checkpoint.every=5", f"run.dir={url}"]
    job = Job(words, 2, proxy.variables)
    wait_for(job, "Saved")
    first = job.output().partition("Saved ")[2].split(".\n")[0]
    assert server.files.exists(f"{first}/state.json")
    job.signal(signal.SIGTERM)
    last = int(job.wait().ok().output.partition("Stopped on a signal after step ")[2].split(".")[0])
    assert server.files.exists(f"{url}/checkpoints/step_{last:08d}/state.json")
    with machine():
        output = run([*words, f"train.stop_at={last + 1}"], env={}).ok().output
    assert f"step_{last:08d}" in output and "Waiting" not in output


def test_a_large_file_goes_up_in_parts(server, url):
    words = ["train", *SMALL, "data.tokenizer=bytes", "data.max_tokens=100000", "train.steps=1", "model.ffn=50000"]
    proxy = Proxy(server)
    run([*words, "optim=adamw", "train.global_batch=1", f"run.dir={url}"], env=proxy.variables).ok()
    assert any("partNumber=2" in path for _, path in proxy.requests)
    with machine():
        run(["sample", url, "--max-tokens", "1"], env={}).ok()


def test_what_is_wrong_with_access_is_said_in_one_line_before_any_training(server, url, small):
    nobody = dict.fromkeys(WRITER, "")
    wrong = WRITER | {"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}
    for variables, target in (nobody, url), (wrong, url), (READER, url), (WRITER, "s3://no-such-bucket/a"):
        output = run([*small, f"run.dir={target}"], env=variables).refused("cannot be used").output
        assert output.count("\n") == 1 and "secret" not in output, output
    assert not server.files.exists("no-such-bucket") and not server.files.find(url)


def test_a_reader_needs_no_right_to_write_and_no_credential_is_kept(server, url, small):
    output = run([*small, f"run.dir={url}"], env={"FULL": 1}).ok().output
    with machine() as disk:
        output += run(["export", url, "--output", "model"], env=READER).ok().output
        output += run(["eval", f"eval.model={url}"], env=READER).ok().output
    assert "cannot be kept" in output
    written = repr([output, contents(server.download(url, "run")), contents(disk)])
    assert not any(secret in written for secret in (*WRITER.values(), *READER.values()))


def test_a_job_ends_soon_when_a_rank_is_lost_with_its_upload(server, url, small):
    proxy = Proxy(server, slowed(5, "model-00001"))  # which rank 1 writes
    words = [*small, "train.steps=100000", "checkpoint.every=20", "train.shard=2", f"run.dir={url}"]
    job = Job(words, 2, proxy.variables)
    until(lambda: any(method == "PUT" and "model-00001" in path for method, path in proxy.requests))
    job.signal(signal.SIGKILL, 1)
    assert job.wait(60).codes[0] == 1 and "Saved" not in job.output()


def test_a_damaged_checkpoint_is_set_aside_and_a_deleted_lease_comes_back(server, url, small):
    words = [*small, "train.steps=300", "checkpoint.every=50", "run.lease=1"]
    with machine():
        run([*words, f"run.dir={url}", "train.stop_at=100"], env={}).ok()
    server.files.pipe_file(f"{url}/checkpoints/step_00000100/model.safetensors", b"x")
    with machine():
        job = Job([*words, f"run.dir={url}"])
    wait_for(job, "tokens/s")
    server.files.rm_file(f"{url}/.lease")
    moved = job.wait().ok().output.partition("Moved it to ")[2].partition(";")[0]
    assert server.files.cat_file(f"{url}/checkpoints/{moved}/model.safetensors") == b"x"
    assert server.files.exists(f"{url}/.lease")
    assert_as_unbroken(server, url, words)
