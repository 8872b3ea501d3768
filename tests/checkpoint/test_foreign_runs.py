"""Runs from somebody's edited Codsworth, and runs with their callbacks' metrics, read by an unchanged one."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from command_line import config
from harness import metrics, run

from codsworth.checkpoint.migrate import read_config
from codsworth.checkpoint.run_dir import RunDir
from codsworth.config.keys import to_dict
from codsworth.errors import UserError
from codsworth.tools.compare import compare, report
from codsworth.tools.inspect import inspect


def copy(finished, name, **added):
    """With `added` in every line of its metrics."""
    shutil.copytree(finished, name, symlinks=True)
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(record | added) + "\n" for record in metrics(name)))
    return Path(name)


@pytest.fixture
def ablation(finished):
    file = copy(finished, "ablation") / "config.yaml"
    config = yaml.safe_load(file.read_text())
    config["model"]["gate"] = "relu"
    config["schedule"]["name"] = "linear"
    config["distill"] = {"alpha": 0.5}
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    return file.parent


def test_what_is_unknown_is_kept_and_shown(finished, ablation, capsys):
    assert to_dict(read_config(ablation / "config.yaml")) == yaml.safe_load((ablation / "config.yaml").read_text())
    compare([finished, ablation])
    assert "schedule.name wsd -> linear; model.gate None -> relu; distill" in capsys.readouterr().out
    report([finished, ablation], Path("both.svg"))
    assert "model.gate=relu" in Path("both.svg").read_text()
    inspect(ablation, None)
    inspect(ablation, "2")
    shown = capsys.readouterr().out
    assert "distill.alpha=0.5" in shown and "--- sequence 0" in shown


def test_a_foreign_run_is_scored_and_sampled(ablation):
    run(["sample", ablation, "--max-tokens=2"]).ok()
    output = run(["eval", "--config", ablation / "config.yaml", f"eval.model={ablation}"]).ok().output
    assert "val" in output and output.count("model.gate=relu") == 1


def test_a_foreign_run_is_not_trained_on(finished, ablation):
    saved = ablation / "config.yaml"
    for attempt in (
        lambda: config(["--config", saved]),
        lambda: RunDir(ablation).check_recipe(RunDir(finished).config()),
    ):
        with pytest.raises(UserError, match=r"model\.gate"):
            attempt()
    assert config(["--config", saved, "~model.gate", "~distill", "schedule.name=wsd"]) == RunDir(finished).config()


def test_an_unknown_key_in_a_mixture_is_kept_too():
    Path("saved.yaml").write_text("data: {mixture: [{dir: a, temperature: 2}]}\n")
    assert to_dict(read_config(Path("saved.yaml")))["data"]["mixture"] == [{"dir": "a", "temperature": 2}]


def test_a_callbacks_metrics_show_and_are_not_scores(finished, capsys):
    added = {"probe/acc": 0.25, "val_tiny": 1e-7, "run": 3, "a$^$b": 2, "note": "text", "extra_loss": 0.1}
    folder = copy(finished, "_a", **added)
    compare([folder])
    header, row = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header[-4:] == ["probe/acc", "val_tiny", "run_", "a$^$b"] and row[-4:] == ["0.25", "1e-07", "3", "2"]
    inspect(folder, None)
    assert "probe" not in capsys.readouterr().out
    report([folder, copy(finished, "b$^$")], Path("both.svg"))
    drawn = Path("both.svg").read_text()
    assert all(f"<!-- {name} -->" in drawn for name in ("probe/acc", "val_tiny", "a$^$b", "_a", "b$^$", "Extra loss"))
