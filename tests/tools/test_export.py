import itertools
import json
import os
import resource
import subprocess
from pathlib import Path

import pytest
import torch
from harness import SMALL, call, column, command, read, run, stories, write_jsonl
from safetensors.torch import load_file

from codsworth.errors import UserError
from codsworth.export.gguf_file import write_gguf
from codsworth.export.saved_model import SavedModel
from codsworth.tools.export import export

ANSWERS = {"sky?": "blue", "lemon!": "sour"}
TEXTS = [
    "Story 7: the café's cat found a kite.",
    "  two  spaces,\ttabs\r\n\n\n I'M we've 12345.67 x²! 中文 🙂 e\u0301\u00a0<|endoftext|> end  ",
]


def test_a_loader_that_follows_the_index_reads_only_the_weights(finished):
    checkpoint = finished / "checkpoints/latest"
    listed = read(checkpoint / "model.safetensors.index.json")["weight_map"]
    assert listed == dict.fromkeys(load_file(checkpoint / "model.safetensors"), "model.safetensors")
    assert (checkpoint / "optimizer.safetensors").exists()


def test_a_folder_has_the_model_and_its_card_and_no_more(finished, store):
    from transformers import pipeline

    call("export", finished, "--output", "shared", "--dtype", "bf16").ok()
    assert not [name for name in os.listdir("shared") if name.startswith(("optimizer", "state"))]
    original = load_file(finished / "checkpoints/latest/model.safetensors")
    generate = pipeline("text-generation", "shared")
    assert all(torch.equal(generate.model.state_dict()[name], x.bfloat16()) for name, x in original.items())
    assert generate.model.generation_config.suppress_tokens == list(range(257, 320))
    assert generate("Story", max_new_tokens=3)[0]["generated_text"].startswith("Story")

    card = Path("shared/README.md").read_text()
    assert all(text in card for text in (f"{column(finished, 'val_bpb')[-1]:.4f}", "layers: 2", ".../store", "FLOPs"))
    assert f"  lr: {read(finished / 'checkpoints/latest/state.json')['auto']['lr']}" in card and "lr: auto" not in card
    assert str(store.parent) not in card and Path("shared/curves.png").read_bytes().startswith(b"\x89PNG")
    call("eval", "eval.model=shared", f"data.dir={store}", "eval.max_tokens=2000", "eval.output=val.json").ok()
    assert read("val.json")["val"]["val_loss"] == pytest.approx(column(finished, "val_loss")[-1], abs=0.01)
    with pytest.raises(UserError, match="shared already exists"):
        export(finished, Path("shared"), "fp32")


def test_a_card_does_not_claim_a_later_steps_scores(finished):
    export(finished / "checkpoints/step_00000002", Path("early"), "fp32")
    assert "had not been scored" in Path("early/README.md").read_text()


def test_gguf_holds_the_weights_without_the_padding(finished):
    from gguf import GGUFReader, dequantize

    export(finished, Path("model.gguf"), "bf16")
    tensors = {
        one.name: torch.tensor(dequantize(one.data, one.tensor_type)) for one in GGUFReader("model.gguf").tensors
    }
    original = load_file(finished / "checkpoints/latest/model.safetensors")
    assert torch.equal(tensors["token_embd.weight"], original["model.embed_tokens.weight"][:257].bfloat16().float())
    assert torch.equal(tensors["output_norm.weight"], original["model.norm.weight"]) and len(tensors) == len(original)


@pytest.mark.parametrize("output", ["shared", "model.gguf"])
def test_a_full_disk_is_named_and_leaves_nothing(finished, output):
    def export_with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        command(["export", finished, "--output", output])

    run(export_with_little_room).refused(f"{output} cannot be written", code=1)
    assert not os.listdir()


