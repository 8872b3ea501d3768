import itertools
import json
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from harness import Job, column, command, contents, flip_byte, metrics, read, run, stories, until, write_jsonl
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from codsworth import TokenStore
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.prepare import documents, parts, shards

TEXTS = stories(400)
SHRUNK = [  # so that a small corpus has many parts, blocks and shards
    (parts, "PART_BYTES", 9000),
    (parts, "BLOCK_TOKENS", 1000),
    (shards, "SHARD_TOKENS", 5000),
    (documents, "LONG", 2000),
    (documents, "PIECE", 100),
]


@pytest.fixture(autouse=True)
def shrunk(monkeypatch):
    for setting in SHRUNK:
        monkeypatch.setattr(*setting)


def launch(*overrides, ranks=1, before_each_part=lambda: None):
    """In real processes."""

    def job():
        for setting in SHRUNK:
            setattr(*setting)
        tokenize = parts.tokenize
        parts.tokenize = lambda *args: before_each_part() or tokenize(*args)
        command(["prepare", "data.tokenizer=bytes", *overrides])

    return Job(job, ranks)


def refused(words):
    return pytest.raises(UserError, match=words)


def decoded(folder, split):
    store = TokenStore(folder, split)
    tokenizer = load_tokenizer(folder)
    assert all(document[-1] == tokenizer.end_id for document in store)
    return [tokenizer.decode(document[:-1]) for document in store]


def stored(folder):
    return {name: data for name, data in contents(folder).items() if name != "origin.json"}


def test_the_store_is_the_same_for_any_tasks_form_or_place(prepare):
    write_jsonl("a.jsonl", TEXTS)
    Path("b.txt").write_bytes("\r\n\r\n".join(TEXTS).encode())
    pyarrow.parquet.write_table(pa.table({"text": TEXTS}), "c.parquet", row_group_size=30)
    prepare("data.source=a.jsonl", "data.dir=1", "data.tokenizer=bpe")
    launch("data.source=b.txt", "data.separator=\\n\\n", "data.dir=2", "data.tokenizer=bpe", ranks=2).wait().ok()
    launch("data.source=c.parquet", "data.dir=3", "data.tokenizer=bpe", ranks=3).wait().ok()
    of_places = ("store.json", "train.sources", "val.sources")  # A document's line differs by form.
    one, two, three = ({name: data for name, data in stored(n).items() if name not in of_places} for n in "123")
    manifests = [json.loads(stored(n)["store.json"]) for n in "123"]
    for manifest, name in itertools.product(manifests, of_places[1:]):
        del manifest["files"][name]["sha256"]
    assert one == two == three and manifests[0] == manifests[1] == manifests[2]
    assert len(list(Path("1").glob("train-*.bin"))) > 1
    assert sorted(decoded("1", "train") + decoded("1", "val")) == sorted(TEXTS)


def test_one_long_text_is_split_without_changing_a_token():
    text = "\n\n".join(TEXTS) + "日本語" * 400
    Path("a.txt").write_text(text)
    Path("b.txt").write_text("held out")
    launch("data.source=a.txt", "data.val_source=b.txt", "data.dir=store", "data.tokenizer=bpe", ranks=2).wait().ok()
    store = TokenStore("store")
    assert decoded("store", "train") == [text] and decoded("store", "val") == ["held out"]
    whole = load_tokenizer("store").encode(["\n\n".join(TEXTS)])[0]
    assert store[0][: len(whole) - 1].tolist() == whole[:-1].tolist()


def test_a_few_long_documents_give_their_tails(prepare):
    books = ["é" * 30_001, "日本" * 900, " ".join(TEXTS)]
    write_jsonl("a.jsonl", books)
    prepare("data.source=a.jsonl", "data.dir=store", "data.val_fraction=0.1")
    heads, tails = decoded("store", "train"), decoded("store", "val")
    assert [head + tail for head, tail in zip(heads, tails)] == books
    assert all(len(tail) == pytest.approx(len(book) / 10, rel=0.05) for tail, book in zip(tails, books))


def test_long_documents_give_their_tails_when_they_are_most_of_the_text(prepare):
    write_jsonl("a.jsonl", [*TEXTS[:25], *(f" {n}" * 2500 for n in range(3))])
    prepare("data.source=a.jsonl", "data.dir=store", "data.val_fraction=0.1")
    assert decoded("store", "val")[-3:] == [f" {n}" * 250 for n in range(3)]
    assert set(TEXTS[:25]) <= {*decoded("store", "train"), *decoded("store", "val")}


