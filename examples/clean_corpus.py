"""Gopher's quality filter and MinHash deduplication, by datatrove, from a folder of JSON Lines to OUTPUT/clean.

Usage: python examples/clean_corpus.py FOLDER OUTPUT [SLURM_PARTITION]
"""

import os
import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor, SlurmPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig


def main(folder: str, output: str, partition: str | None = None) -> None:
    work = os.path.abspath(output)
    files = len(list(Path(folder).glob("*.jsonl*")))  # One task reads each.
    # Documents with about 75% of their 5-grams in common are duplicates. The default hash fails with xxhash 4.
    config = minhash.MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))
    read = JsonlReader(os.path.abspath(folder), glob_pattern="*.jsonl*", recursive=False)
    drop = [minhash.MinhashDedupFilter(f"{work}/duplicates"), GopherQualityFilter()]
    stages = [
        (files, [read, minhash.MinhashDedupSignature(f"{work}/signatures", config)]),
        (config.num_buckets, [minhash.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets", config=config)]),
        (1, [minhash.MinhashDedupCluster(f"{work}/buckets", f"{work}/duplicates", config)]),
        (files, [read, *drop, JsonlWriter(f"{work}/clean")]),
    ]
    last = None
    for number, (tasks, pipeline) in enumerate(stages):
        common = {"tasks": tasks, "depends": last, "logging_dir": f"{work}/logs/{number}"}
        if partition:
            last = SlurmPipelineExecutor(pipeline, partition=partition, time="4:00:00", qos="", **common)
        else:
            last = LocalPipelineExecutor(pipeline, workers=min(tasks, os.cpu_count() or 1), **common)
    assert last
    last.run()
    if partition:
        print(last.job_id)


if __name__ == "__main__":
    main(*sys.argv[1:])
