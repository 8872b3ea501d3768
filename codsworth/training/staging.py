"""Going from one stage to the next: the model's context, the memory plan, and a loader of the stage's shape."""

from collections.abc import Generator

import torch

from codsworth.config.schema import Config
from codsworth.config.stages import Stage, stages
from codsworth.data.batches import Batch, RowCollator, read_ahead, worker_options
from codsworth.data.loader import DistributedLoader, MapDataset, create_distributed_dataloader
from codsworth.data.samples import Samples
from codsworth.distributed.world import World
from codsworth.model.context import set_context
from codsworth.model.creation import LoadedModel
from codsworth.model.loss import ModelWithLoss
from codsworth.training.parallel import follow_plan
from codsworth.tuning.saved_plan import Tuned
from codsworth.tuning.stages import TunedRun


class Staging:
    """Keeps a parallelized model in the stage that it is told to."""

    def __init__(self, config: Config, loaded: LoadedModel, objective: ModelWithLoss, tuned: TunedRun) -> None:
        self._all, self._loaded, self._objective, self.tuned = stages(config), loaded, objective, tuned
        self.stage = next(iter(tuned.stages))
        self.enter(self.stage)

    def enter(self, stage: Stage) -> None:
        if stage.shape != self.stage.shape:
            torch.cuda.empty_cache()  # Its blocks have the sizes of the last stage's tensors.
            if self.tuned.mode.compiled:
                torch.compiler.reset()  # A function may have only a few graphs, and after those runs eagerly.
        self.stage = stage
        follow_plan(self._objective, self.tuned.stages[stage].plan)
        context = max(one.seq_len for one in self._all if one.steps.start <= stage.steps.start)
        # With one base throughout, the model was built with the one that the run's conventions give it.
        base_changes = len({one.rope_theta for one in self._all}) > 1
        set_context(self._loaded, context, stage.rope_theta if base_changes else self._loaded.config.rope_theta)


def batches_of(
    steps: range, samples: Samples, end_id: int, config: Config, tuned: TunedRun, world: World
) -> Generator[Batch, None, None]:
    """A batch for each step. Closing it ends the processes that read ahead."""
    for stage, its_tuned in tuned.stages.items():
        if own_steps := stage.among(steps):
            own = samples.at(own_steps.start)
            loader = make_loader(config, own, end_id, stage, its_tuned, world)
            loader.load_state_dict({"epoch": 0, "batches": own.steps.index(own_steps.start)})
            with read_ahead(loader, own_steps, own.targets) as batches:
                yield from batches


def make_loader(
    config: Config, samples: MapDataset, end_id: int, stage: Stage, tuned: Tuned, world: World
) -> DistributedLoader:
    """For each step, this rank's share of the global batch, as micro-batches of the tuned size."""
    collator = RowCollator(end_id, config.data.mask_documents)
    if tuned.mode.compiled:
        collator = collator.in_fixed_shapes(tuned.plan.micro_batch, stage.seq_len)
    return create_distributed_dataloader(
        samples,
        tuned.plan.micro_batch,
        global_batch=stage.global_batch,
        same_micro_batches=config.train.bitwise,
        shuffle=False,  # The samples come shuffled.
        collate_fn=collator,
        rank=world.rank,
        world_size=world.world_size,
        **worker_options(config.data, world.device),
    )
