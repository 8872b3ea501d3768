import json
from pathlib import Path

import pytest
import torch
import transformers
from harness import assert_same_run, column, compose, read, run, same_weights
from safetensors.torch import load_file, save_file

from codsworth.config.schema import ModelConfig
from codsworth.data.tokenizer import load_tokenizer
from codsworth.errors import UserError
from codsworth.model import storage
from codsworth.model.creation import check_takes_masks, create_model
from codsworth.model.kernels import document_mask
from codsworth.model.loss import ModelWithLoss
from codsworth.model.pretrained import load_pretrained
from codsworth.training.staging import check_base_can_change, set_context
from codsworth.tuning.footprint import Footprint, OptimizerMemory
from codsworth.tuning.hardware import ComputeMode

SHAPE = {"vocab_size": 320, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"eos_token_id": 256, "bos_token_id": 256, "pad_token_id": None}
WIDE = SHAPE | {"intermediate_size": 48}
LLAMA_LIKE = WIDE | {"num_key_value_heads": 2, "head_dim": 8}
ROUTED = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
ARCHITECTURES = {  # with whether the loss can be chunked
    "llama": (LLAMA_LIKE, True),
    "mistral": (LLAMA_LIKE | {"sliding_window": 4}, True),
    "qwen2": (LLAMA_LIKE | {"tie_word_embeddings": True}, True),
    "olmo2": (LLAMA_LIKE, True),
    "gemma2": (LLAMA_LIKE | {"final_logit_softcapping": 30.0}, False),
    "granite": (LLAMA_LIKE | {"logits_scaling": 8.0}, False),
    "phi": (WIDE, False),
    "gpt2": (SHAPE, True),
    "gpt_neox": (WIDE, True),
    "opt": (SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 16}, True),
    "bloom": (SHAPE, True),
    "mamba": (SHAPE | {"state_size": 4}, True),
    "mixtral": (LLAMA_LIKE | ROUTED | {"num_local_experts": 4}, True),
    "qwen3_moe": (LLAMA_LIKE | ROUTED | {"num_experts": 4, "moe_intermediate_size": 16}, True),
}


def saved(kind, settings=None, folder="base"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(settings or ARCHITECTURES[kind][0]))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer("bytes").save(Path(folder))
    return folder


@pytest.fixture
def bare(small):
    return [word for word in small if not word.startswith("model.")]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_model_trains_on_its_authors_loss_and_is_saved_under_their_names(kind):
    loaded = create_model(ModelConfig(name=saved(kind)), 257, 16)
    module, ids = ModelWithLoss(loaded.model, chunk=5).train(), torch.randint(1, 256, (1, 13))
    inputs, targets, routed = ids[:, :-1], ids[:, 1:].contiguous(), "num_experts_per_tok" in ARCHITECTURES[kind][0]
    outputs = module(inputs, targets)
    loss = module.backward(outputs, targets, 1 / 12).sum()
    assert module.chunked == ARCHITECTURES[kind][1]

    theirs = transformers.AutoModelForCausalLM.from_pretrained("base").eval()
    output = theirs(inputs, use_cache=False, **({"output_router_logits": True} if routed else {}))
    expected = torch.nn.functional.cross_entropy(output.logits[0], targets[0]) + (
        0.5 * output.aux_loss if routed else 0
    )
    expected.backward()
    torch.testing.assert_close(loss / 12, expected)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (loaded.model, theirs)))
    gains = sum(parameter.numel() for parameter, role in loaded.model.roles().items() if role == "gain")
    assert gains < 0.06 * theirs.num_parameters()

    Path("out").mkdir()
    storage.save(Path("out"), loaded, loaded.state_dict(), 256)
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("base/model.safetensors"))


def test_attentions_flops_go_by_the_heads_and_not_the_width():
    model = create_model(ModelConfig(name=saved("qwen3", LLAMA_LIKE | {"head_dim": 16})), 257, 16).model
    assert model.flops_per_token(1) - model.flops_per_token(0) == 12 * 2 * 4 * 16  # PaLM's 12 L H Q T


