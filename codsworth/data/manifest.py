"""store.json: what a store says about itself, and whether that adds up."""

from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict

from codsworth.errors import UserError
from codsworth.files import check_format, digest, read_json

FORMAT = 2
PLAIN_FORMAT = 1  # Format 2 only adds masks, so a store without them stays one that the first release reads.
MANIFEST = "store.json"
SPLITS = ("train", "val")


class FileEntry(TypedDict):
    size: int
    sha256: str


class SplitFigures(TypedDict):
    documents: int
    tokens: int
    bytes: int
    trained: NotRequired[int]  # the tokens that are targets, in a store with masks


class Manifest(TypedDict):
    format: int
    fingerprint: str
    dtype: str
    shard_tokens: int
    tokenizer: str
    vocab_size: int
    start_id: NotRequired[int | None]
    end_id: int
    splits: dict[str, SplitFigures]
    files: dict[str, FileEntry]


def id_type(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def shard_name(split: str, index: int) -> str:
    return f"{split}-{index:05d}.bin"


def fingerprint(checksums: Mapping[str, str], tokenizer: str) -> str:
    """Of the tokens, the documents' bounds, the masks and the vocabulary, and of nothing else in a store."""
    counted = {name: value for name, value in checksums.items() if name.endswith((".bin", ".offsets", ".mask"))}
    return digest([counted, tokenizer])


def read_manifest(folder: Path) -> Manifest:
    """It has no checksum of its own, but its figures follow from each other, so a changed one shows."""
    if not (folder / MANIFEST).exists():
        raise UserError(f"{folder} is not a finished token store. Make or finish it with `codsworth prepare`.")
    manifest: Manifest = read_json(folder / MANIFEST)
    try:
        check_format(folder, manifest["format"], FORMAT)
        problem = _contradiction(manifest)
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else "a value in it is of the wrong kind"
    if problem:
        raise UserError(f"{folder / MANIFEST} is damaged: {problem}. Restore it, or delete {folder} and prepare again.")
    for name, entry in manifest["files"].items():
        if not (folder / name).exists() or (folder / name).stat().st_size != entry["size"]:
            raise UserError(f"{folder / name} is missing or cut short. Delete {folder} and prepare it again.")
    return manifest


def _contradiction(manifest: Manifest) -> str | None:
    sizes = {name: entry["size"] for name, entry in manifest["files"].items()}
    checksums = {name: entry["sha256"] for name, entry in manifest["files"].items()}
    if manifest["dtype"] != id_type(manifest["vocab_size"]):
        return f"its dtype {manifest['dtype']} is not that of {manifest['vocab_size']:,} ids"
    if not 0 <= manifest["end_id"] < manifest["vocab_size"]:
        return "its end_id is not in its vocabulary"
    if manifest["fingerprint"] != fingerprint(checksums, manifest["tokenizer"]):
        return "its fingerprint is not that of its checksums"
    id_bytes = int(manifest["dtype"][-1])
    for split in SPLITS:
        figures = manifest["splits"][split]
        *full, last = [size for name, size in sorted(sizes.items()) if name.startswith(f"{split}-")] or [0]
        shard_bytes = manifest["shard_tokens"] * id_bytes
        if sum(full) + last != figures["tokens"] * id_bytes or set(full) - {shard_bytes} or last > shard_bytes:
            return f"its counts of {split} tokens do not fit the sizes of the shards"
        if sizes[f"{split}.offsets"] != 8 * (figures["documents"] + 1):
            return f"its count of {split} documents does not fit the size of {split}.offsets"
        if (f"{split}.mask" in sizes) != (manifest["format"] > PLAIN_FORMAT):
            return f"its format does not fit whether it lists {split}.mask"
    return None
