"""What Hydra's users expect: interpolation, ~key, their own app, and their own files."""

import time
from pathlib import Path

import hydra
import pytest
from harness import Job, run
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from codsworth.checkpoint import request
from codsworth.config.compose import as_config, compose, compose_runs, read_config, sweep, to_yaml
from codsworth.config.schema import Config
from codsworth.errors import UserError

NOW = "run.dir=runs/${now:%H-%M-%S-%f}"


def experiment(text, name="mine", header="# @package _global_\n"):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path(f"conf/experiment/{name}.yaml").write_text(header + text)
    return f"+experiment={name}"


def test_interpolations_resolve_on_the_command_line(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/é, b")
    monkeypatch.setenv("STEPS", "7")
    overrides = ["run.dir=${oc.env:SCRATCH}/${run.name}", "train.steps=${oc.env:STEPS}", "run.tag=${oc.env:UNSET_,x}"]
    config = compose([*overrides, "+model.factory={_target_:a.B,width:${model.width}}"])
    assert (config.run.dir, config.train.steps, config.run.tag) == ("/scratch/é, b/demo", 7, "x")
    assert config.model.factory["width"] == 128
    with pytest.raises(UserError, match=r"run\.dir cannot be resolved.*UNSET_"):
        compose(["run.dir=${oc.env:UNSET_}"])


def test_nothing_stays_literal_in_silence():
    literal, escaped = compose_runs("train", [["data.source=${HOME}/x"], [r"data.source=\${HOME}/x"]])
    assert literal.config == escaped.config and literal.config.data.source == "${HOME}/x"
    assert "${oc.env:NAME}" in literal.warnings[0] and not escaped.warnings


def test_a_sweep_has_one_time():
    runs = compose_runs("train", sweep([NOW, "seed=0,1"]))
    assert len({one.config.run.dir for one in runs}) == 1 and "$" not in runs[0].config.run.dir


@pytest.mark.parametrize("address", [{}, {"MASTER_ADDR": ""}], ids=["tcp", "file"])
def test_ranks_that_start_apart_have_one_time(address):
    def ask():
        time.sleep(0.3 * request.detect().rank)
        return request.from_python([NOW]).run.dir

    first, second = Job(ask, 2, address).wait().ok().values
    assert first == second and "01-01-01" not in first


def test_a_requeued_job_has_the_time_of_its_first_start(monkeypatch):
    def folder(job, restarts, *overrides):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        return request.from_python([NOW, *overrides]).run.dir

    first, next_command = folder("7", "0", "train.stop_at=2"), folder("7", "0", "seed=1")
    assert folder("7", "1") == first != next_command == folder("7", "2", "seed=1")
    assert folder("8", "1") != first


def test_a_tilde_removes_a_key():
    mine = experiment("train: {steps: 9}\ncallbacks: {a: {_target_: p.A, every: 2}, b: {_target_: p.B}}\n")
    config = compose([mine, "~train.steps=9", "~callbacks.a.every", "~callbacks.b"])
    assert config.train.steps == Config().train.steps and config.callbacks == {"a": {"_target_": "p.A"}}
    assert compose(["+experiment=350m", "~model"]).model == compose([]).model
    for override, message in [("~train.steps=8", "is 9"), ("~callbacks.c", "removes nothing"), ("~seeed", "mean seed")]:
        with pytest.raises(UserError, match=message):
            compose([mine, override])


def test_a_callers_hydra_state_is_left_alone():
    def app():
        store = ConfigStore.instance()
        store.store("schema", {"theirs": 1})
        with hydra.initialize(config_path=None, version_base="1.2"):
            OmegaConf.register_new_resolver("now", lambda pattern: "theirs", replace=True)
            theirs, names = GlobalHydra.instance().hydra, set(store.repo)
            assert as_config(["model=30m", "run.tag=${now:%Y}"]).run.tag.isdigit()
            assert GlobalHydra.instance().hydra is theirs and ConfigStore.instance() is store
            assert set(store.repo) == names and hydra.compose("schema") == {"theirs": 1}
            assert not hydra.version.base_at_least("1.3")
            assert as_config(OmegaConf.create({"run": {"tag": "${now:%Y}"}})).run.tag == "theirs"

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
    for config in read_config(Path("saved.yaml")), compose([], Path("saved.yaml")):
        assert config.run.tag == "${oc.env:HOME}" and config.callbacks["a"]["b"] == "${seed}"
    Path("saved.yaml").write_text("seed: !!python/object/apply:os.mkdir [ran]\n")
    with pytest.raises(UserError, match="cannot be read"):
        read_config(Path("saved.yaml"))
    assert not Path("ran").exists()


def test_only_a_run_folders_own_config_loses_its_stop_at():
    for name in ("config.yaml", "replay.yaml"):
        Path(name).write_text(to_yaml(compose(["train.stop_at=20"])))
    assert compose([], Path("config.yaml")).train.stop_at == 20
    Path("provenance.json").write_text("{}")
    assert [compose([], Path(name)).train.stop_at for name in ("config.yaml", "replay.yaml")] == [None, 20]
    assert compose(["train.stop_at=30"], Path("config.yaml")).train.stop_at == 30


def test_eval_trusts_code_only_when_that_is_typed():
    Path("saved.yaml").write_text("model: {trust_remote_code: true}\n")
    runs = compose_runs("eval", [[], ["model.trust_remote_code=true"]], Path("saved.yaml"))
    assert [one.config.model.trust_remote_code for one in runs] == [False, True]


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


def test_retyping_is_caught_in_group_files_saved_configs_and_sweeps():
    Path("conf/cluster").mkdir(parents=True)
    Path("conf/cluster/site.yaml").write_text("time: 4:00:00\n")
    Path("saved.yaml").write_text("cluster:\n  time: 4:00:00\n")
    for attempt in (lambda: compose(["cluster=site"]), lambda: compose([], Path("saved.yaml"))):
        with pytest.raises(UserError, match=r"cluster\.time: 4:00:00"):
            attempt()
    with pytest.raises(UserError, match="quotes"):
        sweep(["run.tag=1.9,1.10"])
    assert [compose(one).run.tag for one in sweep(["run.tag='1.9','1.10'"])] == ["1.9", "1.10"]


def test_values_that_mean_what_they_say_are_taken():
    config = compose([experiment("cluster: {time: 240, requeue: no}\nrun: {tag: '1.10'}\ntrain: {steps: 1_000}\n")])
    assert (config.cluster.time, config.cluster.requeue, config.run.tag) == ("240", False, "1.10")
    assert config.train.steps == 1000


@pytest.mark.parametrize("header", ["---\n# @package _global_\n", "\ufeff# @package _global_\n---\n"])
def test_an_experiment_may_have_a_document_marker_and_empty_sections(header):
    config = compose([experiment("defaults: [override /model: 30m]\nmodel:\ntrain:\nseed: 3\n", header=header)])
    assert (config.model.width, config.seed) == (384, 3)
