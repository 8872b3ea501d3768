"""Sharding beside DDP, on CPU ranks: state and peak memory on a rank, the bytes that it sends, and the step's time.

Bytes are what the kernel saw the process write during the timed steps, so they include all that the backend adds.
"""

import json
import statistics
import sys
from pathlib import Path

import psutil

from bench.common import bench, ratio, scratch, torchrun

SHAPE = ["model=124m", "model.vocab_size=8192", "model.tied=false", "train.seq_len=64", "train.global_batch=8"]
SHAPE += ["train.micro_batch=2", "train.precision=fp32", "train.compile=false", "train.threads=1"]
MIB = 2**20


def counting_rank() -> None:
    """`codsworth bench`, which also leaves the state and the traffic of each step in RANK.json."""
    from codsworth.cli import main
    from codsworth.model.shards import local
    from codsworth.training.trainer import Trainer

    step, sent = Trainer.train_step, []

    def counted(trainer: Trainer, *arguments: object) -> object:
        before = psutil.Process().io_counters().write_chars
        result = step(trainer, *arguments)
        sent.append(psutil.Process().io_counters().write_chars - before)
        held = [tensor for weight in trainer.model.parameters for tensor in (weight, weight.grad)]
        held += [x for one in trainer.optimizer.optimizers for state in one.state.values() for x in state.values()]
        figures = {"sent": statistics.median(sent), "state": sum(local(tensor).nbytes for tensor in held)}
        parts = trainer.plans.at(1).footprint.state(trainer.plans.shard)
        figures["predicted_state"] = parts["weights"] + parts["gradients"] + parts["optimizer state"]
        Path(f"{trainer.world.rank}.json").write_text(json.dumps(figures))
        return result

    Trainer.train_step = counted
    main(sys.argv[1:])


def measured(optim: str, ranks: int, shard: object) -> dict:
    launcher = [*torchrun(ranks), "-m", "bench.sharding"]
    figures = bench(*SHAPE, f"optim={optim}", f"train.shard={shard}", launcher=launcher)
    by_rank = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(ranks)]
    figures["predicted_state"] = by_rank[0]["predicted_state"]
    return figures | {"state": max(r["state"] for r in by_rank), "sent": statistics.mean(r["sent"] for r in by_rank)}


if __name__ == "__main__" and sys.argv[1:2] == ["bench"]:
    counting_rank()
elif __name__ == "__main__":
    with scratch():
        print("optimizer, ranks, shard: MiB of state, of peak, each with predicted / it; sent, / theory; step / DDP's")
        for optim, ranks, shards in [("adamw", 2, [2]), ("adamw", 3, [3]), ("adamw", 4, [4, 2]), ("muon", 4, [4, 2])]:
            ddp = measured(optim, ranks, "false")
            for shard, one in [(1, ddp), *((shard, measured(optim, ranks, shard)) for shard in shards)]:
                print(
                    f"{optim}, {ranks}, {shard}: {one['state'] / MIB:.0f}, "
                    f"{one['predicted_state'] / one['state']:.2f}; "
                    f"{one['peak_bytes'] / MIB:.0f}, {one['predicted_bytes'] / one['peak_bytes']:.2f}; "
                    f"{one['sent'] / MIB:.0f}, {one['sent'] / one['traffic_bytes']:.3f}; "
                    f"{ratio(one['step_seconds'], ddp['step_seconds'])}",
                    flush=True,
                )
