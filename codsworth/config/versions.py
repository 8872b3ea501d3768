"""Recipe versions: how the defaults improve without harming anyone's run.

The schema and the files under conf/ hold v1's values for good. A later version is a table of those that it changes.
Once a version is released, its table is as fixed as they are, because run folders are named by the values.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from codsworth.config.keys import KEYS

Values = Mapping[str, object]  # by dotted key


@dataclass(frozen=True)
class Version:
    """Whatever the user types, or says in a file of their own, wins over all of these."""

    defaults: Values = field(default_factory=dict)  # over the schema's, and under groups and experiments
    experiments: Mapping[str, Values] = field(default_factory=dict)  # over that file of conf/experiment/
    tuned_by_hand: tuple[str, ...] = ()  # experiments that do not take `defaults`


VERSIONS = {
    "v1": Version(),
    "v2": Version(
        defaults={
            "model.init": "primed",
            "optim.momentum": "auto",
            "optim.momentum_warmup": 100,
            "optim.balance": True,
            "optim.by_head": True,
            "optim.beta2": 0.98,
            "optim.eps": 1e-10,
            "optim.weight_decay": "auto",
            "schedule.decay": 0.8,
        },
        experiments={name: {"optim.momentum_warmup": 300} for name in ("124m", "124m-chat", "350m")},
        tuned_by_hand=("shakespeare",),
    ),
}
FIRST, *_, LATEST = VERSIONS


def default_of(key: str, version: str = LATEST) -> object:
    """What a run from scratch with Muon gets."""
    return VERSIONS[version].defaults.get(key, KEYS[key].default)


def changes(version: str, values: Values, experiments: Collection[str] = (), groups: Collection[str] = ()) -> Version:
    """Those parts of a version that bear on a run, as `defaults` and `experiments`. Fine-tuning takes none.

    `values` is what has been said of the run, and `experiments` names those that it builds on. `groups` are those
    chosen on the command line, in whose sections an experiment has no say.
    """
    table = VERSIONS[version]
    if values.get("model.name") and values.get("model.weights") != "fresh":
        return Version()

    def part(whole: Values, in_groups: bool) -> Values:
        return {key: item for key, item in whole.items() if (key.partition(".")[0] in groups) == in_groups}

    defaults = table.defaults
    if set(experiments) & set(table.tuned_by_hand):
        defaults = part(defaults, in_groups=True)
    in_use = {name: part(table.experiments.get(name, {}), in_groups=False) for name in experiments}
    return Version(defaults, in_use)
