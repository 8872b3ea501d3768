"""eval.contamination: the task items that a run has trained on, by a rule of overlapping words like GPT-3's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from loguru import logger

from codsworth.checkpoint.run_dir import RunDir
from codsworth.distributed.world import World
from codsworth.evaluation.items import Item
from codsworth.evaluation.tasks import Tasks
from codsworth.search.history import search

WORDS = 13
FEWEST_WORDS = 8  # of a question that counts by itself
FEWEST_LETTERS = 20  # Less than that turns up by chance.
MAX_ITEMS_PER_PHRASE = 50  # A phrase that more items have, or most of them, is the task's instruction.
_UNSPACED = re.compile("[\u3041-\u9fff]")  # Chinese and Japanese. Each is half a word, and two letters.
_WORD = re.compile(rf"{_UNSPACED.pattern}{{1,2}}|(?:(?!{_UNSPACED.pattern})[^\W_])+")
_LABELS = re.compile(r"(?m)^(Question|Answer|Passage|Context|Q|A):")  # A prompt has them, and its source may not.


def phrases(item: Item) -> Iterator[str]:
    """The item is seen if a document holds any of these, whatever its case, spacing and punctuation."""
    solved = item.texts()[item.answer or 0]
    question = _LABELS.sub("", item.context.partition("\nChoices:")[0])
    for text, fewest in (solved, 1), (_LABELS.sub("", solved), 1), (question, FEWEST_WORDS):
        words = _WORD.findall("".join(one for one in text if not unicodedata.category(one).startswith("M")))
        for first in range(max(1, len(words) - WORDS + 1)) if len(words) >= fewest else ():
            phrase = "".join(words[first : first + WORDS])
            if len(phrase) + len(_UNSPACED.findall(phrase)) >= FEWEST_LETTERS:
                yield phrase


def note_first_steps(tasks: Tasks, run: RunDir, world: World) -> None:
    """For each item, the first step that trains on it, or 0 for a parent's that counts apart. All ranks call this."""
    owners: dict[str, list[tuple[list[int | None], int]]] = defaultdict(list)
    for label, task in tasks.items():
        task.first_steps = [None] * len(task.items)
        holders = defaultdict(set)
        for index, item in enumerate(task.items):
            for phrase in phrases(item):
                holders[phrase].add(index)
        unchecked = set(range(len(task.items)))
        for phrase, indices in holders.items():
            if len(indices) <= min(max(3, len(task.items) / 2), MAX_ITEMS_PER_PHRASE):
                owners[phrase] += [(task.first_steps, index) for index in indices]
                unchecked -= indices
        if unchecked:
            logger.warning(f"{len(unchecked):,} items of {label} have too few words to look for, and count as unseen.")
    texts = list(owners)
    for hit in search(run, texts, world, letters_only=True) if texts else ():
        for name, steps in hit.steps.items():
            first = 0 if name else min(steps)
            for first_steps, index in owners[texts[hit.text]]:
                first_steps[index] = first if (known := first_steps[index]) is None else min(first, known)
