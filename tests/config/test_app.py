"""`train.py` as a Hydra app: its flags, completion, launchers and sweepers."""

import signal
from pathlib import Path

import pytest
import yaml
from harness import Job, call, column, read, run, until

from codsworth.config.schema import Config


def shown(*words):
    return yaml.safe_load(call("train", *words).ok().output)


def test_cfg_shows_the_checked_config_and_resolves_when_asked():
    words = ["run.tag=${seed}", "train.steps=1e4", "model.size=8.5e7", "--cfg", "job"]
    plain, resolved = shown(*words), shown(*words, "--resolve")
    assert (plain["run"]["tag"], resolved["run"]["tag"]) == ("${seed}", "0")
    assert (repr(plain["train"]["steps"]), plain["model"]["width"]) == ("10000", 768)
    assert list(shown("--cfg", "hydra")) == ["hydra"] and {"hydra", "model"} <= shown("--cfg", "all").keys()
    assert shown("model=30m", "--cfg", "job", "--package", "model")["width"] == 384
    call("train", "+train.stesp=1", "--cfg", "job").refused("Did you mean train.steps?")
    assert not list(Path().iterdir())


def test_info_shows_which_files_were_composed():
    assert "model/350m-gpt2" in run(["train", "+experiment=350m", "--info", "defaults"]).ok().output


def test_another_primary_config_trains_and_hydra_leaves_nothing(small):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/own.yaml").write_text("dropout: 0.25\n")
    Path("mine/quick.yaml").write_text("defaults: [config, _self_]\nseed: 7\nrun: {dir: out}\n")
    call(*small, "--config-dir", "mine", "model=own", "--config-name", "quick", "train.stop_at=1").ok()
    saved = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (saved["seed"], saved["model"]["dropout"], saved["optim"]["eps"]) == (7, 0.25, Config().optim.eps)
    assert sorted(path.name for path in Path().iterdir()) == ["mine", "out"]
    call("train", "--config-name", "quikc").refused("quikc")
    call("train", "--config-dir", "nowhere").refused("nowhere is not a folder")


@pytest.mark.parametrize(
    ("line", "offered"),
    [("python train.py optim.l", "optim.lr="), ("codsworth train seed=1 +experiment=35", "+experiment=350m")],
)
def test_tab_completion(line, offered, monkeypatch):
    monkeypatch.setenv("COMP_LINE", line)
    assert call("-sc", "query=bash").ok().output.split() == [offered]


def test_a_sweep_is_checked_whole_before_any_run(small):
    call(*small, "-m", "model.kv_heads=2,3").refused("must divide")
    assert not list(Path().iterdir())


def test_a_sweep_goes_on_past_a_diverged_run_and_fails_in_the_end(small):
    done = call(*small, "-m", "optim.head_lr=1e30,0.01", "train.max_bad_steps=1").refused(code=1)
    diverged, sound = sorted(Path("runs").iterdir(), reverse=True)
    assert "Finished" in done.output and (sound / "summary.json").exists() and not (diverged / "summary.json").exists()


def test_a_signal_ends_a_sweep(small):
    job = Job([*small, "-m", "seed=0,1", "train.steps=100000"])
    until(lambda: any(column(folder, "step") for folder in Path("runs").glob("*")))
    job.signal(signal.SIGTERM)
    assert "have not begun" in job.wait().ok().output and len(list(Path("runs").iterdir())) == 1


@pytest.mark.slow
def test_optuna_minimizes_bits_per_byte_and_counts_a_diverged_trial_as_the_worst(small):
    words = [*small, "-m", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    words += ["optim.head_lr=1e30,0.01,0.03", "train.max_bad_steps=1", "run.dir=search", "hydra.sweep.dir=study"]
    for _ in range(2):  # The second time, finished trials give their scores again.
        run(words).ok()
        scores = {read(path)["val_bpb"]: path.parent.name for path in Path("search").glob("*/summary.json")}
        best = yaml.safe_load(Path("study/optimization_results.yaml").read_text())
        assert len(scores) == 2 and best["best_value"] == min(scores)
        assert f"optim.head_lr={best['best_params']['optim.head_lr']}-" in scores[min(scores)]


@pytest.mark.slow
def test_ranks_draw_the_same_trials(small):
    words = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "optim.lr=tag(log,interval(1e-3,1e-1))"]
    run([*small, *words, "run.dir=search"], ranks=2).ok()
    [folder] = Path("search").iterdir()
    assert (folder / "summary.json").exists() and (folder / "logs/rank1.log").exists()


@pytest.mark.slow
def test_submitit_launches_ranks_that_share_a_folder(small):
    words = [*small, "-m", "hydra/launcher=submitit_local", "run.dir=sweep"]
    run([*words, "seed=range(3,4)", "hydra.launcher.tasks_per_node=2"]).ok()
    [folder] = Path("sweep").iterdir()
    assert "seed=3" in folder.name and (folder / "summary.json").exists() and (folder / "logs/rank1.log").exists()
    run([*words, "seed=0,1"], ranks=2).refused("tasks_per_node")
