"""What a probe tells the tuner, and the rule by which the tuner chooses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from codsworth.config.validation import format_size
from codsworth.errors import UserError
from codsworth.tuning.memory import Budget
from codsworth.tuning.plan import Plan


@dataclass(frozen=True)
class Estimate:
    """One rank's."""

    needs: dict[Plan, dict[str, int]]  # every possible plan, fastest first, with its bytes by part
    budget: Budget
    remedies: str  # what to try if nothing fits
    saved: Plan | None = None  # an earlier launch's plan that still fits, which keeps a resume exact

    def total(self, plan: Plan) -> int:
        return sum(self.needs[plan].values())

    def fits(self, plan: Plan) -> bool:
        return plan == self.saved or (plan in self.needs and self.total(plan) <= self.budget.room)


@runtime_checkable
class Workload(Protocol):
    def estimates(self, world_size: int, read_budget: Callable[[], Budget]) -> Iterator[Estimate]:
        """From ever larger probes. The next is asked for only if some plan fits by the last."""


@dataclass(frozen=True)
class Choice:
    plan: Plan
    tightest: Estimate  # that of the rank with the least room

    def reason(self) -> str:
        plans = list(self.tightest.needs)
        if self.plan == self.tightest.saved:
            return "it is the saved plan, which keeps a resume exact"
        if self.plan == plans[0]:
            return "it is the fastest that the config allows, and it fits"
        faster = plans[plans.index(self.plan) - 1]
        return f"the next faster one would need {format_size(self.tightest.total(faster))}"


def choose(estimates: Sequence[Estimate]) -> Choice:
    """The first plan that fits on every rank, or an error that says what would help."""
    tightest = min(estimates, key=lambda estimate: estimate.budget.room - min(map(estimate.total, estimate.needs)))
    for plan in filter(None, [tightest.saved, *tightest.needs]):
        if all(estimate.fits(plan) for estimate in estimates):
            return Choice(plan, tightest)
    smallest = min(tightest.needs, key=tightest.total)
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in tightest.needs[smallest].items())
    raise UserError(
        f"Nothing fits. The smallest plan needs {format_size(tightest.total(smallest))} on each rank ({parts}), and "
        f"{tightest.budget.limit} leaves {format_size(max(tightest.budget.room, 0))}. "
        f"Try {tightest.remedies}, a smaller model or more memory."
    )
