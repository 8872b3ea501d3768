"""What ranks cost: two against two independent runs, and bitwise mode against the ordinary one."""

from concurrent.futures import ThreadPoolExecutor

from bench.common import bench, ratio, scratch, torchrun
from bench.steps import compare

SHAPE = ["model=30m", "model.vocab_size=50304", "train.seq_len=512", "train.precision=fp32", "train.compile=false"]


def speed(rows: int, **launcher: list[str]) -> float:
    return bench(*SHAPE, "train.threads=1", f"train.global_batch={rows}", "bench.steps=1", **launcher)["tokens_per_s"]


if __name__ == "__main__":
    with scratch(), ThreadPoolExecutor(2) as side_by_side:
        together, apart = [], []
        for _ in range(3):
            together.append(speed(8, launcher=[*torchrun(2), "-m", "codsworth"]))
            apart.append(sum(side_by_side.map(speed, (4, 4))))
        print(f"Two ranks / two independent runs: {ratio(together, apart)}")
        same = [*SHAPE, "train.threads=2", "train.global_batch=8", "train.micro_batch=2"]
        compare(same, {"speed in bitwise mode": ["train.bitwise=true"]}, 3)
