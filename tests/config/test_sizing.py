"""model.size stands for a shape."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from command_line import config
from harness import compose
from omegaconf import OmegaConf

from codsworth.config.keys import changed, to_dict
from codsworth.config.schema import ModelConfig
from codsworth.config.sizing import shape_for, size_of
from codsworth.config.yaml_files import to_yaml
from codsworth.errors import UserError
from codsworth.model.transformer import Transformer

SIZES = [int(2e4 * 1.03**power) for power in range(522)]  # up to 1e11


def test_every_size_gets_a_sound_shape_of_one_smooth_family():
    shapes = [shape_for(size) for size in SIZES]
    for size, shape in zip(SIZES, shapes):
        assert size_of(shape) == pytest.approx(size, rel=0.012)
        assert 2.5 < shape.ffn / shape.width < 3.6 and shape.tied == (size < 2e8)
        assert shape.layers >= 2 and shape.heads % shape.kv_heads == shape.head_dim % 2 == 0
        assert size < 5e7 or shape.width % 64 == shape.head_dim % 64 == shape.ffn % 32 == 0
    for one, other in pairwise(shapes):
        assert size_of(one) < size_of(other) and other.layers - one.layers in (0, 1)
    assert all(size_of(shape_for(size)) == pytest.approx(size, rel=0.03) for size in range(1000, 20_000, 97))


@pytest.mark.parametrize("size", [1000, 70_000, 350_000_000])
def test_the_count_is_that_of_the_real_model(size):
    with torch.device("meta"):
        model = Transformer(ModelConfig(**shape_for(size)._asdict()), 64)
    counts = [one.numel() for name, one in model.named_parameters() if "embed" not in name and "lm_head" not in name]
    assert sum(counts) == size_of(shape_for(size))


@pytest.mark.parametrize("name", ["tiny", "30m", "124m", "350m", "1b", "3b", "8b"])
def test_the_family_passes_near_the_shipped_shapes(name):
    shipped = compose([f"model={name}"]).model
    shape = shape_for(size_of(shipped))
    assert (shape.width, shape.head_dim, shape.tied) == (
        pytest.approx(shipped.width, rel=0.15),
        shipped.head_dim,
        shipped.tied,
    )


@pytest.mark.parametrize(
    "fixed",
    [{"layers": 1}, {"width": 256}, {"heads": 6}, {"kv_heads": 3}, {"head_dim": 64}, {"ffn": 1024}, {"tied": False}],
)
def test_a_typed_key_holds_and_the_others_keep_the_size(fixed):
    [(name, given)] = fixed.items()
    model = compose(["model=sized", "model.size=3e6", f"model.{name}={given}"]).model
    assert getattr(model, name) == given and size_of(model) == pytest.approx(3e6, rel=0.03)
    assert model == compose({"model": {"size": 3e6, **fixed}}).model


def test_every_spelling_gives_plain_shape_keys():
    expected = changed(compose([]), model=shape_for(2_000_000)._asdict())
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nmodel: {size: 2e6}\n")
    Path("saved.yaml").write_text(to_yaml(compose(["model=30m"])))
    Path("short.yaml").write_text("model: {size: 2e6}\n")
    configs = [
        compose(["model=sized", "model.size=2e6"]),
        compose(["model.size=2e6"]),
        compose(["+experiment=mine", "run.name=demo"]),
        config("--config saved.yaml model.size=2e6"),
        config("--config short.yaml"),
        compose({"model": {"size": "2e6"}}),
        compose(OmegaConf.create({"model": {"size": 2e6}})),
        compose(to_dict(changed(compose([]), model={"size": 2_000_000}))),
    ]
    assert configs == [expected] * len(configs)
    named = compose(["model.size=2e6", "run.name=w${model.width}"])
    assert named == replace(expected, run=replace(expected.run, name=f"w{expected.model.width}"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=sized", "needs a value for model.size"),
        ("model=sized model.size=10", "greater than or equal to 1000"),
        ("model=sized model.size=1e4 model.width=512", "No shape has about model.size=10000 model.width=512"),
        ("model=pretrained model.name=x model.size=1e6", "model.name or model.factory is another"),
        ("+model.factory._target_=p.Net model.size=1e6", "model.factory is another"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        compose(words.split())


def test_a_group_whose_shape_the_size_replaces_is_named(warned):
    config("model=30m model.size=1e6")
    assert warned == ["model=30m has no effect: model.size stands in for its shape."]
