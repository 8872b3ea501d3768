"""A user's program that calls every public name. Each release's archive holds a copy, with what it wrote then."""

import json
from pathlib import Path

import torch

import codsworth

results = {}
shape = {"layers": 1, "width": 8, "heads": 2, "kv_heads": 2, "head_dim": 4, "ffn": 16}
folder = codsworth.train(
    {
        "model": shape,
        "data": {"source": "stories.jsonl", "tokenizer": "bytes", "dir": "store"},
        "train": {"steps": 4, "seq_len": 16, "global_batch": 4, "precision": "fp32"},
        "schedule": {"warmup": 1},
    }
)
records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
results["folder"], results["hashes"] = str(folder), [record["batch_hash"] for record in records]

store = codsworth.TokenStore("store", split="train")
results["store"] = [len(store), store.fingerprint, store[-1].tolist(), len(store[2:5])]

rows = [{"input_ids": document[: 5 + index % 7], "ignored": index} for index, document in enumerate(store)]
collator = codsworth.PaddingCollator(0, -100, 4)
results["batches"] = []
for rank in range(3):
    loader = codsworth.create_distributed_dataloader(rows, 4, seed=5, collate_fn=collator, rank=rank, world_size=3)
    loader.load_state_dict({"epoch": 1, "batches": 1})
    for batch in [*loader, *loader]:
        results["batches"].append({name: tensor.tolist() for name, tensor in batch.items()})
    results["batches"].append([len(loader), loader.state_dict(), loader.is_filler])

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(257, 8), torch.nn.Linear(8, 257))
optimizer = torch.optim.SGD(model.parameters(), 0.5)


def loss_of(ids, labels):
    return torch.nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), labels[:, 1:].flatten())


with codsworth.connect(device="cpu") as world:
    size = codsworth.tune_batch_size(
        model, lambda count: loss_of(*torch.zeros(2, count, 12, dtype=torch.long)), 6, optimizer=optimizer
    )
    micro_batch, accumulation = size
    results["size"] = [list(size), size.micro_batch, size.accumulation, size == (6, 1)]
    results["losses"] = [record["loss"] for record in records]
    for batch in codsworth.create_distributed_dataloader(rows, micro_batch, collate_fn=collator):
        loss = loss_of(batch["input_ids"], batch["labels"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results["losses"].append(loss.item())
    (squares,) = world.dispatch(lambda _, item: item**2, [("squares", range(4)), world.STOP])
    with world.idle():
        world.progress()
        world.barrier()
    results["world"] = [
        [world.rank, world.world_size, world.local_rank, world.node_rank, world.is_main, world.backend],
        [str(world.device), world.roster[0].device, world.split_roles().name, list(world.reserve_ports(data=1))],
        [world.broadcast("a"), world.gather(1), world.sum([2, 3]), world.on_main(lambda: 4)],
        [squares.id, squares.status, squares.value, squares.error],
    ]
Path("results.json").write_text(json.dumps(results))