def test_only_the_chosen_experts_count_as_flops():
    def flops(kind, settings):
        return create_model(ModelConfig(name=saved(kind, settings)), 257, 16).model.flops_per_token(16)

    routers = 6 * 2 * 32 * 4
    assert flops("mixtral", None) == flops("llama", LLAMA_LIKE | {"intermediate_size": 2 * 48}) + routers


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_a_local_model_trains_on_any_ranks_and_resumes(bare, kind):
    Path(saved(kind), "preprocessor_config.json").write_text("{}")
    command = [*bare, "model=pretrained", "model.name=base", "train.activation_checkpointing=1", "data.packing=padded"]
    run([*command, "run.dir=whole", "train.micro_batch=3"], ranks=2).ok()
    for stop in (3, "null"):
        run([*command, "run.dir=broken", "train.micro_batch=3", f"train.stop_at={stop}"], ranks=2).ok()
    run([*command, "run.dir=alone"]).ok()
    assert same_weights("whole", "broken") and column("whole", "loss")[-1] < column("whole", "loss")[0]
    assert_same_run("whole", "alone")
    assert column("whole", "extra_loss") == pytest.approx(column("alone", "extra_loss"), abs=1e-3)
    assert all(column("whole", "extra_loss")) == (kind == "mixtral")
    assert Path("whole/checkpoints/latest/preprocessor_config.json").exists()


def test_stock_trains_an_architecture_from_its_config_alone(bare):
    transformers.LlamaConfig(**LLAMA_LIKE | {"vocab_size": 100, "eos_token_id": 2}).save_pretrained("shape")
    command = [*bare, "model=stock", "model.name=shape", "model.rope_theta=5e5"]
    for folder, stop in (("whole", "null"), ("broken", 3), ("broken", "null")):
        run([*command, f"run.dir={folder}", f"train.stop_at={stop}"]).ok()
    assert same_weights("whole", "broken") and column("whole", "loss")[-1] < column("whole", "loss")[0] - 1
    settings = read("whole/checkpoints/latest/config.json")
    assert (settings["vocab_size"], settings["eos_token_id"], settings["rope_parameters"]["rope_theta"]) == (
        320,
        256,
        5e5,
    )
    assert run(["sample", "whole", "Story", "--max-tokens=5"]).ok().output.startswith("Story")


def test_added_tokens_get_rows_and_limits_are_the_models_own():
    small_table = ModelConfig(name=saved("llama", LLAMA_LIKE | {"vocab_size": 257, "max_position_embeddings": 16}))
    assert create_model(small_table, 260, 16).model(torch.tensor([[259]])).shape[-1] == 260
    with pytest.raises(UserError, match=r"context of 16.*model\.rope_theta"):
        create_model(small_table, 257, 32)
    assert create_model(ModelConfig(name="base", rope_theta=1e6), 257, 32).model.context_limit == 32
    assert create_model(ModelConfig(name=saved("bloom", folder="alibi")), 257, 4096).context == 4096
    with pytest.raises(UserError, match="no rotary positions"):
        create_model(ModelConfig(name="alibi", rope_theta=1e6), 257, 16)


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(UserError, match="can see the future"):
        create_model(ModelConfig(name=saved("bert", WIDE)), 257, 16)
    with pytest.raises(UserError, match="can see the future"):
        storage.load("base", False)
    assert create_model(ModelConfig(name=saved("bert", WIDE | {"is_decoder": True})), 257, 16).vocab_size == 320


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
    from codsworth.checkpoint.run_dir import RunDir
    from codsworth.data.dataset import TrainData

    name = "distilbert/distilgpt2"
    shape = ["train.steps=4", "train.seq_len=32", "train.global_batch=2", "schedule.warmup=0", "eval.max_tokens=200"]
    shape.append("train.precision=fp32")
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
    folder = RunDir(Path("run"))
    rows = TrainData(folder.corpus(), folder.config()).dataset(1).locate(1)
    ids = torch.tensor([folder.corpus().train[0].read(*span).tolist() for _, [span] in rows])
    expected = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
    assert column("run", "loss")[0] == pytest.approx(expected, abs=1e-4)
    assert column("run", "val_loss")[-1] < column("run", "val_loss")[0]


