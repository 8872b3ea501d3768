"""What Hydra's users expect of composition: interpolation, ~key, their own app, and their own files."""

import time
from pathlib import Path

import hydra
import pytest
from command_line import config, configs, experiment
from harness import Job, compose, run
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from codsworth.checkpoint.migrate import read_config
from codsworth.config.schema import Config
from codsworth.config.yaml_files import to_yaml
from codsworth.distributed.launch import detect
from codsworth.errors import UserError

NOW = "run.dir=runs/${now:%H-%M-%S-%f}"


def test_interpolations_resolve_on_the_command_line(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/é, b")
    monkeypatch.setenv("STEPS", "7")
    overrides = ["run.dir=${oc.env:SCRATCH}/${run.name}", "train.steps=${oc.env:STEPS}", "run.tag=${oc.env:UNSET_,x}"]
    composed = compose([*overrides, "+model.factory={_target_:a.B,width:${model.width}}"])
    assert (composed.run.dir, composed.train.steps, composed.run.tag) == ("/scratch/é, b/demo", 7, "x")
    assert composed.model.factory["width"] == 128
    with pytest.raises(UserError, match=r"run\.dir cannot be resolved.*UNSET_"):
        compose(["run.dir=${oc.env:UNSET_}"])


def test_nothing_stays_literal_in_silence():
    assert compose([r"data.source=\${HOME}/x"]).data.source == "${HOME}/x"
    with pytest.raises(UserError, match=r"data\.source cannot be resolved.*oc\.env:NAME"):
        compose(["data.source=${HOME}/x"])


def test_a_sweep_has_one_time():
    [parent] = {Path(one.run.dir).parent for one in configs(["-m", NOW, "seed=0,1"])}
    assert parent.name[0].isdigit()


@pytest.mark.parametrize("address", [{}, {"MASTER_ADDR": ""}], ids=["tcp", "file"])
def test_ranks_that_start_apart_have_one_time(address):
    def ask():
        time.sleep(0.3 * detect().rank)
        return compose([NOW]).run.dir

    first, second = Job(ask, 2, address).wait().ok().values
    assert first == second and "00-00-00-000000" not in first


def test_a_requeued_job_has_the_time_of_its_first_start(monkeypatch):
    def folder(job, restarts, *overrides):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        return compose([NOW, *overrides]).run.dir

    first, next_command = folder("7", "0", "train.stop_at=2"), folder("7", "0", "seed=1")
    assert folder("7", "1") == first != next_command == folder("7", "2", "seed=1")
    assert folder("8", "1") != first


def test_a_tilde_removes_a_key():
    mine = experiment("train: {steps: 9}\ncallbacks: {a: {_target_: p.A, every: 2}, b: {_target_: p.B}}\n")
    composed = compose([mine, "~train.steps=9", "~callbacks.a.every", "~callbacks.b"])
    assert composed.train.steps == Config().train.steps and composed.callbacks == {"a": {"_target_": "p.A"}}
    assert compose(["+experiment=demo", "~model"]).model == compose([]).model
    for override, message in [("~train.steps=8", "is 9"), ("~callbacks.c", "callbacks.c"), ("~seeed", "mean seed")]:
        with pytest.raises(UserError, match=message):
            compose([mine, override])


def test_a_callers_hydra_state_is_left_alone():
    def app():
        store = ConfigStore.instance()
        store.store("schema", {"theirs": 1})
        with hydra.initialize(config_path=None, version_base="1.2"):
            OmegaConf.register_new_resolver("now", lambda pattern: "theirs", replace=True)
            theirs, names = GlobalHydra.instance().hydra, set(store.repo)
            assert compose(["model=30m", "run.tag=${now:%Y}"]).run.tag.isdigit()
            assert GlobalHydra.instance().hydra is theirs and ConfigStore.instance() is store
            assert set(store.repo) == names and hydra.compose("schema") == {"theirs": 1}
            assert "model" not in theirs.list_all_config_groups()
            assert not hydra.version.base_at_least("1.3")
            assert compose(OmegaConf.create({"run": {"tag": "${now:%Y}"}})).run.tag == "theirs"

    run(app).ok()


def test_training_inside_a_hydra_app(small):
    def app():
        import sys

        from hydra.core.hydra_config import HydraConfig

        import codsworth

        @hydra.main(config_path=str(Path("app").resolve()), config_name="config", version_base="1.3")
        def main(config):
            folders = codsworth.train(config.pretraining), codsworth.train([*small[1:], "run.dir=${hydra:run.dir}/b"])
            assert folders == (Path("out/a"), Path("out/b")) and HydraConfig.get().run.dir == "out"

        sys.argv = ["app.py", "hydra.run.dir=out"]
        main()

    pretraining = OmegaConf.from_dotlist([*small[1:], "run.dir=${hydra:run.dir}/${name}"])
    Path("app").mkdir()
    OmegaConf.save({"name": "a", "pretraining": pretraining}, "app/config.yaml")
    run(app).ok()
    assert Path("out/a/summary.json").exists() and Path("out/b/summary.json").exists()


def test_a_saved_config_is_data():
    Path("saved.yaml").write_text("run: {tag: '${oc.env:HOME}'}\ncallbacks: {a: {_target_: nowhere.A, b: '${seed}'}}\n")
    for composed in read_config(Path("saved.yaml")), config("--config saved.yaml"):
        assert composed.run.tag == "${oc.env:HOME}" and composed.callbacks["a"]["b"] == "${seed}"
    Path("saved.yaml").write_text("seed: !!python/object/apply:os.mkdir [ran]\n")
    with pytest.raises(UserError, match="cannot be read"):
        read_config(Path("saved.yaml"))
    assert not Path("ran").exists()


def test_only_a_run_folders_own_config_loses_its_stop_at():
    for name in ("config.yaml", "replay.yaml"):
        Path(name).write_text(to_yaml(compose(["train.stop_at=20"])))
    assert config("--config config.yaml").train.stop_at == 20
    Path("provenance.json").write_text("{}")
    assert [config(["--config", name]).train.stop_at for name in ("config.yaml", "replay.yaml")] == [None, 20]
    assert config("--config config.yaml train.stop_at=30").train.stop_at == 30


def test_eval_trusts_code_only_when_that_is_typed():
    Path("saved.yaml").write_text("model: {trust_remote_code: true}\n")
    runs = [config(f"--config saved.yaml {word}", "eval") for word in ("", "model.trust_remote_code=true")]
    assert [one.model.trust_remote_code for one in runs] == [False, True]


@pytest.mark.parametrize(
    ("text", "read_as"),
    [
        ("cluster: {time: 4:00:00}", "14400"),
        ("cluster: {sbatch: {begin: 16:00}}", "960"),
        ("run: {tag: 1.10}", "1.1"),
        ("run: {tag: 1e3}", "1000.0"),
        ("train: {steps: 010}", "8"),
        ("data: {hub_config: no}", "False"),
        ("data: {mixture: [{dir: 0x10}]}", "16"),
        ("callbacks: {a: {_target_: p.A, language: no}}", "False"),
    ],
)
def test_a_value_that_yaml_would_retype_is_refused(text, read_as):
    with pytest.raises(UserError, match=f"as {read_as}. Put .* in quotes"):
        compose([experiment(text)])


def test_retyping_is_caught_in_group_files_and_saved_configs():
    Path("conf/cluster").mkdir(parents=True)
    Path("conf/cluster/site.yaml").write_text("time: 4:00:00\n")
    Path("saved.yaml").write_text("cluster:\n  time: 4:00:00\n")
    for attempt in (lambda: compose(["cluster=site"]), lambda: config("--config saved.yaml")):
        with pytest.raises(UserError, match=r"cluster\.time: 4:00:00"):
            attempt()


def test_values_that_mean_what_they_say_are_taken():
    composed = compose([experiment("cluster: {time: 240, requeue: no}\nrun: {tag: '1.10'}\ntrain: {steps: 1_000}\n")])
    assert (composed.cluster.time, composed.cluster.requeue, composed.run.tag) == ("240", False, "1.10")
    assert composed.train.steps == 1000


@pytest.mark.parametrize("header", ["---\n# @package _global_\n", "\ufeff# @package _global_\n---\n"])
def test_an_experiment_may_have_a_document_marker_and_empty_sections(header):
    composed = compose([experiment("defaults: [override /model: 30m]\nmodel:\ntrain:\nseed: 3\n", header=header)])
    assert (composed.model.width, composed.seed) == (384, 3)
