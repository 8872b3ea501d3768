"""No token comes twice before its corpus is used up, and none is lost, whatever the stages, branches and ranks."""

import json
import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from codsworth import create_distributed_dataloader
from codsworth.checkpoint import checkpoints
from codsworth.checkpoint.start import continue_data
from codsworth.config.keys import changed
from codsworth.config.schema import Config
from codsworth.config.stages import stages
from codsworth.data.dataset import TrainData, initial_position
from codsworth.data.sampler import Position
from codsworth.data.shuffle import Cursor, DocumentShuffle

PACKINGS = ["packed", "padded", "whole"]


class Numbered:
    """A store whose tokens are their own places, so that a row shows where it came from."""

    has_masks = False
    excluded = ()

    def __init__(self, name, lengths):
        self.path = self.content = name
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        self.split, self.documents, self.tokens = "train", len(lengths), int(self.offsets[-1])

    def lengths(self):
        yield np.diff(self.offsets)

    def spans_of(self, documents):
        return np.stack([self.offsets[documents], self.offsets[1:][documents]], 1)

    def read(self, start, stop):
        return np.arange(start, stop)


def mixture_of(stores):
    return SimpleNamespace(train=stores)


def config_for(stores, packing, seed=0, **train):
    entries = [{"dir": store.path, "name": store.path} for store in stores]
    return changed(Config(seed=seed), data={"mixture": entries, "packing": packing}, train=train, init={"state": "all"})


def random_stages(draw, corpora, steps, contexts):
    found = []
    for step in sorted(draw.sample(steps, draw.randint(1, min(4, len(steps))))):
        weights = [draw.choice([0, 1, 2, 0.7]) for _ in range(corpora - 1)] + [draw.randint(1, 3)]
        changes = {"global_batch": draw.randint(1, 9), "seq_len": draw.choice(contexts), "weights": weights}
        found.append({"from_step": step} | dict(draw.sample(list(changes.items()), draw.randint(1, 3))))
    return found


def saved(position):
    return json.loads(json.dumps(position.to_dict()))


def branch(config, stores, position, seq_len):
    state = {"step": position.step, "parts": {"data": saved(position) | {"seq_len": seq_len}}}
    corpus = mixture_of(stores)
    with patch.object(checkpoints, "peek_state", return_value=state):
        fresh = initial_position(corpus, config, position.step)
        return continue_data(fresh, Path("parent/checkpoints/step"), config, corpus)


def targets_of(store, spans):
    """But for each document's first token, which is a target only where it does not begin a row."""
    return [place for start, stop in spans for place in range(start + 1, stop)]


