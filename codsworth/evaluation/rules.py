"""Which tokens of an item are scored, and when it is right: by lm-eval's rules, or by nanochat's."""

import math
import os
from typing import NamedTuple

import numpy as np

from codsworth.data.tokenizer import Tokenizer
from codsworth.evaluation.items import Item
from codsworth.files import Json


class Choice(NamedTuple):
    ids: tuple[int, ...]  # of the whole text
    scored: int  # how many of the last ones count


def encode(item: Item, context: str, texts: list[str], tokenizer: Tokenizer) -> list[Choice]:
    """Context and choice are tokenized together and then split, so that a space goes with the word after it."""
    before, *wholes = tokenizer.encode_prompts([context, *texts])
    if not item.form:
        return [Choice((*(before or [tokenizer.end_id]), *(own := ids[len(before) :])), len(own)) for ids in wholes]

    first = [tokenizer.end_id] if tokenizer.start_id is None else []  # nanochat always begins with a token.
    sequences = [(*first, *ids) for ids in wholes]
    if item.form == "schema":  # What all end with is scored.
        suffix = common_length([ids[:0:-1] for ids in sequences])
        return [Choice(ids, suffix) for ids in sequences]
    start = len(first) + len(before) if item.form == "completion" else common_length(sequences)
    return [Choice(ids, max(0, len(ids) - start)) for ids in sequences]


def common_length(sequences: list[tuple[int, ...]]) -> int:
    return len(os.path.commonprefix(sequences))  # noqa: RUF071


def judge(item: Item, choices: list[Choice], log_likelihoods: list[float], is_greedy: bool) -> Json:
    """A line of eval.items. `is_greedy` says whether each token of the first choice was the top prediction."""
    result = {"line": item.line, "log_likelihoods": log_likelihoods, "tokens": [one.scored for one in choices]}
    if item.answer is None:
        return result | {"acc": int(is_greedy)}
    if item.form:  # The lowest mean loss wins. As in nanochat, a choice with no token of its own wins only if first.
        losses = [-total / one.scored if one.scored else math.nan for total, one in zip(log_likelihoods, choices)]
        chosen = losses.index(min(losses))
    else:
        chosen = int(np.argmax(log_likelihoods))
        per_character = [x / len(text) if text else -math.inf for x, text in zip(log_likelihoods, item.choices)]
        result["acc_norm"] = int(np.argmax(per_character) == item.answer)
    return result | {"answer": item.answer, "chosen": chosen, "acc": int(chosen == item.answer)}


def summarize(results: list[Json], with_perplexity: bool) -> Json:
    summary: Json = {"n": len(results)}
    for name in ("acc", "acc_norm") if results else ():
        if name in results[0]:
            accuracy = float(np.mean([result[name] for result in results]))
            stderr = math.sqrt(accuracy * (1 - accuracy) / max(len(results) - 1, 1))
            summary |= {name: accuracy, f"{name}_stderr": stderr}
    if with_perplexity and results:
        summary["perplexity"] = math.exp(min(700, -np.mean([result["log_likelihoods"][0] for result in results])))
    return summary