def test_a_validation_file_inside_the_source_folder_is_not_trained_on(prepare):
    write_jsonl("corpus/train.jsonl", TEXTS[:5])
    write_jsonl("corpus/val.jsonl", TEXTS[5:7])
    prepare("data.source=corpus", "data.val_source=corpus/val.jsonl", "data.dir=store")
    assert (decoded("store", "train"), decoded("store", "val")) == (TEXTS[:5], TEXTS[5:7])


def test_duplicates_never_straddle_the_split(prepare):
    write_jsonl("a.jsonl", TEXTS + TEXTS[::-1])
    prepare("data.source=a.jsonl", "data.dir=store", "data.val_fraction=0.2")
    assert not set(decoded("store", "train")) & set(decoded("store", "val"))
    assert 120 < len(TokenStore("store", "val")) < 200


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_job_redoes_only_unfinished_parts(prepare, stop):
    write_jsonl("a.jsonl", TEXTS)
    prepare("data.source=a.jsonl", "data.dir=whole")
    job = launch("data.source=a.jsonl", "data.dir=broken", before_each_part=lambda: time.sleep(0.4))
    until(Path("broken/.parts/0.json").exists)
    job.signal(stop)
    assert job.wait().codes != [0]
    with pytest.raises(UserError, match="not a finished token store"):
        TokenStore("broken")
    run(["train", "data.dir=broken"]).refused("half made", "data.source=a.jsonl")
    assert "were done before" in launch("data.source=a.jsonl", "data.dir=broken", ranks=2).wait().ok().output
    assert stored("broken") == stored("whole")


def test_long_preparation_trips_no_timeout_and_a_second_job_waits(prepare):
    write_jsonl("a.jsonl", TEXTS[:50])
    first = launch(
        "data.source=a.jsonl", "data.dir=store", "dist.timeout=2", ranks=2, before_each_part=lambda: time.sleep(3)
    )
    until(Path("store/.parts").exists)
    assert "Preparing" not in prepare("data.source=a.jsonl", "data.dir=store")
    first.wait().ok()


def test_a_hung_worker_ends_preparation():
    write_jsonl("a.jsonl", TEXTS[:5])
    os.mkfifo("hung")
    job = launch("data.source=a.jsonl", "dist.timeout=2", before_each_part=lambda: Path("hung").read_bytes())
    job.wait().refused("worker stalled in tokenizing", code=1)


def test_a_cap_stops_reading():
    write_jsonl("a.jsonl", [*TEXTS, {"broken": "never reached"}])
    for ranks in (1, 2):
        launch("data.source=a.jsonl", f"data.dir={ranks}", "data.max_tokens=12000", ranks=ranks).wait().ok()
    assert stored("1") == stored("2")
    assert 12000 <= sum(map(len, [*TokenStore("1"), *TokenStore("1", "val")])) < 12400


def test_an_error_in_a_later_part_has_its_line_in_the_whole_file():
    write_jsonl("a.jsonl", [*TEXTS, {"body": "x"}])
    launch("data.source=a.jsonl", ranks=2).wait().refused("a.jsonl:401", "data.text_field=body")


def test_a_stale_store_is_refused_and_a_moved_source_is_not(prepare):
    write_jsonl("a.jsonl", TEXTS)
    prepare("data.source=a.jsonl", "data.dir=store")
    shutil.copy("a.jsonl", "moved.jsonl")
    assert "Already prepared" in prepare("data.source=moved.jsonl", "data.dir=store")
    with refused(r"stale.*val_fraction"):
        prepare("data.source=a.jsonl", "data.dir=store", "data.val_fraction=0.5")
    flip_byte("a.jsonl")
    with refused(r"stale.*a\.jsonl"):
        prepare("data.source=a.jsonl", "data.dir=store")


def test_a_folder_of_something_else_is_not_written_into(prepare):
    write_jsonl("mine/a.jsonl", TEXTS)
    with refused(r"not a token store"):
        prepare("data.source=mine/a.jsonl", "data.dir=mine")
    assert os.listdir("mine") == ["a.jsonl"]


