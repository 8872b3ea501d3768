"""CORE, from the DCLM paper: the mean over 22 tasks of how far the accuracy lies from chance towards 100%."""

import hashlib
import statistics
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

from huggingface_hub.constants import HF_HOME

from codsworth.errors import UserError, first_line
from codsworth.files import Json, replacing

COMMIT = "8c8dd48f72168c5d51e2f7b151595892a8fba43d"
URL = f"https://raw.githubusercontent.com/mosaicml/llm-foundry/{COMMIT}/scripts/eval/local_data"
DELIMITERS = {"space": " ", "answer": "\nAnswer: "}
# Label, shots, delimiter, the baseline in percent as nanochat has it and as DCLM corrected it, and the file.
_TASKS = """\
hellaswag_zeroshot                0  space    25   25  language_understanding/hellaswag.jsonl
jeopardy                         10  answer    0    0  world_knowledge/jeopardy_all.jsonl
bigbench_qa_wikidata             10  space     0    0  world_knowledge/bigbench_qa_wikidata.jsonl
arc_easy                         10  answer   25   25  world_knowledge/arc_easy.jsonl
arc_challenge                    10  answer   25   25  world_knowledge/arc_challenge.jsonl
copa                              0  space    50   50  commonsense_reasoning/copa.jsonl
commonsense_qa                   10  space    20 40.3  commonsense_reasoning/commonsense_qa.jsonl
piqa                             10  answer   50   50  commonsense_reasoning/piqa.jsonl
openbook_qa                       0  space    25   25  commonsense_reasoning/openbook_qa.jsonl
lambada_openai                    0  space     0    0  language_understanding/lambada_openai.jsonl
hellaswag                        10  space    25   25  language_understanding/hellaswag.jsonl
winograd                          0  space    50   50  language_understanding/winograd_wsc.jsonl
winogrande                        0  space    50   50  language_understanding/winogrande.jsonl
bigbench_dyck_languages          10  space     0    0  symbolic_problem_solving/bigbench_dyck_languages.jsonl
agi_eval_lsat_ar                  3  space    20   25  symbolic_problem_solving/agi_eval_lsat_ar.jsonl
bigbench_cs_algorithms           10  space     0    0  symbolic_problem_solving/bigbench_cs_algorithms.jsonl
bigbench_operators               10  space     0    0  symbolic_problem_solving/bigbench_operators.jsonl
bigbench_repeat_copy_logic       10  space     0    0  symbolic_problem_solving/bigbench_repeat_copy_logic.jsonl
squad                            10  space     0    0  reading_comprehension/squad.jsonl
coqa                              0  space     0    0  reading_comprehension/coqa.jsonl
boolq                            10  answer   62   62  reading_comprehension/boolq.jsonl
bigbench_language_identification 10  space   9.1   25  language_understanding/bigbench_language_identification.jsonl"""
# Each file's id in git at that commit, which is a hash of its content.
_FILES = """\
f1cc16a88b05ab0934aab2ec2d02a6869e6e5520 commonsense_reasoning/commonsense_qa.jsonl
b22f96e08ae9d0e97e1ae58f67b6425c77ef200a commonsense_reasoning/copa.jsonl
a8aff255a64cbc72a85252acf00df25a315686c2 commonsense_reasoning/openbook_qa.jsonl
a9992adfdefde366fe7ccff871f5aa62449a09cf commonsense_reasoning/piqa.jsonl
1f132fbbb12a67ce267b7b92b458175632c265f3 language_understanding/bigbench_language_identification.jsonl
448321079fdc140bd8566b16b24eda9ceacd3501 language_understanding/hellaswag.jsonl
4da02dd53b9e7385871d06ab855471d77b2f7dda language_understanding/lambada_openai.jsonl
762fe030ac6938ecba438c47a04057247c6ab891 language_understanding/winograd_wsc.jsonl
316e87ae4659f0c402b0f00551fdec83ab0a0986 language_understanding/winogrande.jsonl
f42083a58713d00ef4600118cfdf79618c269190 reading_comprehension/boolq.jsonl
028bd4e51326cc43f8394987ae47fbb271aeba9d reading_comprehension/coqa.jsonl
dc733b8f58ec666c53fd946198c434b819a00680 reading_comprehension/squad.jsonl
d663b427ba310d3f877f09a6830198ca7c856189 symbolic_problem_solving/agi_eval_lsat_ar.jsonl
7ecee0f270f3de8b6558da14ae02181f3d950a40 symbolic_problem_solving/bigbench_cs_algorithms.jsonl
27a4ac2b3b18716add92f4ecd62475c4f8d77768 symbolic_problem_solving/bigbench_dyck_languages.jsonl
a982dc4f962725c9dc4abb07d3cc333c99959290 symbolic_problem_solving/bigbench_operators.jsonl
86621f10e7124ed6f3a61fb91493c1256c008f60 symbolic_problem_solving/bigbench_repeat_copy_logic.jsonl
ce66b8dcfb4bac892a404a0dda8b4e8ed0f84b89 world_knowledge/arc_challenge.jsonl
b5fd1bf87a24246a6be67230b721541688f5c349 world_knowledge/arc_easy.jsonl
5e1be72797ba082fd4f6efa42f7d759d2d23339a world_knowledge/bigbench_qa_wikidata.jsonl
2f771918dbc8b68550df204171b14d2648b5d494 world_knowledge/jeopardy_all.jsonl"""


class CoreTask(NamedTuple):
    shots: int
    delimiter: str
    baselines: dict[str, float]  # by the name of the total that they give
    file: str


SUITE = {
    f"core/{label}": CoreTask(int(shots), DELIMITERS[delimiter], {"score": float(old), "score_dclm": float(new)}, file)
    for label, shots, delimiter, old, new, file in map(str.split, _TASKS.splitlines())
}
HASHES = {file: git_id for git_id, file in map(str.split, _FILES.splitlines())}


def is_pinned(file: str, content: bytes) -> bool:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == HASHES[file]


def download(file: str) -> Path:
    path = Path(HF_HOME, "codsworth/core", file)
    if path.exists() and is_pinned(file, path.read_bytes()):
        return path
    try:
        with urlopen(f"{URL}/{file}", timeout=10) as response:
            if not is_pinned(file, content := response.read()):
                raise OSError("what came has another hash than the pinned one")
    except (OSError, HTTPException) as error:
        raise UserError(
            f"CORE's {file} is not on this machine, and GitHub did not provide it ({first_line(error)}). Run "
            "`codsworth fetch eval.tasks=core` on a node with internet, or set eval.data_dir to a copy."
        ) from None
    with replacing(path) as copy:
        copy.write(content)
    return path


def total(summaries: Mapping[str, Json]) -> Json:
    """From those of all 22 tasks."""
    centered: dict[str, list[float]] = {}
    for name, task in SUITE.items():
        for score, chance in task.baselines.items():
            centered.setdefault(score, []).append((100 * summaries[name]["acc"] - chance) / (100 - chance))
    count = sum(summaries[name]["n"] for name in SUITE)
    return {"n": count} | {score: statistics.fmean(each) for score, each in centered.items()}
