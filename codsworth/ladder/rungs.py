"""From the config of the run that is to be predicted, to those of the small runs that predict it.

A rung follows from its own size alone, so that a ladder can gain sizes, or predict another, and keep what it has.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from codsworth.config.keys import Tree, changed, checked, recipe_keys, value
from codsworth.config.schema import Config, LadderConfig, TrainConfig
from codsworth.config.sizing import SHAPE_KEYS, Shape, shape_for, size_of
from codsworth.config.stages import stages, total_tokens, with_tokens
from codsworth.errors import UserError, suggest

FEWEST_RUNGS = 3
MOST_RUNGS = 100
USUAL_RUNGS = 5
USUAL_TOKENS = 20.0  # for each parameter
# Default sizes are among these, whatever is predicted. Compute goes with the square of the size, so a largest rung of a
# fifth to a tenth makes the ladder cost 5% to 1% of the run, before the head and attention are counted.
USUAL_SIZES = tuple(2500 * 2**power for power in range(28))
LEAST_REACH = 5
HARMLESS_BATCH = 2**15  # tokens. A batch of no more is left as it is.
BATCH_MULTIPLE = 8  # A batch that was made smaller is a multiple of this, for the GPUs of one node.


def with_size(words: Sequence[str]) -> list[str]:
    """A typed ladder.predict acts as model.size does: it completes model=sized, and suits keys such as model.heads."""
    has_own = any(
        word.lstrip("+").startswith(("model.size", "model.name", "model.factory", "ladder.keep")) for word in words
    )
    predicts = any(word.startswith("ladder.predict=") for word in words)
    return [*words, "model.size=${ladder.predict}"] if predicts and not has_own else list(words)


def completed(config: Config, typed: Collection[str]) -> Config:
    """The config of the predicted run, with every ladder key given its value."""
    _check_scalable(config)
    ladder = config.ladder
    own_size = _rounded(size_of(config.model))
    keep = set(ladder.keep)
    if "ladder.keep" not in typed:
        # Beside a size, a typed key of the shape holds at every size. Without one, such keys only spell the size out.
        keys = SHAPE_KEYS if ladder.predict or "model.size" in typed else ("model.tied",)
        keep |= {key.removeprefix("model.") for key in keys if key in typed}
    ratio = ladder.tokens_per_parameter
    if ratio == "auto":
        has_length = not ladder.predict and config.train.steps != TrainConfig.steps
        ratio = _rounded(total_tokens(config) / own_size) if has_length else USUAL_TOKENS
    predict = ladder.predict or int(own_size)
    sizes = sorted(set(ladder.sizes)) or [size for size in USUAL_SIZES if size * LEAST_REACH <= predict][-USUAL_RUNGS:]
    if len(sizes) > MOST_RUNGS:
        raise UserError(f"ladder.sizes is over its limit of {MOST_RUNGS} sizes. Name about five.")
    if len(sizes) < FEWEST_RUNGS:
        raise UserError(
            f"A ladder needs {FEWEST_RUNGS} different sizes, and has {len(sizes)} below {predict:,}. Name them, "
            "as in ladder.sizes=[2e4,4e4,8e4], or raise ladder.predict."
        )
    settled = {"sizes": tuple(sizes), "tokens_per_parameter": ratio, "keep": tuple(sorted(keep))}
    return _sized(changed(config, ladder=settled | {"predict": predict}), predict)


def ladder_recipe(ladder: Config) -> Tree:
    """All that decides the rungs except their sizes, by dotted key. A ladder's folder is known by this."""
    sized = {"train.steps", *SHAPE_KEYS} - {f"model.{name}" for name in ladder.ladder.keep}
    keys = [*recipe_keys(ladder), "ladder.tokens_per_parameter", "ladder.scale_batch"]
    return {key: value(ladder, key) for key in keys if key not in sized}


def rungs(ladder: Config) -> dict[int, Config]:
    """By size, smallest first. `ladder` has been completed."""
    return {size: rung(ladder, size) for size in ladder.ladder.sizes}


def rung(ladder: Config, size: int) -> Config:
    config = _sized(ladder, size)
    if ladder.ladder.scale_batch:
        config = _sized(_with_smaller_batch(config), size)
        config = changed(config, schedule={"warmup": min(config.schedule.warmup, config.train.steps // 4)})
    folder = Path(ladder.run.dir or "", f"size-{size}")
    return changed(replace(config, ladder=LadderConfig()), run={"dir": str(folder)})


def predicted_run(ladder: Config) -> Config:
    return changed(replace(ladder, ladder=LadderConfig(), command=None), run={"dir": None}, train={"stop_at": None})


def effective_size(config: Config, tokens_per_parameter: float) -> float:
    """Shapes and whole steps miss their marks a little. The loss owes about as much to tokens as to parameters."""
    return math.sqrt(size_of(config.model) * total_tokens(config) / tokens_per_parameter)


def _sized(config: Config, size: int) -> Config:
    """As `model=sized model.size=SIZE train.tokens=...` would be."""
    tokens = max(1, round(size * float(config.ladder.tokens_per_parameter)))
    kept = {name: getattr(config.model, name) for name in config.ladder.keep}
    return with_tokens(changed(config, model=shape_for(size, **kept)._asdict()), checked("train.tokens", tokens))


def _with_smaller_batch(config: Config) -> Config:
    """The batch that a run can use grows about as the root of its tokens. This allows 0.5M in a run of 2.5B."""
    most = max(HARMLESS_BATCH, 10.5 * math.sqrt(total_tokens(config)))
    scale = most / max(math.prod(stage.shape) for stage in stages(config))
    if scale >= 1:
        return config

    def smaller(batch: int) -> int:
        return min(batch, BATCH_MULTIPLE * max(1, int(batch * scale / BATCH_MULTIPLE)))

    before = config.train.global_batch
    batch = smaller(before)
    entries = tuple(
        entry | {"global_batch": smaller(entry["global_batch"])} if "global_batch" in entry else entry
        for entry in config.train.stages
    )
    train = {"global_batch": batch, "stages": entries}
    return changed(config, train=train, eval={"every": config.eval.every * before // batch})


def _check_scalable(config: Config) -> None:
    """Refuse what has no meaning at another size or length."""
    for key in "model.name", "model.factory", "init.checkpoint":
        if value(config, key):
            raise UserError(f"A ladder's rungs differ in size, and {key} names a model of one size. Remove it.")
    if config.schedule.decay_start is not None or any("from_step" in entry for entry in config.train.stages):
        raise UserError(
            "A ladder's rungs differ in length. Replace schedule.decay_start by schedule.decay, and a stage's "
            "from_step by from_share."
        )
    for name in set(config.ladder.keep) - set(Shape._fields):
        raise UserError(f"ladder.keep has {name}, which is no key of the model's shape. {suggest(name, Shape._fields)}")


def _rounded(number: float) -> float:
    """To three digits, which a user can type again."""
    return float(f"{number:.3g}")