def test_the_tuner_sees_the_activations_of_experts_that_are_never_cast():
    loaded = create_model(ModelConfig(name=saved("mixtral", LLAMA_LIKE | {"num_local_experts": 64})), 257, 16)
    config, rows = compose(["train.seq_len=16"]), []
    for precision in ("fp32", "bf16"):
        mode = ComputeMode(torch.device("cpu"), precision)
        module = ModelWithLoss(loaded.model, mode.dtype)
        rows.append(Footprint(module, 320, OptimizerMemory(0, 0, 0), mode, config, 1, 16).block)
    assert rows[1] > rows[0] / 2 > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox"])
def test_masked_documents_in_one_row_are_as_if_each_were_alone(kind):
    loaded = create_model(ModelConfig(name=saved(kind)), 257, 16)
    check_takes_masks(loaded)
    model, ids, positions = loaded.model.eval(), torch.randint(256, (1, 16)), torch.tensor([[*range(5), *range(11)]])
    alone = torch.cat([model(ids[:, :5]), model(ids[:, 5:])], 1)
    torch.testing.assert_close(model(ids, positions, document_mask(positions)), alone, atol=1e-5, rtol=0)
    assert not torch.allclose(model(ids), alone, atol=1e-4)


@pytest.mark.parametrize(("kind", "cause"), [("mamba", "does not follow a mask"), ("mistral", "sliding window of 4")])
def test_a_model_that_a_mask_cannot_confine_is_refused(kind, cause):
    with pytest.raises(UserError, match=cause):
        check_takes_masks(create_model(ModelConfig(name=saved(kind)), 257, 16))


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "gemma3_text"])
def test_a_new_base_in_mid_run_equals_being_built_with_it(kind):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if kind == "gemma3_text" else {}
    name = saved(kind, LLAMA_LIKE | layers | {"initializer_range": 0.5, "rotary_pct": 1.0})
    loaded, built = (create_model(ModelConfig(name=name, rope_theta=base), 257, 16) for base in (1e4, 30.0))
    ids = torch.randint(256, (1, 16))
    assert not torch.allclose(loaded.model(ids), built.model(ids), atol=1e-3)
    check_base_can_change(loaded, 30.0)
    set_context(loaded, 16, 30.0)
    assert torch.equal(loaded.model(ids), built.model(ids))


def with_tensors(folder, tensors, **settings):
    save_file(load_file(f"{folder}/model.safetensors") | tensors, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(read(f"{folder}/config.json") | settings))


@pytest.mark.parametrize("may_shard", [False, True])
@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp.up_proj.weight_scale", "model.layers.2.mlp.up_proj.weight", "lm_head.bias"]
)
def test_a_tensor_that_would_change_the_maths_is_never_ignored(name, may_shard):
    with_tensors(saved("llama"), {name: torch.ones(1)})
    with pytest.raises(UserError, match=f"holds {name}, which its architecture has no place for"):
        storage.init_weights(create_model(ModelConfig(name="base"), 257, 8, may_shard=may_shard), 0)


def test_an_extra_head_is_dropped_along_with_its_config_entry_and_the_context_is_the_models_own(small):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
    saved("llama", LLAMA_LIKE | {"max_position_embeddings": 16, "rope_parameters": yarn})
    with_tensors("base", {"model.layers.2.eh_proj.weight": torch.ones(2, 2)}, num_nextn_predict_layers=1)
    keys = [word for word in small if not word.startswith(("model.", "train.seq_len"))]
    keys += ["model=pretrained", "model.name=base", "train.steps=1", "run.dir=run"]
    assert "model.layers.2.eh_proj.weight" in run(keys).ok().output and column("run", "tokens") == [14 * 64]
    settings = read("run/checkpoints/latest/config.json")
    assert (settings["num_nextn_predict_layers"], settings["rope_parameters"]) == (0, yarn)
    run([*keys, "train.seq_len=65", "run.dir=longer"]).refused("has a context of 64")
    run(["train", "init.checkpoint=run", "train.steps=1", "eval.max_tokens=99", "run.dir=branch"]).ok()
    assert read("branch/checkpoints/latest/config.json") == settings


def test_quantized_models_and_adapters_are_refused_as_what_they_are():
    with_tensors(saved("llama"), {}, quantization_config={"quant_method": "gptq", "bits": 4})
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text("{}")
    for name, words in (("base", "quantized model"), ("lora", "LoRA")):
        run(["train", "model=pretrained", f"model.name={name}"]).refused(words)
        run(["sample", name]).refused(words)
