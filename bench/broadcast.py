"""A 32 MiB object to two ranks, against torch.distributed.broadcast_object_list."""

import os
import sys
import time

import torch.distributed as dist

from bench.common import measure, ratio, scratch, torchrun
from codsworth import connect

if __name__ == "__main__" and not sys.argv[1:]:
    with scratch():
        print(measure(*torchrun(2), "-m", "bench.broadcast", "rank").output.splitlines()[-1])
elif __name__ == "__main__":
    payload, times = os.urandom(32 << 20), ([], [])
    with connect(device="cpu") as world:
        for _ in range(15):
            for taken, send in zip(times, (world.broadcast, lambda value: dist.broadcast_object_list([value]))):
                world.barrier()
                began = time.perf_counter()
                send(payload if world.is_main else None)
                world.barrier()
                taken.append(time.perf_counter() - began)
        if world.is_main:
            print(f"Our time / broadcast_object_list's: {ratio(*times)}")
