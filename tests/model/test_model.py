from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import column, compose, edited_copy, metrics, read, run
from models import fresh_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from codsworth.config.schema import ModelConfig
from codsworth.data.dataset import Collator, as_sample
from codsworth.data.tokenizer import load_tokenizer
from codsworth.model import kernels, storage
from codsworth.model.checks import has_plain_head
from codsworth.model.identity import identify, qwen3_logits
from codsworth.model.interface import parameter_count
from codsworth.model.kernels import document_mask, rms_norm
from codsworth.model.loss import (
    IGNORE_INDEX,
    ModelWithLoss,
    cross_entropy,
    cross_entropy_grad,
    fusable_cross_entropy,
    fusable_cross_entropy_grad,
)
from codsworth.model.transformer import Transformer

SHAPE = ModelConfig(layers=2, width=32, heads=4, kv_heads=2, head_dim=8, ffn=48)


@pytest.mark.parametrize(
    ("size", "vocab", "count"),
    [
        ("tiny", 320, 894_336),
        ("30m", 50304, 29_939_328),
        ("124m", 50304, 123_588_864),
        ("350m", 50304, 354_727_936),
        ("1b", 50304, 1_011_423_232),
    ],
)
def test_sizes(size, vocab, count):
    with torch.device("meta"):
        model = Transformer(compose([f"model={size}"]).model, vocab)
    assert parameter_count(model) == count
    assert size != "350m" or round(model.flops_per_token(2048) / 1e9, 2) == 2.32


