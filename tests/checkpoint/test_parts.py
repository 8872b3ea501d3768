import json
import math
import random
from pathlib import Path

import numpy as np
import torch
from harness import column, command, read, run, same_weights
from transformers import AutoModelForCausalLM

from codsworth.checkpoint.checkpoints import Unpacked, pack
from codsworth.model.tensor_files import TensorFiles, write_tensors


def test_state_comes_back_with_its_types():
    plain = {
        "draws": random.Random(0).getstate(),
        "odd": [{3: {"a"}, (1, 2): b"\xff"}, {"$set": -math.inf}, None, True],
    }
    tensors = {"top": torch.ones(2, dtype=torch.bfloat16), "deep": [{"a": torch.tensor(3)}], "array": np.arange(3)}
    values, stored = pack("test", plain | tensors | {"scalar": np.float32(0.5)})
    write_tensors(Path(), "test", stored)
    back = dict(Unpacked(json.loads(json.dumps(values, allow_nan=False)), TensorFiles(Path(), "test")))
    assert {name: back.pop(name) for name in plain} == plain and type(back.pop("scalar")) is np.float32
    torch.testing.assert_close(back, tensors)


def test_a_large_checkpoint_is_shards_with_an_index_and_resumes(small, finished):
    def sharded(*overrides):
        from codsworth.model import tensor_files

        tensor_files.SHARD_BYTES = 30_000
        command([*small, "run.dir=run", *overrides])

    run(lambda: sharded("train.stop_at=3"), ranks=1).ok()
    folder = Path("run/checkpoints/latest")
    assert len(list(folder.glob("model-*-of-*"))) > 1 and len(list(folder.glob("optimizer-*-of-*"))) > 1
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    run([*small, "run.dir=run"]).ok()
    assert same_weights("run", finished) and column("run", "loss") == column(finished, "loss")


def test_the_index_leads_other_loaders_to_the_weights_alone(finished):
    folder = finished / "checkpoints/latest"
    weight_map = read(folder / "model.safetensors.index.json")["weight_map"]
    assert weight_map == dict.fromkeys(TensorFiles(folder, "model"), "model.safetensors") != {}
