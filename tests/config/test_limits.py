from pathlib import Path

import pytest
from command_line import configs
from harness import compose

from codsworth.checkpoint.migrate import read_config
from codsworth.errors import UserError


@pytest.mark.parametrize(
    "override",
    [
        "seed=1e30",
        "train.global_batch=1000000000",
        "data.vocab_size=1e10",
        "model.layers=100000",
        "optim.lr=1e300",
        "eval.every=1e30",
        "train.tokens=1e18",
        "data.mixture=[{source:a,vocab_size:1e10}]",
        pytest.param("eval.tasks=" + "[" * 100_000, id="deep list"),
        pytest.param("run.tag=" + "${oc.select:" * 1000 + "seed" + "}" * 1000, id="deep interpolation"),
        pytest.param("+callbacks" + ".a" * 1000 + "=1", id="deep key"),
        pytest.param("seed=" + "9" * 5000, id="long number"),
    ],
)
def test_an_absurd_value_is_refused_with_its_limit(override):
    with pytest.raises(UserError, match="limit"):
        compose([override])


@pytest.mark.parametrize(
    "overrides",
    ["seed=range(0,1000000000)", "seed=shuffle(range(0,1e12))", "seed=range(100) train.steps=range(1,100)"],
)
def test_an_absurd_sweep_is_refused(overrides):
    with pytest.raises(UserError, match="limit of 1,000"):
        configs(f"-m {overrides}")


@pytest.mark.parametrize("override", ["seed=range(3,0)", "seed=range(0,3,0)", "optim.lr=range(0,inf)"])
def test_a_sweep_with_no_runs_or_no_end_is_refused(override):
    with pytest.raises(UserError, match="range"):
        configs(["-m", override])


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize("text", ["seed: " + "[" * 100_000, ALIASES, "#" * 2**21], ids=["deep", "aliases", "long"])
def test_an_absurd_file_is_refused(text):
    Path("saved.yaml").write_text(text)
    with pytest.raises(UserError, match="limit"):
        read_config(Path("saved.yaml"))


def test_a_dict_that_holds_itself_is_refused():
    config = {}
    config["callbacks"] = config
    with pytest.raises(UserError, match="limit of 16"):
        compose(config)


@pytest.mark.parametrize("name", ["hex", "rot13", "zlib", "undefined", "utf-9"])
def test_a_codec_that_gives_no_text_is_refused(name):
    with pytest.raises(UserError, match="not an encoding of text"):
        compose([f"data.encoding={name}"])
