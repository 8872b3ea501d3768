import json
from pathlib import Path

import pytest
import torch
import transformers
from harness import column, run, same_weights

from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.model.loss import Objective
from codsworth.model.pretrained import Pretrained, load_pretrained

SHAPE = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_LIKE = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2, "eos_token_id": 256, "bos_token_id": 256}


@pytest.mark.parametrize(
    ("config", "chunked"),
    [
        (transformers.LlamaConfig(**LLAMA_LIKE), True),
        (transformers.Gemma2Config(**LLAMA_LIKE, head_dim=8, final_logit_softcapping=30.0), False),
        (transformers.GraniteConfig(**LLAMA_LIKE, logits_scaling=8.0), False),
    ],
)
def test_the_loss_is_the_models_own(config, chunked):
    torch.manual_seed(0)
    inner, ids = transformers.AutoModelForCausalLM.from_config(config), torch.randint(1, 256, (2, 12))
    objective = Objective(Pretrained(inner), 5)
    assert objective.chunked == chunked
    torch.testing.assert_close(objective(ids[:, :-1], ids[:, 1:]) / 22, inner(ids, labels=ids).loss)


@pytest.mark.parametrize(
    "config", [transformers.GPT2Config(**SHAPE), transformers.GPTNeoXConfig(**SHAPE, intermediate_size=48)]
)
def test_a_local_model_trains_and_resumes_in_the_same_loop(small, store, config):
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    load_tokenizer(store).save(Path("base"))
    command = [*small, "model=pretrained", "model.name=base", "train.activation_checkpointing=1"]
    run([*command, "run.dir=whole"]).ok()
    run([*command, "run.dir=broken", "train.stop_at=3"]).ok()
    run([*command, "run.dir=broken"]).ok()
    assert same_weights("whole", "broken") and column("whole", "loss")[-1] < column("whole", "loss")[0]
    _, report = transformers.AutoModelForCausalLM.from_pretrained("whole/checkpoints/latest", output_loading_info=True)
    assert not any(report.values())


def test_remote_code_does_not_run_unasked():
    Path("foreign").mkdir()
    Path("foreign/custom.py").write_text("open('ran', 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    Path("foreign/config.json").write_text(json.dumps({"model_type": "foreign", "auto_map": auto_map}))
    with pytest.raises(UserError, match=r"model\.trust_remote_code"):
        load_pretrained("foreign", trust_code=False)
    assert not Path("ran").exists()


@pytest.mark.slow
def test_distilgpt2_starts_at_its_own_loss_and_lowers_it(store):
    from codsworth.data.batches import Samples
    from codsworth.run.folder import RunFolder

    name = "distilbert/distilgpt2"
    shape = ["train.steps=4", "train.seq_len=32", "train.global_batch=2", "schedule.warmup=0", "eval.max_tokens=200"]
    run(
        [
            "train",
            "model=pretrained",
            f"model.name={name}",
            f"data.source={store.parent}/stories.jsonl",
            *shape,
            "run.dir=run",
        ]
    ).ok()
    samples = Samples(RunFolder(Path("run")).corpus(), RunFolder(Path("run")).config())
    ids = torch.tensor([samples.read(span).tolist() for span in samples.spans(1)])
    expected = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
    assert column("run", "loss")[0] == pytest.approx(expected, abs=1e-4)
    assert column("run", "val_loss")[-1] < column("run", "val_loss")[0]
