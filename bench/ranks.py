"""What ranks cost: two against two independent runs, and bitwise mode against the ordinary one."""

import statistics
from concurrent.futures import ThreadPoolExecutor

from bench.common import CODSWORTH, measure, ratio, scratch, speed, spread, torchrun, train

SHAPE = ["model=30m", "model.vocab_size=50304", "train.seq_len=512", "train.precision=fp32", "train.compile=false"]

if __name__ == "__main__":
    with scratch(), ThreadPoolExecutor(2) as side_by_side:
        measure(*CODSWORTH, "prepare", "data.dir=store", "data.tokenizer=bytes")
        together, apart, waits, exact, ordinary = [], [], [], [], []
        for _ in range(3):
            records = train(2, *SHAPE, "train.threads=1", "train.global_batch=8", launcher=torchrun(2))[0]
            together.append(speed(records))
            waits.append(
                100 * statistics.fmean(r["data_s"] / (r["data_s"] + r["compute_s"] + r["optimizer_s"]) for r in records)
            )
            apart.append(
                sum(
                    side_by_side.map(
                        lambda _: speed(train(2, *SHAPE, "train.threads=1", "train.global_batch=4")[0]), "ab"
                    )
                )
            )
            same = [*SHAPE, "train.threads=2", "train.global_batch=8", "train.micro_batch=2"]
            exact.append(1 / speed(train(2, *same, "train.bitwise=true")[0]))
            ordinary.append(1 / speed(train(2, *same)[0]))
        print(
            f"Two ranks / two independent runs: {ratio(together, apart)}; waiting for data: "
            f"{spread(waits, '.3f')}% of a step"
        )
        print(f"Step time, bitwise / ordinary: {ratio(exact, ordinary)}")
