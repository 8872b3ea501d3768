from pathlib import Path

import pytest
from command_line import configs
from harness import compose

from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.migrate import read_config
from codsworth.config.keys import differing_keys, value
from codsworth.config.schema import Config
from codsworth.config.yaml_files import to_yaml
from codsworth.errors import UserError

TYPED = [
    "+model.factory._target_=pkg.Net",
    "+model.factory.width=64",
    "+optim.factory._target_=torch.optim.NAdam",
    "+optim.factory.betas=[0.9,0.99]",
    "+optim.factory.eps=1e-8",
    "+callbacks.probe._target_=pkg.Thing",
    "+callbacks.probe.every=5",
    "+callbacks.probe.file=données/a b.txt",
    "+cluster.sbatch.exclude=n[3-4]",
    "+cluster.sbatch.mem-per-cpu=2G",
]


def test_sub_keys_are_plain_values_with_hydras_types():
    config = compose(TYPED)
    assert config.model.factory == {"_target_": "pkg.Net", "width": 64}
    assert config.optim.factory == {"_target_": "torch.optim.NAdam", "betas": [0.9, 0.99], "eps": 1e-8}
    assert type(config.optim.factory) is dict and type(config.optim.factory["betas"]) is list
    assert config.callbacks == {"probe": {"_target_": "pkg.Thing", "every": 5, "file": "données/a b.txt"}}
    assert config.cluster.sbatch == {"exclude": "n[3-4]", "mem-per-cpu": "2G"}


def test_every_spelling_names_one_run():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\n"
        "model: {factory: {width: 32, _target_: pkg.Net}}\n"
        "optim: {factory: {_target_: torch.optim.NAdam, eps: 1e-8, betas: [0.9, 0.99]}}\n"
        "callbacks: {probe: {_target_: pkg.Thing, every: 5, file: données/a b.txt}}\n"
    )
    Path("saved.yaml").write_text(to_yaml(compose(TYPED)), encoding="utf-8")
    from_python = {
        "model": {"factory": {"width": 64.0, "_target_": "pkg.Net"}},
        "optim": {"factory": {"_target_": "torch.optim.NAdam", "betas": (0.9, 0.99), "eps": 1e-8}},
        "callbacks": {"probe": {"_target_": "pkg.Thing", "every": 5, "file": Path("données/a b.txt")}},
    }
    spellings = [
        compose(TYPED),
        compose(TYPED[::-1]),
        compose(["+experiment=mine", "run.name=demo", "model.factory.width=64"]),
        read_config(Path("saved.yaml")),
        compose(from_python),
    ]
    assert len({run_path(config) for config in spellings}) == 1 and not differing_keys(spellings)
    assert run_path(spellings[0]) != run_path(compose([*TYPED, "callbacks.probe.every=6"]))
    assert compose(["callbacks={}"]) == compose([])


def test_a_sweep_over_a_sub_key_differs_in_that_sub_key():
    runs = configs(["-m", TYPED[0], "+model.factory.width=32,64"])
    assert differing_keys(runs) == ["model.factory.width"]
    assert [value(config, "model.factory.width") for config in [*runs, Config()]] == [32, 64, None]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+model.factory.width=3", r"\+model.factory._target_="),
        ("+optim.factory.eps=3", r"\+optim.factory._target_="),
        ("+callbacks.probe.every=3", r"\+callbacks.probe._target_="),
        ("+callbacks.probe=pkg.Thing", r"\+callbacks.probe._target_="),
        ("+model.factory._target_=pkg.Net model.name=gpt2", "Remove one"),
        ("model.weights=fresh", "model=stock"),
        ("train.bitwise=true train.shard=true", "none of train.shard"),
        ("train.bitwise=true train.precision=fp16", "none of .*train.precision=fp16"),
    ],
)
def test_keys_that_cannot_go_together_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(overrides.split())
