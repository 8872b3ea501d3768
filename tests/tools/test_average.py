import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import call, column, contents, read
from safetensors.torch import load_file, save_file

from codsworth.checkpoint import checkpoints
from codsworth.errors import UserError
from codsworth.export.saved_model import CHUNK, read_chunks, write_weights
from codsworth.files import atomic_output, write_json
from codsworth.model.tensor_files import TensorFiles
from codsworth.tools.average import average
from codsworth.tools.export import export


def test_the_mean_is_a_checkpoint_that_everything_takes(small, finished):
    from transformers import AutoModelForCausalLM

    call("average", *(finished / "checkpoints").iterdir(), "--output", "mean").ok()  # with `latest`, step 8 again
    assert os.listdir() == ["mean"]
    steps = [load_file(path) for path in finished.glob("checkpoints/step_*/model.safetensors")]
    theirs = AutoModelForCausalLM.from_pretrained("mean").state_dict()
    for name in steps[0]:
        assert torch.equal(theirs[name], torch.stack([step[name] for step in steps]).double().mean(0).float())

    call("eval", "eval.model=mean", "eval.output=val.json").ok()  # on its run's text
    assert column(finished, "val_loss")[-1] < read("val.json")["val"]["val_loss"] < column(finished, "loss")[0]
    call("sample", "mean", "--max-tokens=2").ok()
    export(Path("mean"), Path("shared"), "fp32")
    assert "mean of 4 checkpoints" in Path("shared/README.md").read_text()
    call(*small, "init.checkpoint=mean", "run.dir=branch", "train.steps=1", "schedule.warmup=0").ok()
    assert column("branch", "loss")[0] < column(finished, "loss")[0] - 0.3
    call(*small, "init.checkpoint=mean", "init.state=all", "train.steps=9").refused("init.state=weights")


def edited(finished, file, edit):
    """A sound checkpoint, with one JSON file changed."""
    original = finished / "checkpoints/step_00000002"

    def fill(folder):
        shutil.copytree(original, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("state.json"))
        edit(content := read(folder / file))
        write_json(folder / file, content)

    checkpoints.write(Path("other/step"), checkpoints.read_state(original), fill)
    return Path("other/step")


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.json", lambda c: c["codsworth"]["model"].update(rope_theta=5.0), "model.rope_theta is 5.0 in one"),
        ("tokenizer.json", lambda t: t["model"]["vocab"].update(a=98, b=97), "different tokenizers"),
    ],
)
def test_unlike_checkpoints_are_refused(finished, file, edit, message):
    with pytest.raises(UserError, match=message):
        average([finished, edited(finished, file, edit)], Path("mean"))
    assert os.listdir() == ["other"]


def test_a_mean_over_seeds_gets_a_warning(finished, warned):
    shutil.copytree(finished, "other")
    average([finished, Path("other")], Path("quiet"))
    assert not warned
    Path("other/config.yaml").write_text((finished / "config.yaml").read_text().replace("seed: 0", "seed: 1"))
    average([finished, Path("other")], Path("mean"))
    assert len(warned) == 1 and "different seeds" in warned[0]


def test_nothing_is_overwritten_or_left_half_made(finished):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    for paths, output, message in [
        ([finished, finished], "mine", "already exists"),
        ([finished], "mean", "two checkpoints or more"),
        ([finished, Path("mine")], "mean", "mine is not a checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            average(paths, Path(output))
    with pytest.raises(KeyboardInterrupt), atomic_output(Path("mean")) as made:
        made.write_text("half")
        raise KeyboardInterrupt
    assert os.listdir() == ["mine"] and contents(".") == {"mine/notes.txt": b"mine"}


def test_tensors_of_any_type_and_shape_are_written_in_their_shards():
    shards = [
        {"mask": torch.tensor([True, False, True]), "scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)},
        {"count": torch.tensor(7), "half": torch.rand(3, 1).half(), "long": torch.rand(2, CHUNK + 1)},
    ]
    for number, shard in enumerate(shards, 1):
        save_file(shard, f"model-0000{number}-of-00002.safetensors")
    Path("out").mkdir()
    original = TensorFiles(Path(), "model")
    write_weights(Path("out"), original, partial(read_chunks, original), "BF16")
    for number, shard in enumerate(shards, 1):
        expected = {name: x.bfloat16() if x.is_floating_point() else x for name, x in shard.items()}
        torch.testing.assert_close(load_file(f"out/model-0000{number}-of-00002.safetensors"), expected, rtol=0, atol=0)
