import itertools
import json
import os
import re
import resource
import signal
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import SMALL, call, column, command, free_port, read, run, stories, until, write_jsonl
from safetensors.torch import load_file

from codsworth.errors import UserError
from codsworth.export.gguf_file import write_gguf
from codsworth.export.saved_model import SavedModel
from codsworth.files import atomic_output
from codsworth.tools.export import export

ANSWERS = {"sky?": "blue", "lemon!": "sour"}
TEXTS = [
    "Story 7: the café's cat found a kite.",
    "  two  spaces,\ttabs\r\n\n\n I'M we've 12345.67 x²! 中文 किताबें வீடு 🙂 e\u0301\u00a0<|endoftext|> end  ",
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


def test_a_card_names_climbmixs_licence_for_its_store_and_for_a_branch_too(small, finished):
    write_jsonl("climbmix/shard_00000.jsonl", stories(60))
    call("prepare", "data.source=climbmix", "data.tokenizer=bytes", "data.dir=tokens").ok()
    call(*small, "data.dir=tokens", "run.dir=parent").ok()
    call(*small, "init.checkpoint=parent", "run.dir=branch").ok()
    for index, folder in enumerate((Path("parent"), Path("branch"), finished)):
        export(folder, Path(f"shared{index}"), "fp32")
        assert ("non-commercial" in Path(f"shared{index}/README.md").read_text()) == (folder != finished)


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
    with pytest.raises(UserError, match="split text as bytes, bpe and GPT-2's do"):
        write_gguf(model, Path("model.gguf"), "fp32")


def llama(program, *arguments):
    command = [f"llama-{program}", "-m", "model.gguf", *arguments]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace")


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
        f"data.val_source={write_jsonl('v.jsonl', [{'messages': turns[0] + turns[1]}])}",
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


def test_a_card_shows_only_what_is_safe_to_publish_and_code_only_what_ran(small, store):
    write_jsonl("clients/acme/notes.jsonl", stories(40, 3))
    Path("conf/experiment").mkdir(parents=True)
    for name in ("mine", "private"):
        Path(f"conf/experiment/{name}.yaml").write_text("# @package _global_\nseed: 1")
        Path(f"conf/experiment/{name}.yaml").chmod(0o600)
    keys = [f"data.mixture=[{{dir:{store}}},{{source:clients/acme/notes.jsonl,weight:0}}]", "+experiment=mine"]
    keys += ["train.stages=[{from_step:5,weights:[1,1]}]", "+callbacks.witness._target_=parts.Witness"]
    call(*small, *keys, "run.dir=run").ok()
    assert [(path.name, path.stat().st_mode & 0o77) for path in Path("run/code/conf/experiment").iterdir()] == [
        ("mine.yaml", 0)
    ]
    export(Path("run"), Path("shared"), "fp32")
    card = Path("shared/README.md").read_text()
    assert "acme" not in card and "witness" not in card and re.search(r"notes.jsonl *\| *0.25 ", card)


@pytest.mark.parametrize("make", [Path.touch, lambda path: write_jsonl(path / "a", ["a"])], ids=["file", "folder"])
def test_of_two_writers_to_one_name_the_later_is_refused(make):
    with pytest.raises(UserError, match="out already exists"), atomic_output(Path("out")) as later:
        make(later)
        with atomic_output(Path("out")) as quicker:
            make(quicker)
    assert os.listdir() == ["out"]


def test_a_term_leaves_nothing_of_an_export(finished):
    def stopped_half_way():
        with mock.patch("codsworth.tools.export.write_card", lambda *_: os.kill(os.getpid(), signal.SIGTERM)):
            command(["export", finished, "--output", "out"])

    assert run(stopped_half_way).codes == [128 + signal.SIGTERM] and not os.listdir()


@pytest.mark.llama
def test_llama_cpp_builds_the_prompt_that_transformers_does():
    from transformers import AutoTokenizer

    rows = [{"prompt": f"Say {n}.", "text": f"{n}."} for n in range(30)]
    keys = [f"data.source={write_jsonl('chat.jsonl', rows)}", "data.prompt_field=prompt", "data.vocab_size=280"]
    call("train", *SMALL, *keys, "train.steps=1", "run.dir=run").ok()
    call("export", "run", "--output", "model.gguf").ok()
    theirs = AutoTokenizer.from_pretrained("run/checkpoints/latest")
    parameters = {"type": "object", "properties": {"a": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds é", "parameters": parameters}}]
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say 7."}]
    answered = [*messages, {"role": "assistant", "content": "", "tool_calls": [made]}, {"role": "tool", "content": "3"}]
    port = free_port()

    def ask(route, **body):
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", route, json.dumps(body))
            return (response := connection.getresponse()).status != 503 and json.load(response)

    options = ["--host", "127.0.0.1", "--port", str(port), "--jinja", "--offline", "-t", "1"]
    with subprocess.Popen(["llama-server", "-m", "model.gguf", *options], stderr=subprocess.DEVNULL) as server:
        try:
            until(lambda: ask("/tokenize", content="a"))
            for given in ({"messages": messages}, {"messages": answered, "tools": tools}):
                expected = theirs.apply_chat_template(given["messages"], given.get("tools"), add_generation_prompt=True)
                prompt = ask("/apply-template", **given)["prompt"]
                assert prompt == theirs.decode(expected.input_ids)
                assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == expected.input_ids
        finally:
            server.kill()