def test_gguf_is_refused_for_what_llama_cpp_would_compute_otherwise(finished):
    from tokenizers.normalizers import NFC

    for kind, message in (("codsworth-edited", "a model of your own"), ("gpt2", "convert_hf_to_gguf")):
        (model := SavedModel(finished)).config["model_type"] = kind
        with pytest.raises(UserError, match=message):
            write_gguf(model, Path("model.gguf"), "fp32")
    (model := SavedModel(finished)).tokenizer.backend.normalizer = NFC()
    with pytest.raises(UserError, match="split text as GPT-2's does"):
        write_gguf(model, Path("model.gguf"), "fp32")


def llama(program, *arguments):
    command = [f"llama-{program}", "-m", "model.gguf", *arguments]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode()


def greedy(model, inputs):
    """None where two tokens nearly tie, since llama.cpp keeps its keys and values in 16 bits."""
    out = model.generate(**inputs, max_new_tokens=18, do_sample=False, output_scores=True, return_dict_in_generate=True)
    best, second = torch.cat(out.scores).topk(2).values.T
    return out.sequences[0, -len(out.scores) :].tolist() if (best - second).min() > 0.03 else None


@pytest.mark.llama
@pytest.mark.parametrize(
    ("tokenizer", "dtype", "keys"),
    [
        ("bytes", "fp32", ["model.rope_theta=50", "train.steps=150"]),
        ("bpe", "bf16", ["data.vocab_size=400", "model.tied=false", "model.head_dim=16"]),
        ("distilbert/distilgpt2", "fp32", ["train.global_batch=4"]),
    ],
)
def test_llama_cpp_gives_the_ids_and_the_continuation_that_transformers_does(tokenizer, dtype, keys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    data = [f"data.source={write_jsonl('stories.jsonl', stories(600))}", f"data.tokenizer={tokenizer}"]
    call("train", *SMALL, *data, "train.steps=50", *keys, "run.dir=run").ok()
    call("export", "run", "--output", "model.gguf", "--dtype", dtype).ok()
    theirs = AutoTokenizer.from_pretrained("run/checkpoints/latest")
    for text in TEXTS:
        ids = llama("tokenize", "--ids", "--no-escape", "--no-parse-special", "-p", text)
        assert json.loads(ids) == theirs.encode(text)

    model = AutoModelForCausalLM.from_pretrained("run/checkpoints/latest")
    prompts = [" ".join(story.split()[2:5]) for story in stories(100, seed=1)]
    answers = ((prompt, greedy(model, theirs(prompt, return_tensors="pt"))) for prompt in dict.fromkeys(prompts))
    clear = list(itertools.islice(((prompt, ids) for prompt, ids in answers if ids and len(set(ids)) > 3), 4))
    assert len(clear) == 4
    for prompt, ids in clear:
        assert llama("simple", "-n", "18", prompt) == f"{prompt}{theirs.decode(ids, skip_special_tokens=True)}\n"


@pytest.mark.llama
def test_llama_cpp_chats_with_the_template_and_stops_where_the_turn_ends():
    from transformers import pipeline

    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in ANSWERS.items()]
    chats = [{"messages": messages} for messages in turns]
    files = [
        f"data.source={write_jsonl('chat.jsonl', chats * 200)}",
        f"data.val_source={write_jsonl('v.jsonl', chats)}",
    ]
    data = [*files, "data.text_field=messages", "data.tokenizer=bytes", "data.packing=padded"]
    call("train", *SMALL, *data, "train.seq_len=48", "train.steps=100", "run.dir=run").ok()
    call("export", "run", "--output", "model.gguf").ok()
    talk = pipeline("text-generation", "run/checkpoints/latest", do_sample=False, max_new_tokens=12)
    for (asked, answer), question in zip(turns, ANSWERS):
        assert talk([asked])[0]["generated_text"][-1] == answer
        # llama-completion will not do: it prints from a thread, and can exit before that has finished.
        once = ["--single-turn", "--simple-io", "--no-show-timings", "--offline", "--temp", "0", "-n", "12", "-t", "1"]
        said = llama("cli", "--jinja", *once, "-p", question)
        assert said.split()[-4:] == [">", question, answer["content"], "Exiting..."]
