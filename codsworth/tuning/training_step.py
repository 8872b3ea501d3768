"""Our own step as the tuner's workload. Its parts are known, so one row's forward pass tells what any plan needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from codsworth.config.schema import Config
from codsworth.model.interface import stream_width
from codsworth.model.kernels import short_context
from codsworth.model.loss import ModelWithLoss
from codsworth.model.mode import ComputeMode
from codsworth.tuning import memory
from codsworth.tuning.estimate import Estimate
from codsworth.tuning.memory import MIB, Budget
from codsworth.tuning.plan import BITWISE_SLICE, Footprint, OptimizerMemory, Plan, Sharded, candidates, memory_by_part
from codsworth.tuning.probe import Activations, count_activations
from codsworth.tuning.sharding import Groups, Weights, traffic

TUNED_KEYS = ("micro_batch", "activation_checkpointing", "loss_chunk")
# Resident memory that parts of torch take when they are first used, after the budget was read.
COMPILER, LIBRARIES = 256 * MIB, 160 * MIB
WORKING_SHARE = 0.4  # of what an eager block keeps: the gradients in flight during its own backward pass


@dataclass
class TrainingStep:
    objective: ModelWithLoss
    vocab_size: int
    optimizer: OptimizerMemory
    mode: ComputeMode
    config: Config
    groups: Groups = Groups()
    saved: Plan | None = None  # the plan of an earlier launch on the same hardware
    footprint: Footprint = field(init=False)  # by the latest probe

    def estimates(self, world_size: int, read_budget: Callable[[], Budget]) -> Iterator[Estimate]:
        train = self.config.train
        # A short row first: if that shows that nothing fits, a full one might cross the limit.
        short = 2 * short_context(self.mode.dtype)  # long enough for the same attention kernel as a full row
        for length in sorted({min(short, train.seq_len), train.seq_len}):
            self.footprint = self.measure(length, world_size)
            yield self.estimate(world_size, read_budget())

    def estimate(self, world_size: int, free: Budget) -> Estimate:
        """`free` is what is left beside the weights, which exist already."""
        train, room = self.config.train, free.room + self.held_bytes
        if self.saved and self.saved.shard not in self.groups.sizes:  # The ranks lie otherwise on the nodes now.
            self.saved = None
        plans = [*candidates(self.footprint, train, world_size), *filter(None, [self.saved])]
        needs = {plan: memory_by_part(self.footprint, plan, train.seq_len) for plan in plans}
        # Against the unrounded room and half the headroom, so that a reading which wobbles changes no plan.
        still_fits = self.saved and sum(needs[self.saved].values()) <= room + memory.CPU_HEADROOM // 2
        remedies = [f"train.{key}=auto" for key in (*TUNED_KEYS, "shard") if getattr(train, key) != "auto"]
        remedies += ["train.micro_batch=1"] * train.bitwise + ["a shorter train.seq_len"]
        remedies += ["more ranks to shard over"] * (not train.bitwise and bool(self.footprint.layers))
        budget = Budget(memory.rounded(room), free.limit)
        return Estimate(needs, budget, ", ".join(remedies), self.saved if still_fits else None)

    @property
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.objective.parameters())

    @property
    def held_bytes(self) -> int:
        """What the weights take now. Those of a stand-in share their memory."""
        storages = [parameter.untyped_storage() for parameter in self.objective.parameters()]
        return sum({storage._cdata: storage.nbytes() for storage in storages}.values())

    def measure(self, length: int, world_size: int) -> Footprint:
        """Probe a row of `length` tokens, and scale that to the context."""
        model, train, mode, chunked = self.objective.model, self.config.train, self.mode, self.objective.chunked
        on_cpu, half, weights = not mode.gpu, mode.precision != "fp32", self.weight_bytes
        blocks = model.get_blocks()
        # An estimate for a GPU, made on CPU tensors, takes no mask to exist.
        masked = self.config.data.mask_documents and mode.gpu == (mode.device.type != "cpu")
        kept = count_activations(self.objective, mode, length, masked)

        # In half precision some of what is kept is copies of weights, which a single token shows, and no row adds to.
        constant = Activations(0, 0, 0)
        if half and length > 1:
            constant = count_activations(self.objective, replace(mode, compiled=False), 1, masked=False)

        def for_a_row(size: int, constant_size: int) -> int:
            return max(size - constant_size, 0) * train.seq_len // (length - bool(constant_size))

        head = self.vocab_size * stream_width(model) * 4
        copies = 1 + self.config.log.layer_norms + bool(train.average)
        fixed = {
            "weights": weights * copies + constant.blocks + constant.outside,
            "gradients": weights * (3 if train.bitwise else 1) + (weights // 2 if train.reduce_dtype == "bf16" else 0),
            "optimizer state": self.optimizer.own_state,
        }
        if on_cpu and (mode.compiled or half or world_size > 1):
            fixed["libraries"] = COMPILER if mode.compiled else LIBRARIES
        sparse_embedding = on_cpu and (train.bitwise or world_size == 1)
        passing = [
            0 if sparse_embedding and chunked else 2 * head,  # the embedding's gradient
            weights * (world_size > 1),  # DDP makes its buckets anew in the first step.
            min(2 * weights, 8 * BITWISE_SLICE["cpu" if on_cpu else "cuda"]) * train.bitwise,
            self.optimizer.scratch,
            (self.optimizer.whole_state - self.optimizer.own_state) * on_cpu,  # A save gathers it on rank 0.
        ]
        input_row = train.seq_len * stream_width(model) * 4
        layers, sizes = max(len(blocks), 1), self._sizes()
        sharded = {
            size: self._sharded(sizes, size, world_size, fixed, copies) for size in self.groups.sizes if size > 1
        }
        return Footprint(
            device="cpu" if on_cpu else "cuda",
            layers=len(blocks),
            fixed=fixed,
            whole_state=weights * (1 + bool(train.average)) + self.optimizer.whole_state,
            block_row=for_a_row(kept.blocks, constant.blocks) // layers,
            working_row=int(WORKING_SHARE * for_a_row(kept.eager_blocks, constant.blocks)) // layers,
            input_row=input_row,
            outer_row=for_a_row(kept.outside, constant.outside) + 2 * input_row,
            logit_token=self.vocab_size * (16 if not chunked else 8 if half and mode.gpu else 4),
            head=head * (2 if half else not chunked),
            after_backward=max(passing),
            chunked=chunked,
            groups=self.groups,
            sharded=sharded,
        )

    def traffic(self, plan: Plan, world_size: int) -> int:
        """Bytes that a rank sends in a step. Bitwise mode's gradients are 64-bit integers."""
        sizes = replace(self._sizes(), reduced=2) if self.config.train.bitwise else self._sizes()
        return traffic(sizes, plan.shard, plan.accumulation, world_size)

    def _sizes(self) -> Weights:
        blocks = [sum(weight.nbytes for weight in block.parameters()) for block in self.objective.model.get_blocks()]
        return Weights(
            whole=self.weight_bytes,
            block=max(blocks, default=0),
            outer=self.weight_bytes - sum(blocks),
            muon=self.optimizer.muon,
            muon_stack=self.optimizer.muon_stack,
            gathered=self.mode.dtype.itemsize / 4,
            reduced=0.5 if self.config.train.reduce_dtype == "bf16" else 1,
            updates=0.5 if self.mode.precision == "bf16" else 1,
        )

    def _sharded(
        self, weights: Weights, ranks: int, world_size: int, under_ddp: dict[str, int], copies: int
    ) -> Sharded:
        over_gloo = not self.mode.gpu  # It copies what it gathers and what it scatters once more.
        block, sent = weights.block * weights.gathered, weights.block * weights.reduced
        fixed = under_ddp | {
            "weights": weights.whole * copies // ranks,
            "gradients": weights.whole // ranks,
            "optimizer state": self.optimizer.whole_state // ranks,
        }
        # Two rounds are under way, each with a stack's worth going to every replica and as much coming back.
        muon_scratch = weights.muon_stack * (8 + 4 * (world_size // ranks) * weights.updates)
        saved_at_once = 3 * max(weights.block, weights.outer) if over_gloo else weights.outer
        return Sharded(
            fixed,
            gathered=int(2 * weights.outer + 2 * block),  # the block at work, and the next
            in_flight=int(block + sent * (2 + over_gloo)),
            after_backward=int(weights.outer * weights.reduced + sent),
            between_steps=int(max(muon_scratch or self.optimizer.scratch / ranks, saved_at_once)),
        )
