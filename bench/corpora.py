"""Three real texts for experiments on the recipe, from packages and with no hub: gcide, linux and prose.

Usage: python -m bench.corpora DEBIAN NLTK_DATA OUTPUT. DEBIAN is the folder into which `dpkg -x` unpacked dict-gcide
and linux-doc-6.1, and NLTK_DATA is lib/nltk_data of conda-forge's nltk_data.
"""

import gzip
import json
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

PROSE = ["gutenberg", "abc", "state_union", "inaugural", "movie_reviews", "reuters", "europarl_raw/english", "webtext"]
DOCUMENT = 4000  # characters


def read(path: Path) -> str:
    content = path.read_bytes()
    return (gzip.decompress(content) if path.suffix in (".gz", ".dz") else content).decode(errors="replace")


def documents(text: str) -> Iterator[str]:
    piece = ""
    for line in text.splitlines(keepends=True):
        piece += line
        if len(piece) >= DOCUMENT:
            yield piece
            piece = ""
    if piece.strip():
        yield piece


def write(output: Path, files: Iterable[Path]) -> None:
    texts = (read(path) for path in sorted(files) if path.is_file() and path.name != "README")
    unique = list(dict.fromkeys(document for text in texts for document in documents(text)))
    random.Random(0).shuffle(unique)
    output.write_text("".join(json.dumps({"text": document}) + "\n" for document in unique))


if __name__ == "__main__":
    debian, nltk, folder = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "gcide.jsonl", debian.rglob("gcide.dict.dz"))
    write(folder / "linux.jsonl", debian.rglob("*.rst.gz"))
    write(folder / "prose.jsonl", (path for name in PROSE for path in (nltk / "corpora" / name).rglob("*")))
