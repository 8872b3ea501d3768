"""`codsworth find`: the documents that hold a text, and the steps that train on it."""

from collections import Counter
from pathlib import Path

from codsworth.checkpoint.checkpoints import peek_state
from codsworth.checkpoint.metrics import last_record
from codsworth.checkpoint.run_dir import RunDir, check_output
from codsworth.config.schema import DataConfig, DistConfig
from codsworth.console import printable
from codsworth.data.store import Store
from codsworth.distributed.world import init_distributed
from codsworth.errors import UserError, some
from codsworth.files import Json, write_json
from codsworth.prepare.documents import documents, undecoded_at
from codsworth.prepare.sources import find as find_files
from codsworth.search.history import Hit, search

SHOWN = 20  # documents


def find(path: Path, text: str | None, file: Path | None, output: Path | None) -> None:
    if (text is None) == (file is None):
        raise UserError("Say what to find: either one TEXT, or a --file of them.")
    texts = [text] if text is not None else _read_texts(str(file))
    if not texts or not texts[0].strip() or undecoded_at(texts[0]) is not None:
        raise UserError("The text to find is empty, or is not UTF-8. Give a few words of it.")
    check_output(output, [file])
    if peek_state(path):
        raise UserError(f"{path} is a checkpoint. Name its run's folder, and see which steps come before it.")
    target = RunDir.existing(path) if RunDir(path).exists() else Store(path)
    with init_distributed(DistConfig(), Path(), device="cpu") as world:
        hits = search(target, texts, world, letters_only=False)
    if not world.is_main:
        return

    entries = _by_document(hits)
    for entry in entries[:SHOWN]:
        steps = {"steps": entry["steps"]} | {f"steps of {name}": x for name, x in entry["parent_steps"].items()}
        when = "; ".join(f"{name} {some(list(map(str, x)), 10)}" for name, x in steps.items() if x)
        when = "held out" if entry["split"] == "val" else when or ("no step" if isinstance(target, RunDir) else "")
        where = f"{entry['file']}:{entry['line']}" if entry["file"] else f"document {entry['document']}"
        print(printable(f"{where}  {when}".rstrip()))
    print(f"{len(entries):,} documents hold {len({hit.text for hit in hits}):,} of the {len(texts):,} texts.")
    if len(entries) > SHOWN:
        print(f"The first {SHOWN} are above, and --output has all.")
    if isinstance(target, RunDir) and not target.is_finished():
        print(f"The steps after {last_record(target.metrics).get('step', 0):,} are still to come.")
    if output:
        write_json(output, entries)


def _read_texts(name: str) -> list[str]:
    """The documents of a corpus, where plain text has one to a line."""
    data = DataConfig(separator="\n")
    inputs = find_files(name, data, "--file").inputs
    try:
        return ["".join(map(str, one.pieces)) for source in inputs for one in documents(source, data, 0, Counter())]
    except UserError as error:  # Its advice is about keys, of which this command takes none.
        fix = "Give one text to a line of UTF-8, or in a field called text. For a task, use eval.contamination=true"
        raise UserError(f"{str(error).partition('. ')[0]}. {fix}.") from None


def _by_document(hits: list[Hit]) -> list[Json]:
    entries: dict[object, Json] = {}
    for text, store, document, steps in hits:
        if (store, document) not in entries:
            file, line = store.source_of(document)
            where = {"file": file, "line": line, "store": store.name, "split": store.split, "document": document}
            entries[store, document] = where | {"texts": [], "steps": [], "parent_steps": {}}
        entry = entries[store, document]
        entry["texts"] = sorted({*entry["texts"], text + 1})
        for name, own in steps.items():
            holder = entry["parent_steps"] if name else entry
            holder[name or "steps"] = sorted({*holder.get(name or "steps", ()), *own})
    return sorted(entries.values(), key=lambda entry: entry["split"])
