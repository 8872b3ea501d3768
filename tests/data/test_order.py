import random

import datasets
import numpy as np
import pytest
import torch
from harness import run

from codsworth import PaddingCollator, TokenStore, create_distributed_dataloader
from codsworth.data.loader import prefetch
from codsworth.data.sampler import Position, Sampler, open_shuffle
from codsworth.data.shuffle import Cursor, cut_blocks, permute
from codsworth.data.store import Store
from codsworth.errors import UserError


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_every_epoch_takes_every_row_once(size):
    first, second = (permute(np.arange(size), size, (3, 0, epoch)).tolist() for epoch in range(2))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 16 or first != second


def test_a_huge_permutation_is_spread_out():
    rows = permute(np.arange(10**12, 10**12 + 2000), 10**13, [0])
    assert np.histogram(rows, 10, (0, 10**13))[0].min() > 150


@pytest.mark.parametrize("seed", range(20))
def test_a_mixture_stays_within_one_sample_of_its_weights(seed, store):
    draw = random.Random(seed)
    weights = [draw.randint(1, 99) / 100 for _ in range(draw.randint(2, 7))]
    weights.insert(draw.randint(0, 2), 0)
    cursors = (Cursor("", (0, 0), "packed", 8),) * len(weights)
    sampler = Sampler([open_shuffle(Store(store), one, 8) for one in cursors], Position(0, 0, cursors), weights, 8)
    chosen = np.array([corpus for corpus, _ in sampler.locate(range(1500))])
    for corpus, weight in enumerate(weights):
        assert abs(np.cumsum(chosen == corpus) - np.arange(1, 1501) * weight / sum(weights)).max() < 1


@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize("world", [1, 3, 7, 13])
def test_the_ranks_shares_make_up_the_global_batch(world, bitwise):
    keys = {"global_batch": 14, "same_micro_batches": bitwise, "world_size": world}
    loaders = [create_distributed_dataloader(range(30), 3, rank=rank, **keys) for rank in range(world)]
    steps = [[rows.tolist() for share in shares for rows in share] for shares in zip(*loaders, strict=True)]
    order = permute(np.arange(30), 30, (0, 0)).tolist()
    for step, micro_batches in enumerate(steps):
        batch = order[14 * step : 14 * step + 14]
        assert sorted(row for rows in micro_batches for row in rows) == sorted(batch) and len(steps) == 3
        assert max(map(len, micro_batches)) <= 3
        assert not bitwise or sorted(micro_batches) == sorted(batch[n : n + 3] for n in range(0, len(batch), 3))


def test_padded_rows_cover_each_documents_targets_once(store):
    opened = Store(store)
    rows = cut_blocks(opened, 32, "padded")
    targets = [index for row in range(len(rows)) for index in range(rows.span(row)[0] + 1, rows.span(row)[1])]
    assert targets == sorted(set(range(opened.tokens)) - set(opened.offsets.tolist()))


def test_the_collator_masks_by_length_and_not_by_value():
    batch = PaddingCollator(0, pad_to_multiple_of=4)(
        [{"input_ids": [0, 5, 0]}, {"input_ids": torch.tensor([7]), "labels": [9]}]
    )
    assert batch["input_ids"].tolist() == [[0, 5, 0, 0], [7, 0, 0, 0]]
    assert batch["labels"].tolist() == [[0, 5, 0, -100], [9, -100, -100, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]


def test_the_collator_keeps_the_fields_that_it_is_told_to():
    rows = [{"input_ids": [1] * n, "weights": [0.5] * n, "id": n, "name": "x" * n, "other": 0} for n in (2, 1)]
    batch = PaddingCollator(0, keep=["weights", "id", "name"])(rows)
    assert batch["weights"].tolist() == [[0.5, 0.5], [0.5, 0]] and batch["id"].tolist() == [2, 1]
    assert batch["name"] == ["xx", "x"] and "other" not in batch
    with pytest.raises(ValueError, match="no field 'size'"):
        PaddingCollator(0, keep=["size"])(rows)


def test_a_workers_refusal_arrives_without_its_traceback():
    def refuse(rows):
        raise UserError("The store is damaged.")

    loader = create_distributed_dataloader(range(4), global_batch=2, collate_fn=refuse, num_workers=1)
    with pytest.raises(UserError, match=r"^The store is damaged\.$"):
        next(prefetch(loader))


def test_a_store_goes_straight_into_the_loader_and_collator(store):
    documents = TokenStore(store, "val")
    batches = create_distributed_dataloader(documents, 4, collate_fn=PaddingCollator(0), num_workers=1)
    rows = [ids[mask.bool()].tolist() for b in batches for ids, mask in zip(b["input_ids"], b["attention_mask"])]
    assert sorted(rows) == sorted(document.tolist() for document in documents)


@pytest.mark.parametrize(
    ("size", "batch", "world"), [(20, 3, 2), (13, 4, 3), (7, 2, 3), (12, 4, 3), (5, 1, 2), (1, 4, 3)]
)
def test_a_loader_gives_each_sample_once_and_marks_filler(size, batch, world):
    for fill in (False, True):
        loaders = [
            create_distributed_dataloader(range(size), batch, rank=rank, world_size=world, fill=fill)
            for rank in range(world)
        ]
        seen = [[(rows.tolist(), loader.is_filler) for rows in loader] for loader in loaders]
        assert sorted(x for own in seen for rows, filler in own if not filler for x in rows) == list(range(size))
        assert list(map(len, seen)) == list(map(len, loaders))
        assert len(set(map(len, seen))) == 1 or (not fill and (batch == 1 or size < world))
        assert all(len(rows) <= batch for own in seen for rows, _ in own)


class Noisy:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return torch.tensor([index, np.random.randint(10**6), torch.randint(10**6, ())])


@pytest.mark.parametrize("stop", [2, 4, 5])
def test_a_loader_reshuffles_and_resumes_with_its_workers_seeded(stop):
    def batches(loader):
        return (rows.tolist() for _ in range(9) for rows in loader)

    whole, first, second = (create_distributed_dataloader(Noisy(), 3, num_workers=n) for n in (1, 2, 1))
    next(iter(first))  # a look at one batch changes nothing
    expected, stream = list(batches(whole)), batches(first)
    seen = [next(stream) for _ in range(stop)]
    second.load_state_dict(first.state_dict())
    assert (seen + list(batches(second)))[:12] == expected[:12] and expected[:4] != expected[4:8]


def test_a_loop_written_for_distributed_sampler_gets_the_same_epochs():
    plain, told = (create_distributed_dataloader(range(20), 4) for _ in range(2))
    epochs = [[rows.tolist() for rows in plain] for _ in range(3)]
    for epoch in (2, 0, 1):
        told.sampler.set_epoch(epoch)
        assert [rows.tolist() for rows in told] == epochs[epoch] != epochs[epoch - 1]


def test_a_loader_finds_its_rank_and_takes_a_hub_dataset():
    rows = datasets.Dataset.from_dict({"input_ids": [[n] * (n + 1) for n in range(9)]})

    def first_ids():
        loader = create_distributed_dataloader(rows, 2, shuffle=False, drop_last=True, collate_fn=PaddingCollator(0))
        return [batch["input_ids"][:, 0].tolist() for batch in loader]

    assert run(first_ids, ranks=2).ok().values == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
