"""What holds for any fsspec URL. file:// needs no server."""

import gzip
import shutil
from pathlib import Path

import pytest
from buckets import machine, on_nodes
from harness import SMALL, call, column, contents, flip_byte, read, run, same_weights, stories, write_jsonl

from codsworth import TokenStore
from codsworth.checkpoint.checkpoints import link_latest, newest, read_state
from codsworth.distributed.lease import Lease


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A bucket with a corpus and a finished run, and that run's command."""
    root = tmp_path_factory.mktemp("lab")
    write_jsonl(root / "corpus/train.jsonl", stories(600))
    write_jsonl(root / "corpus/test.jsonl", stories(50, 1))
    words = ["train", *SMALL, f"data.source=file://{root}/corpus", "data.tokenizer=bytes", "checkpoint.every=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("first"))
        output = call(*words, f"run.dir=file://{root}/runs/a").ok().output
    assert f"Saved file://{root}/runs/a/checkpoints/step_00000008." in output and ".buckets" not in output
    assert f"left out the test split (file://{root}/corpus/test.jsonl)" in output
    return root, words


def linked(folder):
    copy = shutil.copytree(folder, f"{folder.name}-copy")
    link_latest(newest(Path(copy, "checkpoints")))
    return copy


def fetched():
    return {path.name for path in Path(".buckets").rglob("*") if path.is_file()}


def test_the_same_command_on_a_fresh_machine_resumes_and_prepares_nothing_twice(lab):
    root, words = lab
    words = [*words, f"run.dir=file://{root}/runs/b"]
    with machine():
        assert "Preparing" not in call(*words, "train.stop_at=5").ok().output
    with machine():
        output = call(*words).ok().output
    assert "Resuming from file://" in output and "Preparing" not in output
    assert same_weights(linked(root / "runs/a"), linked(root / "runs/b"))
    assert column(root / "runs/b", "step") == list(range(1, 9))
    assert "Stopped after step 5" in (root / "runs/b/logs/rank0.log").read_text()
    before = contents(root)
    with machine():
        assert "already finished" in call(*words).ok().output
        call(*words, "optim.lr=0.5").refused("another recipe", f"--config file://{root}/runs/b/config.yaml")
        call("train", "--config", f"file://{root}/runs/b/config.yaml", f"run.dir=file://{root}/runs/b").ok()
    assert contents(root) == before and not any(
        b".buckets" in content for name, content in before.items() if "code/" not in name
    )


def test_a_bucket_keeps_what_a_folder_would(small):
    words = [*small, "train.steps=12", "checkpoint.every=1", "checkpoint.keep=2", "checkpoint.keep_every=4"]
    words.append("checkpoint.keep_weights_only=true")
    call(*words, "run.dir=local").ok()
    call(*words, f"run.dir=file://{Path.cwd()}/remote").ok()
    ours, theirs = ({name for name in contents(folder) if "latest" not in name} for folder in ("local", "remote"))
    assert (
        theirs == ours | {".lease"}
        and "optimizer.safetensors" not in read_state(Path("remote/checkpoints/step_00000004"))["files"]
    )
    assert len(list(Path(".buckets").rglob("model.safetensors"))) == 1


def test_a_damaged_checkpoint_is_set_aside_and_a_half_written_one_does_not_count(small):
    words = [*small, "checkpoint.every=2", f"run.dir=file://{Path.cwd()}/run"]
    with machine():
        call(*words, "train.stop_at=6").ok()
    Path("run/checkpoints/step_00000006/state.json").unlink()
    flip_byte("run/checkpoints/step_00000004/optimizer.safetensors")
    with machine():
        output = call(*words, "checkpoint.every=0").ok().output
    assert output.count("is damaged") == 1 and "step_00000002." in output
    assert not contents("run/checkpoints/step_00000006")
    assert len(list(Path("run/checkpoints").glob("damaged_step_00000004*/model.safetensors"))) == 1
    assert column("run", "step") == list(range(1, 9))


def test_a_damaged_store_is_found_by_its_checksum(small, store):
    shutil.copytree(store, "store")
    flip_byte("store/train-00000.bin")
    url = f"file://{Path.cwd()}/store"
    call(*small, f"data.dir={url}").refused(f"{url}/train-00000.bin fails its checksum")
    with machine(), pytest.raises(ValueError, match="checksum"):
        TokenStore(url)[0]


def test_a_command_that_only_reads_fetches_only_what_it_needs(lab):
    root, _ = lab
    url = f"file://{root}/runs/a"
    heavy = {"model.safetensors", "optimizer.safetensors", "train-00000.bin", "val-00000.bin"}
    for words, needed in [
        (["inspect", url], set()),
        (["compare", url, f"{root}/runs/a", "--label", f"{url}=Ours"], set()),
        (["report", f"file://{root}/runs"], set()),
        (["inspect", url, "--step", "3"], {"train-00000.bin"}),
        (["sample", f"{url}/checkpoints/latest", "--max-tokens", "3"], {"model.safetensors"}),
        (["export", url, "--output", "model"], {"model.safetensors"}),
        (["eval", f"eval.model={url}/checkpoints/step_00000006"], {"model.safetensors", "val-00000.bin"}),
    ]:
        with machine():
            assert ".buckets" not in call(*words).ok().output
            assert fetched() & heavy == needed, words


def test_scores_are_kept_with_the_run(lab):
    root, _ = lab
    with machine():
        call("eval", f"eval.model=file://{root}/runs/a", "eval.output=scores.json").ok()
        assert read("scores.json")["val"]["val_loss"] == pytest.approx(column(root / "runs/a", "val_loss")[-1])
    with machine():
        call("eval", f"eval.model=file://{root}/runs/a").ok()
        assert "model.safetensors" not in fetched()


def test_a_branch_finds_its_parent_and_its_data(lab):
    root, _ = lab
    parent = f"file://{root}/runs/a/checkpoints/step_00000004"
    words = ["train", f"init.checkpoint={parent}", "init.state=all", "train.steps=8", "train.precision=fp32"]
    with machine():
        call(*words, f"run.dir=file://{root}/branches/c", "train.stop_at=6").ok()
    with machine():
        call(*words, f"run.dir=file://{root}/branches/c").ok()
        assert "1 documents hold" in call("find", f"file://{root}/branches/c", "Story 17:").ok().output
    assert read(root / "branches/c/provenance.json")["parent"]["checkpoint"] == parent
    assert column(root / "branches/c", "batch_hash") == column(root / "runs/a", "batch_hash")


def test_a_source_gives_the_store_that_its_files_would():
    write_jsonl("corpus/a/one.jsonl", stories(300))
    Path("corpus/two.jsonl.gz").write_bytes(gzip.compress(write_jsonl("two", stories(300, 1)).read_bytes()))
    for index, name in enumerate(["corpus", "corpus/**/*.jsonl*", "corpus/two.jsonl.gz"]):
        url = f"file://{Path.cwd()}"
        call("prepare", f"data.source={name}", "data.tokenizer=bytes", f"data.dir=local{index}").ok()
        call("prepare", f"data.source={url}/{name}", "data.tokenizer=bytes", f"data.dir={url}/remote{index}").ok()
        assert TokenStore(f"local{index}").fingerprint == TokenStore(f"remote{index}").fingerprint
    write_jsonl("corpus/three.jsonl", stories(3))
    call("prepare", f"data.source={url}/corpus", "data.tokenizer=bytes", f"data.dir={url}/remote0").refused("stale")
    call("prepare", f"data.source={url}/nothing").refused("matches no file")


def test_a_local_source_that_is_copied_afresh_is_not_prepared_twice():
    bucket = f"file://{Path.cwd()}/bucket"
    outputs = []
    for name in "ab":
        with machine():
            write_jsonl("stories.jsonl", stories(300))
            outputs.append(call("prepare", "data.source=stories.jsonl", f"run.dir={bucket}/{name}").ok().output)
    assert ["Preparing" in output for output in outputs] == [True, False]


def test_a_sweep_finds_its_runs_again(small):
    words = [*small, "-m", "seed=0,1", f"run.dir=file://{Path.cwd()}/sweep"]
    with machine():
        call(*words, "train.stop_at=2").ok()
    with machine():
        assert call(*words).ok().output.count("Resuming") == 2
    assert len(list(Path("sweep").glob("*/summary.json"))) == 2


def test_what_is_not_ours_is_left_alone(small):
    write_jsonl("theirs/checkpoints/notes.jsonl", ["mine"])
    before = contents("theirs")
    url = f"file://{Path.cwd()}/theirs"
    call(*small, f"run.dir={url}").refused(url, "not a run folder")
    write_jsonl("corpus/a.jsonl", ["mine"])
    for taken in "corpus", "corpus/a.jsonl":
        call(*small, f"run.dir=file://{Path.cwd()}/{taken}").refused("corpus/a.jsonl")
    call(*small, "run.dir=s3:/lab/run").refused("one slash")
    call("sample", f"{url}-mistyped").refused("Check the URL")
    call("prepare", f"data.dir={url}").refused("not a token store")
    assert contents("theirs") == before


def test_a_missing_package_is_named():
    call("inspect", "oci://bucket/run").refused("ocifs")
    call("train", "run.dir=nonsense://bucket/run").refused("scheme")


def test_nodes_that_share_no_folder_prepare_and_train(lab):
    root, words = lab
    write_jsonl("task.jsonl", [{"context": stories(600)[7], "choices": ["a", "b"], "answer": 0}] * 2)
    words = [*words, f"run.dir=file://{root}/nodes/run", "train.shard=2", f"eval.tasks={Path.cwd()}/task.jsonl"]
    run(on_nodes([*words, "eval.contamination=true"]), 2).ok()
    assert column(root / "nodes/run", "batch_hash") == column(root / "runs/a", "batch_hash")
    assert (root / "nodes/run/logs/rank1.log").exists()
    call("sample", f"file://{root}/nodes/run", "--max-tokens", "3").ok()


def test_a_file_that_is_gone_before_its_upload_is_passed_over(small, monkeypatch):
    upload = Lease.upload

    def late(lease, file, **options):
        if file.name == "report.png":
            file.unlink()
        upload(lease, file, **options)

    monkeypatch.setattr(Lease, "upload", late)
    monkeypatch.setenv("FULL", "1")
    call(*small, f"run.dir=file://{Path.cwd()}/run").ok()
    assert Path("run/summary.json").exists() and not Path("run/report.png").exists()


def test_without_its_source_a_run_takes_the_newest_store():
    words = ["data.source=a.jsonl", "data.tokenizer=bytes", f"run.dir=file://{Path.cwd()}/runs/a"]
    with machine():
        for count in range(100, 106):
            write_jsonl("a.jsonl", stories(count))
            newest = call("prepare", *words).ok().output.partition("Uploading ")[2].splitlines()[0].rstrip(".")
    with machine():
        assert f"epochs of {newest} " in call("train", *SMALL, *words).ok().output


def test_a_run_that_is_uploaded_by_hand_finds_its_store_and_mends_its_lease():
    words = ["train", *SMALL, "data.source=a.jsonl", "data.tokenizer=bytes"]
    with machine() as disk:
        write_jsonl("a.jsonl", stories(300))
        call(*words, "run.dir=runs/a", "train.stop_at=4").ok()
    shutil.copytree(disk, "bucket", ignore=shutil.ignore_patterns("a.jsonl"))
    shutil.rmtree(disk)
    Path("bucket/runs/a/.lease").touch()
    url = f"file://{Path.cwd()}/bucket/runs/a"
    with machine():
        call("inspect", url, "--step", "2").ok()
        assert "Resuming" in call(*words, f"run.dir={url}").ok().output
    assert not contents("bucket/runs/a/checkpoints/latest") and read("bucket/runs/a/.lease")["seconds"] == 0
