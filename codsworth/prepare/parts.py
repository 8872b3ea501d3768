"""The unit of preparation: a few megabytes of input, tokenized into blocks that outlive a killed job.

How the input is cut into parts never shows in the finished store.
"""

import codecs
import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple, TypedDict

import numpy as np

from codsworth import bucket
from codsworth.config.schema import DataConfig
from codsworth.data.chat import Chat
from codsworth.data.store import LINE_BITS, id_type
from codsworth.data.templates import Drops, Refused
from codsworth.data.tokenizer import Tokenizer
from codsworth.errors import UserError, require
from codsworth.files import sha256, writing
from codsworth.prepare import remote
from codsworth.prepare.documents import LONG, documents, pass_over, reading, refusal
from codsworth.prepare.health import Signs
from codsworth.prepare.messages import conversations, unread_fields
from codsworth.prepare.readers import is_json_lines, unescaped
from codsworth.prepare.streams import Input, count_lines, encoding_of, open_unpacked

PART_BYTES = 4 * LONG + 2**16  # so that any text file which is split is a long document, even at 4 bytes a character
MOST_PARTS = 16384
BLOCK_TOKENS = 1 << 23
WORTH_HASHING = 1 << 26  # bytes of a file, of which a cap has left most unread
# A run is a document's tokens within one block, with the size and the hash of the text that they came from. It is held
# out if its draw is below the validation fraction.
RUN = np.dtype(
    [("length", "<i8"), ("draw", "<f8"), ("closed", "?"), ("bytes", "<i8"), ("hash", "<i8"), ("source", "<i8")]
)
ALWAYS_VAL = -1.0
ALWAYS_TRAIN = 2.0
NEITHER = 3.0


class Summary(TypedDict):
    blocks: list[str]  # their files
    documents: int
    tokens: int
    lines: int  # in its last input, if the next part goes on in that file
    skipped: dict[str, int]
    signs: dict[str, int]
    digests: dict[str, str]


class Stretch(NamedTuple):
    """A tokenized document, or some of a long one."""

    ids: np.ndarray
    size: int  # the bytes of text that its targets stand for
    hash: int  # of its text, which no tokenizer changes
    source: int  # see store.LINE_BITS
    closed: bool = True
    long: bool = False
    trained: np.ndarray | None = None  # which ids are targets, unless all are


class Part(NamedTuple):
    name: str
    inputs: list[Input]
    is_val: bool