def assert_epochs_are_whole(store, seen, packing, block):
    if packing == "packed":  # The short last block is left out, as the short last row of any run is.
        epoch = list(range(1, (store.tokens - 1) // block * block + 1))
    else:
        epoch = sorted(set(range(store.tokens)) - set(store.offsets.tolist()))
    for first in range(0, len(seen), len(epoch)):
        one = seen[first : first + len(epoch)]
        assert len(set(one)) == len(one) and set(one) <= set(epoch)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("seed", range(15))
def test_random_stages_and_branches_repeat_nothing_and_lose_nothing(seed, packing, monkeypatch, warned):
    draw = random.Random(seed)
    monkeypatch.setattr("codsworth.data.shuffle.WINDOW", draw.choice([5, 16, 8192]))
    monkeypatch.setattr("codsworth.data.shuffle.LONGEST_RUN", draw.choice([2, 16]))
    everything = [
        Numbered(name, [draw.choice([1, 2, 5, 9, 17, 25, 80]) for _ in range(draw.randint(12, 30))] + [50])
        for name in "abc"
    ]
    contexts, seen, position, seq_len, last = [3, 4, 8, 12, 24], {name: [] for name in "abc"}, None, 0, 0
    for generation in range(3):
        # Each branch has its own choice and order of corpora, and its own stages. The first run names every context.
        stores, done = draw.sample(everything, draw.randint(1, 3)), last
        entries = random_stages(draw, len(stores), range(done + 2, done + 20), contexts)
        if not generation:
            entries += [{"from_step": 38, "seq_len": 24}, {"from_step": 39, "seq_len": 3}]
        shape = {"global_batch": draw.randint(4, 9), "seq_len": draw.choice(contexts)}
        entries += [{"from_step": done + 40, "seq_len": 24}]
        config = config_for(stores, packing, steps=done + 40, stages=entries, **shape)
        samples = TrainData(mixture_of(stores), config, position and branch(config, stores, position, seq_len))
        last = done + draw.randint(10, 40)
        for step in range(done + 1, last + 1):
            own = samples.dataset(step)
            rows, seq_len = own.locate(step), own.stage.seq_len
            assert len(rows) == own.stage.global_batch and all(own.stage.weights[corpus] for corpus, _ in rows)
            sizes = [sum(stop - start for start, stop in spans) - 1 for _, spans in rows]
            assert own.count_targets(step) == sum(sizes) and max(sizes) <= seq_len and min(sizes) > 0
            for corpus, spans in rows:
                seen[stores[corpus].path] += targets_of(stores[corpus], spans)
        position = samples.position(last)
    for store in everything:
        assert_epochs_are_whole(store, seen[store.path], packing, block=24)
    assert any(len(seen[store.path]) > store.tokens for store in everything)
    assert all("is new to this branch" in warning for warning in warned)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("seed", range(4))
def test_a_resume_at_any_step_on_any_ranks_has_the_same_batches(seed, packing, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr("codsworth.data.shuffle.WINDOW", 16)
    stores = [Numbered(name, [draw.randint(2, 40) for _ in range(30)]) for name in "ab"]
    entries = random_stages(draw, 2, range(2, 15), [4, 8, 16])
    config = config_for(stores, packing, steps=14, global_batch=7, seq_len=4, stages=entries)
    whole, position = TrainData(mixture_of(stores), config), None
    for step in range(1, 15):
        resumed, world = TrainData(mixture_of(stores), config), draw.randint(1, 5)
        if position:
            resumed.go_to(Position.from_dict(position))
        own, batch = resumed.dataset(step), {}
        keys = {"global_batch": own.stage.global_batch, "world_size": world, "shuffle": False, "collate_fn": list}
        for rank in range(world):
            share = next(iter(create_distributed_dataloader(own, 2, rank=rank, **keys)))
            batch |= {sample["place"]: sample["labels"].tolist() for samples in share for sample in samples}
        expected = [[x for span in spans for x in range(*span)][1:] for _, spans in whole.dataset(step).locate(step)]
        assert batch == dict(enumerate(expected))
        position = saved(resumed.position(step))
        assert position == saved(whole.position(step))


def test_each_stage_has_its_own_weights_and_all_its_tokens():
    stores = [Numbered(name, [10_000]) for name in "ab"]
    entries = [{"from_step": 4, "weights": [3, 7], "global_batch": 10}, {"from_step": 7, "seq_len": 32}]
    config = config_for(stores, "packed", steps=9, global_batch=6, seq_len=8, stages=entries)
    samples = TrainData(mixture_of(stores), config)
    for stage, expected in zip(stages(config), [(9, 9), (9, 21), (9, 21)], strict=True):
        taken = Counter(corpus for step in stage.steps for corpus, _ in samples.dataset(step).locate(step))
        assert (taken[0], taken[1]) == expected
        assert sum(samples.dataset(step).count_targets(step) for step in stage.steps) == stage.tokens
    tokens = [9 * 8 + 9 * 8 + 9 * 32, 9 * 8 + 21 * 8 + 21 * 32]
    assert [end for _, end in samples.epochs()] == pytest.approx([n / 10_000 for n in tokens], rel=0.01)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"train": {"seq_len": 32}}, "for a sequence length of 8"),
        ({"data": {"packing": "whole"}}, "keep data.packing=packed"),
        ({"seed": 1}, "init.continue_data=true"),
    ],
)
def test_a_branch_that_must_repeat_says_how_much(keys, words, warned):
    stores = [Numbered("a", [100] * 2000)]
    config = config_for(stores, "packed", steps=20, global_batch=500, seq_len=8)
    parent = TrainData(mixture_of(stores), config)
    config = config_for(stores, "packed", keys.get("seed", 0), steps=20, global_batch=200, seq_len=8)
    config = changed(config, **{section: values for section, values in keys.items() if section != "seed"})
    child = TrainData(mixture_of(stores), config, branch(config, stores, parent.position(10), 8))

    def read(samples, steps):
        return {
            x for step in steps for _, spans in samples.dataset(step).locate(step) for x in targets_of(stores[0], spans)
        }

    [warning] = warned
    said = int(warning.split("about ")[1].split()[0].replace(",", ""))
    assert said == pytest.approx(len(read(parent, range(1, 11)) & read(child, range(11, 21))), rel=0.15)
    assert words in warning and "20%" in warning


def test_a_branch_remembers_a_corpus_that_it_leaves_out_and_warns_that_a_new_one_may_overlap(warned):
    web, other = [Numbered("web", [100] * 200)], [Numbered("other", [100] * 300)]
    config = config_for(web, "packed", steps=20, global_batch=5, seq_len=8)
    read = TrainData(mixture_of(web), config).position(10)
    between = branch(changed(config, init={"state": "weights", "continue_data": True}), other, read, 8)
    assert len(warned) == 1 and "up to about 400 tokens" in warned[0]
    back = branch(changed(config, init={"state": "weights", "continue_data": True}), web, between, 8)
    assert back.corpora == read.corpora


@pytest.mark.parametrize("seq_len", [128, 1024, 8192])
def test_whole_packing_cuts_only_long_documents_and_leaves_little_padding(seq_len):
    lengths = np.random.default_rng(0).lognormal(6.4, 1.0, 3000).astype(int) + 2  # a mean of 1,000, as web text has
    store = Numbered("a", lengths)
    [rows] = DocumentShuffle(store, Cursor("a", (0, 0), "whole", 0), seq_len).first_epoch()
    starts, stops = set(store.offsets[:-1].tolist()), set(store.offsets[1:].tolist())
    spans = {span for row in rows for span in row}
    documents = zip(store.offsets[:-1].tolist(), store.offsets[1:].tolist())
    assert all((start, stop) in spans for start, stop in documents if stop - start <= seq_len + 1)
    assert all(start in starts for row in rows for start, _ in row[1:])
    assert all(stop in stops for row in rows for _, stop in row[:-1])
    assert sum(stop - start - 1 for start, stop in spans) == store.tokens - store.documents
    targets = sum(sum(stop - start for start, stop in row) - 1 for row in rows)
    assert targets > 0.99 * len(rows) * seq_len
