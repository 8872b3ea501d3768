"""Files as people save them give the same store as the clean file, and broken ones name their line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from harness import stories, write_jsonl

from codsworth.config.schema import DataConfig
from codsworth.errors import UserError
from codsworth.prepare import json_values, records
from codsworth.prepare.documents import documents
from codsworth.prepare.sources import find

TEXTS = [*stories(5), 'two\nlines, "quoted"; and\ta tab', "a line\u2028separator\x85", "<|endoftext|>"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
TABLE = pa.table({"id": range(len(TEXTS)), "text": TEXTS})


def texts(source, skipped=None, **keys):
    data, found, pieces = DataConfig(**keys), [], []
    for one in find(str(source), data).inputs:
        for document in documents(one, data, 0, Counter() if skipped is None else skipped):
            pieces += document.pieces
            if document.closed:
                found.append("".join(pieces) if isinstance(pieces[0], str) else np.concatenate(pieces).tolist())
                pieces = []
    return found


def table(header=("id", "text"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


def arrow(write):
    sink = io.BytesIO()
    write(TABLE, sink)
    return sink.getvalue()


def long_window(data):
    """One raw block in a zstd frame that announces a 2 GiB window, as zstd --long=31 does on a pipe."""
    return b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3]) + (len(data) * 8 + 1).to_bytes(3, "little") + data


FORMS = {
    "clean.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "crlf and blank.jsonl": JSONL.replace("\n", "\r\n\r\n").encode(),
    "no final newline é.JSONL": JSONL.strip().encode(),
    "really lines.json": JSONL.encode(),
    "no extension": JSONL.encode(),
    "case.jsonl": JSONL.replace('"text"', '"Text"').encode(),
    "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "pretty.json": "\n".join(json.dumps({"text": text}, indent=1) for text in TEXTS).encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.BZ2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\x04" + bytes(7) + pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "long.jsonl.zst": long_window(JSONL.encode()),
    "unpacked by a browser.jsonl.gz": JSONL.encode(),
    "still packed.jsonl": gzip.compress(JSONL.encode()),
    "by hand.json": ("[" + "".join(f'{{"x": NaN, "text": {json.dumps(text)}}},' for text in TEXTS) + "]").encode(),
    "plain.csv": table().encode(),
    "excel.csv": ("sep=;\r\nExport of 3 May;\r\n;\r\n" + table(("ID", " Text"), delimiter=";") + ";\r\n").encode(
        "utf-8-sig"
    ),
    "spaced.csv": ("id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS)).encode(),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "a.parquet": arrow(pyarrow.parquet.write_table),
    "a.parquet.gz": gzip.compress(arrow(pyarrow.parquet.write_table)),
    "a.arrow": arrow(pyarrow.feather.write_feather),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_same_documents(name, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", 64)  # so that records straddle reads
    Path(name).write_bytes(FORMS[name])
    assert texts(name) == TEXTS


def test_plain_text_is_one_document_unless_separated(monkeypatch):
    monkeypatch.setattr(records, "BLOCK", 3)
    Path("a.txt").write_bytes("\ufeffone\r\n\r\ntwo\r\nlines\r\n\r\n\r\nthree\r\n".encode())
    assert texts("a.txt") == ["one\n\ntwo\nlines\n\n\nthree\n"]
    assert texts("a.txt", separator="\\n\\n") == ["one", "two\nlines", "three"]


def test_strays_in_a_folder_are_listed_and_not_read():
    write_jsonl("corpus/b/2.jsonl", TEXTS[4:])
    write_jsonl("corpus/a.jsonl", TEXTS[:4])
    strays = ["README.md", "notes.md", ".DS_Store", "dataset_info.json", "._a.jsonl", "logo.png"]
    for name in strays:
        Path("corpus", name).write_text("{}")
    assert texts("corpus") == texts("corpus/**/*.jsonl") == TEXTS
    assert sorted(Path(path).name for path in find("corpus", DataConfig()).skipped) == sorted(strays)


def test_an_existing_path_wins_over_a_glob():
    write_jsonl("[a].jsonl", ["right"])
    write_jsonl("a.jsonl", ["wrong"])
    assert texts("[a].jsonl") == ["right"]


def test_only_the_training_split_is_read_from_datasets_layouts():
    splits = datasets.DatasetDict(
        train=datasets.Dataset(TABLE), test=datasets.Dataset.from_dict({"text": ["held out"]})
    )
    splits.save_to_disk("saved")
    for name, split in splits.items():
        split.to_parquet(f"owner/name/data/{name}-00000-of-00001.parquet")
    for source in ("saved", "owner/name", "hf://owner/name"):
        assert texts(source) == TEXTS and texts(source, hub_split="test") == ["held out"]


def test_token_files_of_nanogpt_and_llm_c():
    np.array([5, 6, 0, 7, 0], "<u2").tofile("nano.bin")
    header = np.array([20240801, 7, 5, *[0] * 253], "<i4").tobytes()
    Path("llmc.bin").write_bytes(header + np.array([0, 5, 6, 0, 70000], "<u4").tobytes())
    assert texts("nano.bin") == [[5, 6], [7]] and texts("llmc.bin") == [[5, 6], [70000]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n\n{"content": "b"}\n',
            'a.jsonl:3 has no field "text" (found: content). Set data.text_field=content',
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "a.jsonl:2 is not valid JSON"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', "a.jsonl:1 is not valid utf-8"),
        ("a.jsonl", b'{"text": [1]}\n', "not text"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "a.json:2 ends inside its JSON array"),
        ("a.txt", b"one\ncaf\xe9\n", "a.txt:2 is not valid utf-8. Set data.encoding"),
        ("a.txt", "text".encode("utf-16-le"), "data.encoding=utf-16-le"),
        ("a.txt", b"%PDF-1.7", "is a PDF document"),
        ("a.csv", b"id,body\n1,a\n", "Set data.text_field=body"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,b,c\n', "a.csv:4 has 3 cells"),
        ("a.tsv", b'id\ttext\n1\t"Hi," she said\n', "data.quotes=false"),
        ("a.jsonl.gz", FORMS["a.jsonl.gz"][:-20], "truncated"),
        ("a.jsonl.zst", FORMS["a.jsonl.zst"][:-20], "truncated"),
        ("a.parquet", FORMS["a.parquet"][:-20], "truncated"),
        ("a.bin", b"\x01\x00\x02", "truncated"),
        *((f"a.{kind}", POINTER, "git lfs pull") for kind in ("txt", "jsonl.zst", "parquet", "bin")),
        pytest.param("a.json", b"[" * 100_000, "nested above the limit", id="deep array"),
        pytest.param("a.jsonl", b'{"a": ' * 100_000, "nested above the limit", id="deep line"),
    ],
)
def test_a_broken_file_names_the_place_and_the_fix(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        texts(name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "shift_jis"])
def test_a_stated_encoding_is_obeyed_unless_a_file_has_a_byte_order_mark(encoding):
    text = "it’s a kite"
    for index, saved_as in enumerate([encoding, "utf-8-sig", "utf-16", "utf-32"]):
        Path(f"{index}.txt").write_bytes(text.encode(saved_as))
    assert texts("*.txt", encoding=encoding) == [text] * 4


def test_skipping_is_counted():
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"text": ""}\nnonsense\n')
    skipped = Counter()
    assert texts("a.jsonl", skipped, skip_bad=True) == ["a"]
    assert skipped == {"null or empty texts": 2, "bad records in a.jsonl": 1}


@pytest.mark.parametrize("form", ['{"text": "%s"}\n', '[{"text": "%s"}]', 'id,text\n1,"%s"\n'])
def test_a_huge_record_is_refused_inside_an_archive(form, monkeypatch):
    monkeypatch.setattr(records, "RECORD_LIMIT", 1000)
    monkeypatch.setattr(records, "BLOCK", 100)
    name = "a.csv.gz" if form.startswith("id") else "a.json.gz"
    Path(name).write_bytes(gzip.compress((form % ("x" * 5000)).encode()))
    with pytest.raises(UserError, match="above the limit"):
        texts(name, skip_bad=True)


@pytest.mark.parametrize("form", ['{"text": "a", "x": [%s0]}\n', '[{"text": "a", "x": [%s0]}]'])
def test_a_record_of_countless_values_is_refused_and_long_text_is_not(form, monkeypatch):
    monkeypatch.setattr(json_values, "VALUE_LIMIT", 100)
    monkeypatch.setattr(records, "BLOCK", 64)
    Path("a.json").write_text(form % ('"' + "[], " * 500 + '", '))
    assert texts("a.json") == ["a"]
    Path("a.json").write_text(form % ("[], " * 500))
    with pytest.raises(UserError, match="above the limit"):
        texts("a.json")


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("Text\n\nid,text\n1,otter\n", {}, ["otter"]),
        ("text\nup, down\n", {}, ["up, down"]),
        ("text\nfilm, text, song\na, b, c\n", {}, ["film, text, song", "a, b, c"]),
        ("Sales, May\nid,text\n1,otter\n", {}, ["otter"]),
        ("id,text, tag\n1,  pass,a\n", {}, ["  pass"]),
        ("text, tag\n  pass, a\n", {}, ["  pass"]),
        ("id,text,tag\n1,otter,a,\n2,kite,b,\n", {}, ["otter", "kite"]),
        ('id,text\n1,"up\ndown, and out"\n', {}, ["up\ndown, and out"]),
        ('id\ttext\n1\t"if x:\n\tpass"\n', {}, ["if x:\n\tpass"]),
        ("n,type,body\n1,photo,a\n2,text,b\n3,photo,c\n", {}, 'a.csv:1 has no field "text"'),
        ("type,body\nphoto,a\ntext,b\n", {}, "data.header_line=3"),
        ("body\nsome words\ntext\nmore\n", {}, "data.text_field=body"),
        ("by,us\nid,text\n1,otter\n", {"header_line": 2}, ["otter"]),
        ("text,text\na,b\n", {}, "two columns"),
        ('id\ttext\n1\t"tall\n2\ta 9" nail\n', {}, "data.quotes=false"),
        ('id,text\n1,"tall\n2,some 9"\n', {"skip_bad": True}, "data.quotes=false"),
        ('id,text\n1,"tall\n2,some 9"\n', {"quotes": False}, ['"tall', 'some 9"']),
        ('id,text\n1,"tall\n2,some 9"\n', {"quotes": "always"}, ["tall\n2,some 9"]),
        ("id,text,tag\n1,up,down,\n2,kite,\n", {}, "a.csv:2 has 4 cells"),
        ("id,text,,\n1,up, down,\n", {}, "a.csv:2 has 4 cells"),
        ('id,text\n1,"open\n2,a\n3,b\n', {"skip_bad": True}, "a.csv:2 has a stray quote"),
    ],
)
def test_a_table_is_read_as_meant_or_refused_with_the_key_that_settles_it(content, keys, expected):
    Path("a.csv").write_text(content)
    if isinstance(expected, list):
        assert texts("a.csv", **keys) == expected
    else:
        with pytest.raises(UserError, match=re.escape(expected)):
            texts("a.csv", **keys)


def test_skipping_counts_every_row_of_a_table_without_the_column_and_every_bad_stretch():
    Path("a.csv").write_text("id,body\n" + '1,"two\nlines"\n' * 1000)
    Path("a.txt").write_bytes(b"a\xffb\xff\xfec")
    skipped = Counter()
    assert texts("a.*", skipped, skip_bad=True) == ["abc"]
    assert skipped == {"bad records in a.csv": 1000, "stretches of undecodable bytes in a.txt": 2}


def chosen(names, source="test/corpus", key="data.source", **keys):
    """A folder called test above the corpus says nothing about it."""
    for name in names.split():
        write_jsonl(Path("test/corpus", name), [name])
    found = find(source, DataConfig(**keys), key)
    return " ".join(one.name.removeprefix("test/corpus/") for one in found.inputs)


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        ("train.jsonl", "test.jsonl validation.jsonl dev.jsonl"),
        ("train/1/test_of_time.jsonl", "test/1/a.jsonl val/1/a.jsonl"),
        ("c4-train.00000-of-00002.json.gz", "c4-validation.00000-of-00001.json.gz"),
        ("TinyStoriesTrain.txt", "TinyStories-valid.txt"),
        ("00.jsonl 01.jsonl", "val.jsonl.zst test.jsonl.zst"),
        ("extra.jsonl web_train_000001.bin", "web_val_000000.bin"),
        ("contest.txt night-train.txt odyssey.txt", ""),
        ("dev-to-articles.jsonl driving-test-forum.jsonl news.jsonl", ""),
        ("a.txt", "a_test.txt a_val.txt"),
        ("notes.txt ptb.train.txt", "ptb.test.txt ptb.valid.txt"),
        ("test-1.jsonl test-2.jsonl", ""),
        ("train/a.md", "test/b.md validation/c.rst"),
        ("evaluation.md testing.md training.md", ""),
        ("trainset.jsonl", "testset.jsonl devset.jsonl held_out.jsonl Hold-Out.jsonl dev_test.jsonl"),
        ("eng.train.txt latest.txt train_val.txt", "eng.testa.txt newstest2014.txt devtest.txt"),
    ],
)
def test_held_out_splits_are_known_by_their_names(kept, held_out):
    assert chosen(f"{kept} {held_out}") == kept
    assert sorted(chosen("", splits=False).split()) == sorted(f"{kept} {held_out}".split())


def test_programs_are_not_splits_and_a_split_can_be_asked_for():
    assert chosen("model.py test.py train.py", "test/corpus/*.py", format="text") == "model.py test.py train.py"
    source = "test/corpus/*.raw"
    assert chosen("w.test.raw w.train.raw w.valid.raw", source, format="text") == "w.train.raw"
    assert chosen("", source, format="text", hub_split="test") == "w.test.raw"
    assert chosen("", source, "data.val_source", format="text") == "w.valid.raw"


@pytest.mark.parametrize("source", ["c[1]", "c[1]/*.jsonl", "c[1]/**/*.jsonl", "c[1]/**"])
def test_each_file_is_read_once_however_links_lead_to_it(source):
    write_jsonl("c[1]/a.jsonl", ["once"])
    write_jsonl("c1/a.jsonl", ["another folder"])
    for name, target in {"self": ".", "again": ".", "b.jsonl": "a.jsonl"}.items():
        Path("c[1]", name).symlink_to(target)
    Path("c[1]/c.jsonl").hardlink_to("c[1]/a.jsonl")
    assert texts(source) == ["once"]


@pytest.mark.parametrize("source", ["corpus", "corpus/**/*.json*"])
def test_a_run_folder_is_not_data(source):
    write_jsonl("corpus/a.jsonl", ["mine"])
    for name in ("metrics.jsonl", "provenance.json", "config.yaml", "code/notes.json"):
        write_jsonl(f"corpus/run/{name}", ["the run's"])
    assert texts(source) == ["mine"]


def test_a_name_that_may_or_may_not_be_a_split_is_asked_about():
    with pytest.raises(UserError, match=r"acid-test.txt may be a test split.*data.splits=false"):
        chosen("acid-test.txt odyssey.txt")


@pytest.mark.parametrize(
    "name, content, what",
    [
        ("crawl.wet", b"WARC/1.0\r\nWARC-Type: warcinfo\r\n", "WARC"),
        ("dump.txt", b'<mediawiki xmlns="http://example.org/"><page>', "XML or HTML"),
        ("saved.txt", b"<!-- saved -->\n<div><h1>A</h1><p>b</p></div>", "XML or HTML"),
        ("rows.txt", b'{"text": "a"}\r\n{"text": "b"}\r\n', "JSON Lines"),
        ("ids.npy", b"\x93NUMPY\x01\x00v\x00{'descr': '<u2'}", "NumPy"),
    ],
)
def test_a_container_or_markup_is_refused_by_name(name, content, what):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}:1 is .*{what}|{name} is .*{what}"):
        texts(name)


def test_a_doubtful_name_beside_a_training_split_is_asked_about():
    with pytest.raises(UserError, match=r"sums_test_hard\.jsonl may be a test split"):
        chosen("train.jsonl sums_test_hard.jsonl")


def test_a_file_with_rows_of_several_splits_is_refused():
    write_jsonl("a.jsonl", [{"text": split, "split": split} for split in ("train", "train", "test")])
    with pytest.raises(UserError, match=r"a\.jsonl:3 has training and held-out rows"):
        texts("a.jsonl")
    assert texts("a.jsonl", splits=False) == ["train", "train", "test"]
