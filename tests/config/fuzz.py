"""Random and hostile input for the config parser: each case must give a sound config or one UserError, and soon.

Usage: python tests/config/fuzz.py [SECONDS [FIRST_SEED]]. test_fuzz.py runs the first few seeds.
"""

import faulthandler
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from harness import compose
from omegaconf import OmegaConf

from codsworth.app import parse_command_line
from codsworth.checkpoint.locate import run_path
from codsworth.checkpoint.migrate import read_config
from codsworth.config.keys import KEYS, SECTIONS, differing_keys
from codsworth.config.yaml_files import to_yaml
from codsworth.errors import UserError

OPEN_KEYS = ("model.factory", "optim.factory", "callbacks", "cluster.sbatch")
NAMES = [
    *KEYS,
    *SECTIONS,
    *(f"{key}.{name}" for key in OPEN_KEYS for name in ("_target_", "a", "a._target_", "a.b.c", "0", "", "a b", "é")),
    *("experiment", "defaults", "hydra", "hydra.run.dir", "foreign", "", ".", "<<", "1", "no"),
]
WORDS = [
    *("0", "1", "2", "8", "-1", "0.5", "1e4", "1e30", "1e999", "9" * 400, "9" * 5000, "010", "0x10", "1_0", "1.10"),
    *("4:00:00", "nan", "inf", ".inf", "true", "no", "null", "~", "???", "auto", "", " ", "a", "é", "\udce9", "\0"),
    *("hex", "idna", "3GiB", "tiny", "adamw", "pretrained", "demo", "350m", "2024-13-45", "pkg.Net", "~nobody/x"),
    *("${seed}", "${run.tag}", "${train}", "${.name}", "${..x}", "${HOME}", "${oc.env:HOME}", "${oc.env:UNSET_}"),
    *("${now:%Y}", "${now:}", "${now:a,b}", "${hydra:job.name}", "${oc.decode:'[1]'}", "${oc.create:{a:1}}", "\\${a}"),
    *("${", "${}", "[", "]", "{", "}", "[]", "{}", "[1,2]", "{a:1}", "{1:2}", "'", '"', "\\", ",", "=", ":", "#"),
    *("[{from_step:2,seq_len:8}]", "[{from_share:0.5,weights:[1]}]", "[{dir:a,name:[1]},{dir:b,weight:0}]"),
    *("[{source:a,weight:1}]", "[{dir:a,weight:1e308}]", "[{source:a,mixture:[{dir:b}]}]", "[[1]]", "\n"),
    *("range(3)", "range(0,1e9)", "range(1,2,0)", "range(0,inf)", "range(0,1,1e-9)", "range(3,0)", "range(nan)"),
    *("shuffle(range(0,1000000000))", "sort(range(0,1e12))", "choice(1,2)", "interval(0,1)", "glob(*)", "int(inf)"),
    *("tag(a,choice(1))", "[" * 3000, "[" * 40 + "]" * 40, "${a:" * 500, "&a [*a]", "*b", "!!binary aGk="),
    *("!!int x", "!!set {a}", "!!timestamp 2020-01-01", "!!python/object/apply:os.getcwd []", "? [a]", "- a", "|"),
]
OBJECTS = [None, True, 1, 2.5, 10**400, 10**5000, float("nan"), b"x", Path("p"), (1, 2), {1: 2}, {3}, object(), [[]]]


def text(draw):
    return "".join(draw.choices(WORDS, k=draw.choice([1, 1, 1, 1, 2, 3])))


def overrides(draw):
    def one():
        prefix, name = draw.choice(["", "", "", "+", "++", "~"]), draw.choice(NAMES)
        return prefix + name + ("" if draw.random() < (0.7 if prefix == "~" else 0.02) else f"={text(draw)}")

    return [one() for _ in range(draw.choice([1, 1, 2, 3]))]


def yaml_text(draw):
    lines = [draw.choice(["", "", "---", "\ufeff"]), "# @package _global_"]
    for _ in range(draw.choice([1, 1, 2, 3])):
        *parents, name = draw.choice(NAMES).split(".")
        lines += [f"{'  ' * depth}{parent}:" for depth, parent in enumerate(parents)]
        lines.append(f"{'  ' * len(parents)}{name}: {text(draw)}")
    if draw.random() < 0.15:
        lines.append(f"defaults: [{draw.choice(['override /model: ', '/optim: ', 'fuzzed', ''])}{text(draw)}]")
    return "\n".join(lines).encode(errors="surrogateescape")


def nested(draw):
    tree = draw.choice(OBJECTS) if draw.random() < 0.5 else text(draw)
    for name in reversed(draw.choice(NAMES).split(".")):
        tree = {name: tree}
    return tree


def compose_case(draw):
    kind = draw.choice(["typed", "typed", "sweep", "experiment", "saved", "dict", "dict", "DictConfig"])
    if kind == "dict":
        return [compose(nested(draw))]
    if kind == "DictConfig":
        try:
            given = OmegaConf.create(nested(draw))
        except Exception:  # OmegaConf's own refusal, in the caller's code
            return []
        return [compose(given)]
    if kind in ("typed", "sweep"):
        return parse_command_line("train", [*overrides(draw), "-m" if kind == "sweep" else "--run"]).configs()
    file = Path("conf/experiment/fuzzed.yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(yaml_text(draw))
    return parse_command_line("eval", [f"--config={file}" if kind == "saved" else "+experiment=fuzzed"]).configs()


def check(seed):
    """Whether the case was accepted. What is accepted must come back from its saved file as the same run."""
    try:
        runs = compose_case(random.Random(seed))
    except UserError as error:
        assert str(error).strip()
        return False
    for run in runs:
        Path("saved.yaml").write_text(to_yaml(run), encoding="utf-8")
        again = read_config(Path("saved.yaml"))
        assert run_path(again) == run_path(run)
        assert not differing_keys([run, again])
    return True


if __name__ == "__main__":
    seconds, first = (int(word) for word in [*sys.argv[1:], *["180", "0"][len(sys.argv) - 1 :]])
    deadline, seed, accepted, failed = time.monotonic() + seconds, first, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        while time.monotonic() < deadline:
            faulthandler.dump_traceback_later(20, exit=True)  # A hang ends the run, and shows where.
            try:
                accepted += check(seed)
            except Exception as error:
                failed += 1
                print(f"seed {seed}: {type(error).__name__}: {str(error)[:200]!r}", flush=True)
            seed += 1
    print(f"{seed - first} cases: {accepted} accepted, {failed} failed, and the others were refused with a message.")
    sys.exit(bool(failed))