@pytest.mark.parametrize(
    "overrides", [["model.tied=true", "data.tokenizer=bytes"], ["model.tied=false", "data.vocab_size=400"]]
)
def test_a_checkpoint_is_a_stock_qwen3(small, store, overrides):
    run([*small, "data.dir=own", f"data.source={store.parent}/stories.jsonl", "run.dir=run", *overrides]).ok()
    folder = "run/checkpoints/latest"
    stock, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(stock).__name__ == "Qwen3ForCausalLM" and not any(report.values())
    text = "Zoë hid  a kite.\n\t日本語 <|endoftext|> it's 1234"
    ids = AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert ids == load_tokenizer("own").encode([text])[0].tolist()
    ours, batch = storage.load(folder, False), torch.tensor([ids])
    assert isinstance(ours.model, Transformer)
    torch.testing.assert_close(ours.model(batch), stock(batch).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        qwen3_logits(ours.config, ours.model.state_dict(), batch), stock(batch).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("chunk", [1, 7, 1000])
def test_the_chunked_loss_and_its_gradients_are_the_plain_ones_and_accumulate(chunk, tied):
    torch.manual_seed(0)
    model, (inputs, targets) = fresh_model(replace(SHAPE, tied=tied)).model, torch.randint(64, (2, 3, 11))
    targets[0, 4:] = targets[2] = IGNORE_INDEX
    plain = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    module = ModelWithLoss(model, chunk=chunk)
    losses = [module.backward(module(inputs, targets), targets, scale)[0] for scale in (0.1, 0.2)]
    assert module.chunked
    torch.testing.assert_close([*losses, module.sequence_losses(inputs, targets).sum()], [plain] * 3)
    grads = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(grads, torch.autograd.grad(plain * 0.3, list(model.parameters())))


@pytest.mark.parametrize("chunked", [True, False])
def test_an_auxiliary_loss_gets_its_gradient_from_autograd_and_skips_padding(monkeypatch, chunked):
    monkeypatch.setattr("codsworth.model.loss.auxiliary_loss", lambda logits, *_: 0.1 * logits.logsumexp(-1).square())
    torch.manual_seed(0)
    model, (inputs, targets) = Transformer(replace(SHAPE, tied=False), 64), torch.randint(64, (2, 3, 11))
    targets[0, 4:] = IGNORE_INDEX
    logits = model(inputs)[targets != IGNORE_INDEX]
    plain = (
        F.cross_entropy(logits, targets[targets != IGNORE_INDEX], reduction="sum"),
        0.1 * logits.logsumexp(-1).square().sum(),
    )
    module = ModelWithLoss(model, chunk=7, config=SHAPE)
    module.chunked = chunked
    torch.testing.assert_close(module.backward(module(inputs, targets), targets, 0.3), torch.stack(plain))
    grads = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(grads, torch.autograd.grad(0.3 * sum(plain), list(model.parameters())))


def test_a_batch_with_nothing_to_learn_stays_finite():
    module, inputs = ModelWithLoss(Transformer(SHAPE, 64)), torch.zeros(2, 5, dtype=torch.long)
    targets = torch.full_like(inputs, IGNORE_INDEX)
    assert module.backward(module(inputs, targets), targets, 1.0).tolist() == [0, 0]
    assert not any(parameter.grad.any() for parameter in module.parameters())


def test_the_fast_kernels_equal_the_plain_ones():
    torch.manual_seed(0)
    logits, targets = torch.randn(5, 9), torch.randint(9, (5, 1))
    logits[0] *= 1000  # so that probabilities underflow
    for some, scale in ((logits, None), (logits.bfloat16(), None), (logits.half(), torch.tensor(8.0))):
        expected = fusable_cross_entropy_grad(some, targets, scale)
        torch.testing.assert_close(cross_entropy_grad(some.clone(), targets, scale), expected)
        for losses in (fusable_cross_entropy, cross_entropy):
            torch.testing.assert_close(losses(some.clone(), targets[:, 0]), expected[0][:, 0])
    x, weight, push = torch.randn(2, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True), torch.randn(2, 3, 8)
    outputs = rms_norm(x, weight, 0.1), F.rms_norm(x, (8,), weight, 0.1)
    torch.testing.assert_close(*((out, torch.autograd.grad(out, (x, weight), push)) for out in outputs))


def test_with_masking_a_document_ignores_its_neighbours():
    torch.manual_seed(0)
    model, document = Transformer(SHAPE, 64), [5, 6, 7, 8, 0]
    row = torch.tensor([9, 9, 9, 0, *document, 3, 3]).numpy()
    inputs, _, positions, starts, *_ = Collator(end_id=0, mask_documents=True)([as_sample(row)] * 2)
    alone = model(torch.tensor([document]))[0]
    torch.testing.assert_close(model(inputs, positions, document_mask(positions))[1, 4:9], alone)
    assert not torch.allclose(model(inputs)[1, 4:9], alone, atol=1e-3)
    assert starts.tolist() == [0, 4, 9, 10, 14, 19, 20]


def test_a_logit_cap_changes_the_identity_and_the_loss(monkeypatch):
    before, plain = identify(SHAPE, 32), Transformer.forward
    monkeypatch.setattr(Transformer, "forward", lambda *args: 50 * torch.tanh(plain(*args) / 50))
    after = identify(SHAPE, 32)
    assert before.is_qwen3 and not after.is_qwen3 and not after.matches(before.probe)
    assert not has_plain_head(Transformer(SHAPE, 64))


@pytest.mark.parametrize(
    "edit",
    [
        ("F.silu", "F.gelu"),
        pytest.param(
            ("config.ffn, bias=False)\n        self.down", "config.ffn)\n        self.down"), marks=pytest.mark.slow
        ),
    ],
)
def test_an_edited_model_works_but_never_passes_for_another(small, edit):
    edited = edited_copy("model/transformer.py", *edit)
    run([*small, "run.dir=old", "train.stop_at=2"]).ok()
    before = load_file("old/checkpoints/latest/model.safetensors")
    edited(*small, "run.dir=old").refused("different model", "run.tag")
    assert len(metrics("old")) == 2 and before.keys() == load_file("old/checkpoints/latest/model.safetensors").keys()

    edited(*small, "run.dir=new", "train.stop_at=4").ok()
    edited(*small, "run.dir=new").ok()
    assert len(metrics("new")) == 8 and Path("new/checkpoints/latest/transformer.py").exists()
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained("new/checkpoints/latest", trust_remote_code=False)
    sample = ["sample", "new", "Story", "--max-tokens=20"]
    run(sample).refused("--trust-remote-code")
    assert run([*sample, "--trust-remote-code"]).ok().output == edited(*sample).ok().output


@pytest.mark.parametrize("tied", [True, False])
def test_an_ablation_with_its_own_key_travels(small, tied):
    """It adds a config key, a buffer, and a change to a kernel. This checkout has none of the three."""
    edited = edited_copy(
        ("config/schema.py", "    tied: bool", '    tilt: float = recipe(0.0, "Tilts the MLP")\n    tied: bool'),
        ("model/kernels.py", "return out.transpose(1, 2)", "return out.transpose(1, 2).tanh()"),
        ("model/transformer.py", "* self.up_proj(x))", "* self.up_proj(x) * self.slope)"),
        (
            "model/transformer.py",
            "        self.gate_proj =",
            '        self.register_buffer("slope", 1 + config.tilt * torch.arange(config.ffn), False)\n'
            "        self.gate_proj =",
        ),
    )
    edited(*small, "run.dir=run", "model.tilt=0.1", f"model.tied={tied}").ok()
    run(["eval", "eval.model=run", "model.trust_remote_code=true", "eval.max_tokens=2000", "eval.output=v"]).ok()
    assert read("v")["val"]["val_loss"] == pytest.approx(column("run", "val_loss")[-1], abs=1e-5)
    folder, ids = "run/checkpoints/latest", torch.arange(60, 80)[None]
    assert (
        "import codsworth" not in (code := Path(folder, "transformer.py").read_text()) and "from codsworth" not in code
    )

    def in_transformers():
        model, report = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
        padded = F.pad(ids, (3, 0))
        more = model.generate(padded, attention_mask=padded > 0, max_new_tokens=2, do_sample=False)[0, -2:]
        states = model(ids, output_hidden_states=True).hidden_states
        assert len(states) == 3 and torch.equal(model.net.lm_head(states[-1]), model(ids).logits)
        return report, model(ids).logits.detach(), more

    report, logits, more = run(in_transformers, env={"HF_HOME": Path("hub").resolve()}).ok().values[0]
    ours = storage.load(folder, True).model
    torch.testing.assert_close(logits, ours(ids))
    assert not any(report.values()) and torch.equal(ours(torch.cat([ids[0], more[:1]])[None])[0, -2:].argmax(-1), more)


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("length", [kernels.SHORT_SEQUENCE, kernels.SHORT_SEQUENCE + 1])
def test_attention_in_bf16_follows_fp32_with_and_without_the_fused_kernel(kv_heads, length):
    torch.manual_seed(0)
    given = [torch.randn(2, length, heads, 16).bfloat16() for heads in (4, kv_heads, kv_heads)]
    grad = torch.randn_like(given[0])
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [x.to(dtype).detach().requires_grad_() for x in given]
        out = kernels.attend(*inputs, None, 0.0)
        results.append([out, *torch.autograd.grad(out, inputs, grad.to(dtype))])
    for half, full in zip(*results):
        assert (half - full).norm() < 0.02 * full.norm()