@pytest.mark.slow
def test_large_ids_survive(prepare):
    vocab = {f"w{index}": index for index in range(151_936)} | {"</s>": 151_936}
    tokenizer = Tokenizer(models.WordLevel(vocab, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    Path("a.txt").write_text("w65535 w65536 w151935")
    prepare("data.source=a.txt", "data.val_source=a.txt", "data.tokenizer=tokenizer.json", "data.dir=store")
    assert TokenStore("store")[-1].tolist() == [65535, 65536, 151935, 151936]


def test_token_files_need_their_tokenizer(prepare):
    np.array([104, 105, 256, 300], "<u2").tofile("a.bin")
    with refused(r"Set data\.tokenizer"):
        prepare("data.source=a.bin", "data.tokenizer=bpe")
    with refused(r"holds the id 300"):
        prepare("data.source=a.bin")


def test_a_store_pickles_small_and_notices_damage(store):
    opened = TokenStore(store)
    assert (pickle.loads(pickle.dumps(opened))[3] == opened[3]).all() and len(pickle.dumps(opened)) < 5000
    shutil.copytree(store, "copy")
    assert "Story" in run(["inspect", "copy"]).ok().output
    flip_byte("copy/train-00000.bin")
    run(["inspect", "copy"]).refused("train-00000.bin fails its checksum")
    os.truncate("copy/train-00000.bin", 10)
    run(["inspect", "copy"]).refused("cut short")
    Path("copy/store.json").write_text(json.dumps({"format": 99}))
    run(["inspect", "copy"]).refused("Upgrade Codsworth")


def test_a_store_is_staged_once(small):
    first = run([*small, "data.stage_dir=local", "run.dir=run", "train.stop_at=2"], ranks=2).ok().output
    second = run([*small, "data.stage_dir=local", "run.dir=run"]).ok().output
    assert first.count("Copying") == 1 and "Copying" not in second and "epochs of local/" in second
    assert len(metrics("run")) == 8


def test_tokenizers_that_share_a_vocabulary_get_stores_of_their_own(prepare):
    write_jsonl("a.jsonl", TEXTS)
    for name in ("plain", "lower"):
        tokenizer = load_tokenizer("bytes")
        tokenizer.backend.normalizer = normalizers.Lowercase() if name == "lower" else None
        Path(name).mkdir()
        tokenizer.save(Path(name))
    for name in ("plain", "lower", "plain", "lower"):
        prepare("data.source=a.jsonl", f"data.tokenizer={name}")
    assert sorted(decoded(folder, "train")[0][:5] for folder in Path("data").iterdir()) == ["Story", "story"]


@pytest.mark.parametrize("texts", [TEXTS, [" ".join(TEXTS[:200]), " ".join(TEXTS[200:])]], ids=["whole", "tails"])
def test_the_held_out_text_is_the_same_under_any_tokenizer(prepare, texts):
    write_jsonl("a.jsonl", texts)
    for size in (257, 300, 340):
        prepare("data.source=a.jsonl", "data.tokenizer=bpe", f"data.vocab_size={size}", f"data.dir={size}")
    assert decoded("257", "val") == decoded("300", "val") == decoded("340", "val") != []
    assert len({Store(name, "val").text for name in ("257", "300", "340")}) == 1


def test_no_score_counts_a_document_that_is_trained_on(small):
    for name, texts in {"a": TEXTS[:60], "b": TEXTS[70:130], "val": TEXTS[50:80], "unseen": TEXTS[50:70]}.items():
        write_jsonl(f"{name}.jsonl", texts)
    write_jsonl("other.jsonl", TEXTS[200:203])
    mixture = (
        "data.mixture=[{name:a,source:a.jsonl,val_source:val.jsonl,dir:a},{source:b.jsonl,val_source:other.jsonl}]"
    )
    keys = [*small[:-1], "data.tokenizer=bytes", "data.packing=padded", "eval.max_tokens=all"]
    assert "10 validation documents of a are trained on too" in run([*keys, mixture, "run.dir=run"]).ok().output
    assert decoded("a", "train") == TEXTS[:50] and decoded("a", "val") == TEXTS[50:80]
    run(["eval", "eval.model=run", "data.val_source=unseen.jsonl", "data.packing=padded", "eval.output=v"]).ok()
    assert column("run", "val_loss/a")[-1] == pytest.approx(read("v")["val"]["val_loss"], abs=1e-5)
    run([*keys, "data.source=a.jsonl", "data.val_source=a.jsonl"]).refused("Every validation document")


def test_a_resume_lists_no_source_again(small, monkeypatch):
    write_jsonl("corpus/a.jsonl", TEXTS)
    keys = [*small[:-1], "data.source=corpus", "data.tokenizer=bytes"]
    run([*keys, "train.stop_at=1"]).ok()
    monkeypatch.delattr("codsworth.prepare.sources.listing")
    assert "Resuming" in run([*keys, "train.stop_at=2"]).ok().output


def test_a_copy_is_known_whatever_whitespace_is_around_it(prepare):
    write_jsonl("a.jsonl", TEXTS[:30])
    Path("val.txt").write_text(TEXTS[0] + "\n")
    prepare("data.source=a.jsonl", "data.val_source=val.txt", "data.dir=store")
    assert decoded("store", "train") == TEXTS[1:30]
