"""Archives a tiny store and a half-done run in today's formats: `PYTHONPATH=tests python tests/formats/make.py NAME`.

Run it once for each new format version. Never replace an archive: every later release must open them all.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import SMALL, column, read, run, stories, write_jsonl

from codsworth import TokenStore
from codsworth.data.tokenizer import load_tokenizer

if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(target, "x:xz") as archive:
        os.chdir(scratch)
        write_jsonl("stories.jsonl", stories(30))
        overrides = [
            *SMALL,
            "model.width=8",
            "model.ffn=16",
            "data.source=stories.jsonl",
            "data.vocab_size=300",
            "data.dir=store",
        ]
        run(["train", *overrides, "run.dir=whole"]).ok()
        run(["train", *overrides, "train.stop_at=4"]).ok()
        (folder,), store = Path("runs").iterdir(), TokenStore("store")
        shutil.rmtree(folder / "code")
        shutil.rmtree(folder / "logs")
        provenance = read(folder / "provenance.json")
        provenance["data"]["stores"] = ["store"]
        (folder / "provenance.json").write_text(json.dumps(provenance))
        expected = {
            "overrides": overrides,
            "run": str(folder),
            "documents": [load_tokenizer("store").decode(d[:-1]) for d in store],
        }
        Path("expected.json").write_text(
            json.dumps(expected | {name: column("whole", name) for name in ("batch_hash", "loss")})
        )
        for name in ("store", "runs", "expected.json"):
            archive.add(name)
