# SHIM: use codsworth.data.dataset
import math
from contextlib import closing, contextmanager

from codsworth.data.dataset import Batch, Collator, MicroBatch  # noqa: F401
from codsworth.data.loader import prefetch


class RowCollator(Collator):
    def in_fixed_shapes(self, rows, seq_len, widths=4):
        return Collator(self.end_id, self.mask_documents, seq_len // math.gcd(seq_len, widths), rows)


def worker_options(data, device):
    cuda = device.type == "cuda"
    workers = (2 if cuda else 0) if data.num_workers == "auto" else data.num_workers
    return {"num_workers": workers, "prefetch_factor": data.prefetch_factor, "pin_memory": cuda and data.pin_memory}


@contextmanager
def read_ahead(loader, steps, targets):
    with closing(prefetch(loader)) as stream:
        yield (Batch(micro_batches, targets(step)) for step, micro_batches in zip(steps, stream))
