"""A user's model, optimizer and callbacks, by config alone."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import ROOT, assert_same_run, call, column, command, contents, read, run, same_weights, spawn
from parts import Plain
from safetensors.torch import load_file

PLAIN = "+model.factory._target_=parts.Plain"


@pytest.fixture
def bare(small):
    """Without our own model's shape."""
    return [word for word in small if not word.startswith("model.")]


@pytest.mark.slow
def test_the_example_package_trains_on_two_ranks_and_resumes_to_the_same_bits(bare):
    shutil.copytree(ROOT / "examples/own_parts", ".", dirs_exist_ok=True)

    def launch(*argv, ranks=1):
        def installed():
            sys.path.append(os.getcwd())
            command(argv)

        return run(installed, ranks)

    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        launch(*bare, "+experiment=own", f"run.dir={folder}", f"train.stop_at={stop}", ranks=2).ok()
    assert same_weights("whole", "broken") and column("whole", "loss")[-1] < column("whole", "loss")[0] - 0.2
    assert column("broken", "smoothed_loss") == column("whole", "smoothed_loss") != column("whole", "loss")
    launch(*bare, "+experiment=own", "run.dir=whole", "+callbacks.smoothed.memory=0.5").refused("smoothed.memory")
    launch("eval", "eval.model=whole", "model.trust_remote_code=true", "eval.max_tokens=2000", "eval.output=v").ok()
    assert read("v")["val"]["val_loss"] == pytest.approx(column("whole", "val_loss")[-1], abs=1e-5)


@pytest.mark.parametrize("optimizer", ["torch.optim.NAdam", "parts.CountingSGD"])
def test_a_plain_module_and_any_optimizer_resume_to_the_same_bits(bare, optimizer):
    recipe = [*bare, PLAIN, "+model.factory.width=8", f"+optim.factory._target_={optimizer}", "train.micro_batch=4"]
    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        run([*recipe, f"run.dir={folder}", f"train.stop_at={stop}"], ranks=2).ok()
    weights = load_file("whole/checkpoints/latest/model.safetensors")
    assert same_weights("whole", "broken") and weights["embed.weight"].shape == (320, 8)
    assert weights["passes"] == 8 * 2  # No probe is counted.


def test_a_models_extra_loss_is_trained_on_however_the_batch_is_split(bare):
    recipe = [*bare, "+model.factory._target_=parts.Penalised"]
    run([*recipe, "+model.factory.penalty=0", "run.dir=none"]).ok()
    run([*recipe, "+model.factory.penalty=50", "run.dir=1"]).ok()

    def with_filler_rows():  # as a compiled run has them
        from codsworth.tuning import hardware

        hardware.compiler_problem = lambda device: None
        command([*recipe, "+model.factory.penalty=50", "run.dir=2", "train.micro_batch=3", "train.compile=true"])

    run(with_filler_rows, ranks=2).ok()
    assert_same_run("1", "2")
    assert column("2", "extra_loss") == pytest.approx(column("1", "extra_loss"), rel=1e-5)
    assert column("1", "loss")[0] == column("none", "loss")[0] and column("1", "extra_loss")[-1] < 25