def plan_parts(train: list[Input], val: list[Input], data: DataConfig) -> list[Part]:
    target = max(PART_BYTES, sum(source.size for source in train) // MOST_PARTS)
    parts: list[Part] = []
    for is_val, inputs in ((True, val), (False, train)):
        group: list[Input] = []
        size = 0
        for index, source in enumerate(inputs, len(train) if is_val else 0):
            with reading(source):
                cuts = _cuts(source, data, target) if source.size > target else []
            for start, stop in zip([0, *cuts], [*cuts, None]):
                group.append(replace(source, start=start, stop=stop, index=index))
                size += target if cuts else source.size
                if size >= target or (source is inputs[-1] and stop is None):
                    parts.append(Part(str(len(parts)), group, is_val))
                    group = []
                    size = 0
    return parts


def _cuts(source: Input, data: DataConfig, target: int) -> list[int]:
    """Where a large file can be split among workers."""
    if source.format not in ("parquet", "text", "json") or not remote.local_path(source.name):
        return []
    with open_unpacked(source) as (raw, compressed):
        if compressed:
            return []
        if source.format == "parquet":
            groups = require("pyarrow.parquet", "data", "A Parquet file").ParquetFile(raw).num_row_groups
            step = max(1, groups * target // source.size)
            return list(range(step, groups, step))
        if not codecs.lookup(encoding_of(raw.read(4), data.encoding)).name.startswith("utf-8"):
            return []
        separator = unescaped(data.separator).encode()
        clearance = 0
        if source.format == "json":
            if not is_json_lines(source, data):
                return []
            pattern = b"\n"
        elif separator:
            pattern = rb"\r?\n".join(map(re.escape, separator.split(b"\n")))
            clearance = 2 * len(separator)
        else:
            pattern = rb"[!-~](?= [!-~])|[!-~\x82]\r?\n(?=[!-~\xe4-\xe9])"  # as documents.SAFE_CUT
        count = -(-source.size // target)
        cuts = (_next_cut(raw, source.size * index // count, pattern, clearance) for index in range(1, count))
        return [cut for cut in cuts if cut and cut < source.size]


def _next_cut(raw: IO[bytes], offset: int, pattern: bytes, clearance: int) -> int | None:
    """The end of the next match that no earlier match could overlap, which a reader from the start would find too."""
    raw.seek(offset)
    previous = 0
    for match in re.finditer(pattern, raw.read(1 << 18)):
        if match.start() >= previous + clearance:
            return offset + match.end()
        previous = match.end()
    return None


def tokenize(part: Part, data: DataConfig, tokenizer: Tokenizer, chat: Chat | None, work: Path) -> Summary:
    skipped = Counter[str]()
    signs = Signs(tokenizer, data.encoding)
    if chat:
        stretches = (one for source in part.inputs for one in _encoded_chat(source, data, chat, skipped, signs))
    else:
        stretches = (one for source in part.inputs for one in _encoded(source, data, tokenizer, skipped, signs))
    # A cap ends with the document that reaches it, but in the middle of a long one.
    cap = data.max_tokens if data.max_tokens and not part.is_val else math.inf
    dtype = id_type(tokenizer.size)
    blocks = list[str]()
    total = count = 0
    while total < cap:
        tokens = []
        masks = [np.zeros(0, bool)]
        runs = []
        end = min(cap, total + BLOCK_TOKENS)
        for ids, size, hashed, origin, closed, long, trained in stretches:
            tokens.append(ids.astype(dtype))
            if trained is not None:
                masks.append(trained)
            draw = ALWAYS_VAL if part.is_val else ALWAYS_TRAIN if long else hashed % 2**48 / 2**48
            runs.append((len(ids), draw, closed, size, hashed, origin))
            total += len(ids) + closed
            if total >= end or len(runs) >= BLOCK_TOKENS // 32:
                break
        if not runs:
            break
        ids = np.concatenate(tokens)
        table = np.array(runs, RUN)
        count += int(table["closed"].sum())
        signs.in_ids(ids, int(table["bytes"].sum()))
        blocks.append(f"{part.name}-{len(blocks)}.npz")
        with writing(work / blocks[-1]) as file:
            np.savez(file, tokens=ids, runs=table, trained=np.concatenate(masks))
    # A digest lets a store recognise its input after that has been moved or copied.
    files = [
        one for one in part.inputs if one.modified and not one.start and (total < cap or one.size <= WORTH_HASHING)
    ]
    digests = {source.name: sha256(Path(source.name)) for source in files if not bucket.is_url(source.name)}
    lines = 0 if part.inputs[-1].stop is None else count_lines(part.inputs[-1])
    return Summary(
        blocks=blocks, documents=count, tokens=total, lines=lines, skipped=skipped, signs=signs.counts, digests=digests
    )


def _encoded(
    source: Input, data: DataConfig, tokenizer: Tokenizer, skipped: Counter[str], signs: Signs
) -> Iterator[Stretch]:
    begins = not (source.format == "text" and source.start and not data.separator)  # Else an earlier part began it.
    count = 0
    for document in documents(source, data, tokenizer.end_id, skipped):
        if source.format == "bin":
            ids = np.concatenate(document.pieces)
            if len(foreign := ids[(ids < 0) | (ids >= tokenizer.size)]):
                raise UserError(
                    f"{source.name} holds the id {foreign[0]}, and the tokenizer has only {tokenizer.size}. "
                    "Set data.tokenizer to the one that made the file."
                )
            size = tokenizer.weight(ids)
            text = tokenizer.decode(ids)
        else:
            texts = list(map(str, document.pieces))
            ids = np.concatenate(tokenizer.encode(texts))
            text = "".join(texts)
            size = len(text.encode())
            signs.in_text(text)
        if begins and tokenizer.start_id is not None and ids[:1].tolist() != [tokenizer.start_id]:
            ids = np.concatenate([[tokenizer.start_id], ids])
        begins = document.closed
        count += document.closed
        origin = (source.index << LINE_BITS) + document.line
        yield Stretch(ids, size, _hash(text, document.long), origin, document.closed, document.long)
    if source.format == "bin" and count == 1:
        signs.counts["files without ends"] += 1


def _hash(text: str, long: bool = False) -> int:
    """A copy in another format may differ in the whitespace around it.

    A long document's is the sum of its stretches', wherever they were cut, and so a sum over its bytes.
    """
    if long:
        return int((np.frombuffer(text.encode().translate(None, b" \t\n"), np.uint8).astype(np.int64) ** 7).sum())
    return int.from_bytes(hashlib.blake2b(text.strip().encode(), digest_size=8).digest(), signed=True)


def _encoded_chat(
    source: Input, data: DataConfig, chat: Chat, skipped: Counter[str], signs: Signs
) -> Iterator[Stretch]:
    """No start token is added: a template writes its own."""
    # The built-in answers stand in the built-in code, so they are held out along with their file.
    of_file = source.plain and _hash(Path(source.name).read_text("utf-8"))
    for conversation in conversations(source, data, skipped):
        line, messages, answers, variables, _ = conversation
        signs.in_text(text := json.dumps([messages, variables], ensure_ascii=False, sort_keys=True, default=str))
        signs.in_fields(unread_fields(source, conversation, chat.template.text))
        try:
            ids, trained, size = chat.encode(messages, answers, variables, data.template_may_drop)
        except Drops as error:
            raise refusal(
                source,
                line,
                f"would lose words: the chat template {error}. Set data.chat_template=default, which keeps them, "
                "or data.template_may_drop=true to train without",
            ) from None
        except Refused as error:
            problem = f"does not suit the chat template, which {error}. "
            if any("tool_calls" in message for message in messages):
                problem += "Some templates take a tool call's arguments as an object, and some as JSON text. "
            problem += "Fix that record, set another data.chat_template"
            pass_over(source, line, problem, data, skipped)
        else:
            yield Stretch(ids, size, of_file or _hash(text), (source.index << LINE_BITS) + line, trained=trained)