def test_a_callback_is_called_on_every_rank_and_resumes(small):
    recipe = [*small, "+callbacks.witness._target_=parts.Witness", "train.steps=3", "checkpoint.every=1"]
    for stop in (2, "null"):
        run([*recipe, "run.dir=broken", f"train.stop_at={stop}"], ranks=2).ok()
    steps = [f"step {n}\nsave checkpoints/step_0000000{n} True {n}\n" for n in (1, 2, 3)]
    expected = f"start 0\n{steps[0]}{steps[1]}end 2\nstart 2\n{steps[2]}end 3\n"
    assert Path("calls0.txt").read_text() == Path("calls1.txt").read_text() == expected
    run([*recipe, "run.dir=whole"], ranks=2).ok()
    for name in ("witness/sum", "weight"):
        assert column("broken", name) == column("whole", name) and len(set(column("whole", name))) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+model.factory._target_=nowhere.Net"], "PYTHONPATH"),
        ([PLAIN, "+model.factory.depth=3"], "'depth'"),
        (["+model.factory._target_=parts.Peeking"], "can see the future"),
        (["+model.factory._target_=parts.WithoutLogits"], "return logits"),
        ([PLAIN, "data.mask_documents=true"], "data.packing=padded"),
        (["+optim.factory._target_=builtins.list"], "torch.optim.Optimizer"),
        (["+optim.factory._target_=torch.optim.LBFGS"], "one group for each role"),
        (["+callbacks.kind._target_=parts.Flattering"], "'val_loss'"),
        (["+callbacks.idle._target_=random.Random"], "never be called"),
        (["+callbacks.odd._target_=parts.Unstorable"], "holds a Random"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_any_step_is_recorded(bare, overrides, message):
    run([*bare, *overrides, "run.dir=run"]).refused(message)
    assert not column("run", "step")


@pytest.mark.slow
def test_reading_a_run_imports_none_of_its_code_unasked(bare):
    Path("loud.py").write_text("from parts import *\nopen('imported', 'w')\n")
    search = {"PYTHONPATH": os.pathsep.join([os.getcwd(), os.environ["PYTHONPATH"]])}
    targets = ["+model.factory._target_=loud.Plain", "+callbacks.witness._target_=loud.Witness"]
    spawn(
        sys.executable, "-m", "codsworth", *bare, *targets, "model.trust_remote_code=true", "run.dir=run", env=search
    ).ok()
    Path("imported").unlink()

    def reading(*argv):
        def job():
            sys.path.append(os.getcwd())
            command(argv)

        return run(job)

    for argv in (["compare", "run"], ["report", "run"], ["inspect", "run", "--step=1"]):
        reading(*argv).ok()
    for argv in (["sample", "run"], ["eval", "eval.model=run"], ["eval", "--config=run/config.yaml", "eval.model=run"]):
        reading(*argv).refused("trust_remote_code")
    assert not Path("imported").exists()
    reading("sample", "run", "--trust-remote-code", "--max-tokens=3").ok()
    assert Path("imported").exists()


NET = """
from torch import nn
from layers import squash

class Net(nn.Module):
    def __init__(self, vocab_size, note=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)

    def forward(self, ids):
        return self.head(squash(self.embed(ids)))
"""


def test_a_users_code_is_kept_with_the_run_and_other_maths_does_not_resume(bare):
    Path("net.py").write_text(NET)
    Path("layers.py").write_text("def squash(x): return x.tanh()")
    Path("unrelated.py").write_text("PASSWORD = 1")
    recipe = [*bare, "+model.factory._target_=net.Net", "run.dir=run"]

    def launch(*argv):
        def beside_the_code():
            sys.path.append(os.getcwd())
            sys.dont_write_bytecode = True
            command(argv)

        return run(beside_the_code)

    launch(*recipe, "train.stop_at=2").ok()
    assert sorted(path.name for path in Path("run/code").glob("*.py")) == ["layers.py", "net.py"]
    Path("layers.py").write_text("def squash(x): return x.sigmoid()")
    launch(*recipe).refused("another output on its probe")
    Path("layers.py").write_text("def squash(x): return 2 * (2 * x).sigmoid() - 1")
    assert "The source changed since this run began: layers.py" in launch(*recipe).ok().output
    launch("train", "init.checkpoint=run").refused("needs the code of net.Net", "model.trust_remote_code=true")


class Notifier:
    def __init__(self, token, retries):
        self.given = token, retries

    def on_end(self, run):
        Path("given").write_text(repr(self.given))


def test_a_callbacks_secret_is_never_stored_and_may_be_rotated(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "notify", sys.modules[__name__])
    node = "{_target_:notify.Notifier,token:'${seed}-${ oc.env:TOKEN}',retries:'${oc.decode:${oc.env:RETRIES,3}}'}"
    recipe = [*small, f"+callbacks={{notify:{node}}}", "run.dir=run"]
    run(recipe).refused("callbacks.notify cannot be made", "TOKEN")
    for secret, argv in (
        ("hunter2", [*recipe, "train.stop_at=2"]),
        ("hunter3", [*recipe, "train.stop_at=4"]),
        ("hunter4${x}", ["train", "--config", "run/config.yaml", "run.dir=run"]),
    ):
        monkeypatch.setenv("TOKEN", secret := secret.upper())  # so that it is not in this file, which code/ keeps
        assert secret not in run(argv).ok().output and Path("given").read_text() == repr((f"0-{secret}", 3))
    assert not [name for name, content in contents("run").items() if b"hunter".upper() in content]


def test_a_factorys_secret_is_in_nothing_that_is_saved_or_shared(bare, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "gated", SimpleNamespace(make=lambda vocab_size, token, width: models[token](width))
    )
    models = dict.fromkeys(["hunter2".upper(), "hunter3".upper()], lambda width: Plain(320, int(width)))
    monkeypatch.setenv("WIDTH", "8")
    node = "{_target_:gated.make,token:'${oc.env:TOKEN}',width:'${oc.env:WIDTH}'}"
    for secret, stop in zip(models, (2, "null")):
        monkeypatch.setenv("TOKEN", secret)
        call(*bare, f"model.factory={node}", "run.dir=run", f"train.stop_at={stop}").ok()
    call("export", "run", "--output", "run/shared").ok()
    assert not [name for name, content in contents("run").items() if b"hunter".upper() in content]
    assert read("run/shared/config.json")["codsworth"]["model"]["factory"]["width"] == "8"
    nested = "+callbacks.notify={_target_:notify.Notifier,token:'${oc.select:none,${oc.env:TOKEN}}'}"
    call(*bare, nested).refused("oc.env inside another resolver")
