"""Stages in real runs. tests/data/test_stages.py has the properties of the batches themselves."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from harness import (
    SMALL,
    assert_same_run,
    column,
    command,
    edited_copy,
    metrics,
    read,
    run,
    same_weights,
    stories,
    write_jsonl,
)

from codsworth.checkpoint.run_dir import RunDir
from codsworth.data.dataset import TrainData, read_sample
from codsworth.data.tokenizer import load_tokenizer

STAGES = "train.stages=[{from_step:3,global_batch:6,weights:[1,2]},{from_share:0.5,seq_len:64,rope_theta:30}]"


@pytest.fixture(scope="module")
def mixed(small, store, tmp_path_factory):
    """A command line with plain text, and chat data that has no weight yet."""
    folder = tmp_path_factory.mktemp("chat")
    turns = [[{"role": "user", "content": "?"}, {"role": "assistant", "content": s[6:]}] for s in stories(60, 1)]
    for n, (_, answer) in enumerate(turns):
        answer["content"] = answer["content"][: 3 + n % 7]  # so that it fits the first stage
    source = write_jsonl(folder / "chats.jsonl", [{"messages": messages} for messages in turns])
    chat = f"{{name:chat,source:{source},dir:{folder}/store,text_field:messages,val_fraction:0.1,weight:0}}"
    return [*small, f"data.mixture=[{{name:web,dir:{store}}},{chat}]", "model.dropout=0.1", "model.init_scale=1"]


@pytest.fixture(scope="module")
def staged(mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged") / "run"
    run([*mixed, STAGES, f"run.dir={folder}", "checkpoint.every=1", "checkpoint.keep=9", "eval.every=2"]).ok()
    return folder


def loss_by_transformers(folder, step):
    """Of a step's batch, under the weights and the config.json that the step before has left."""
    folder = RunDir(Path(folder))
    corpus, model = folder.corpus(), transformers.AutoModelForCausalLM.from_pretrained(at(folder.path, step - 1))
    rows = TrainData(corpus, folder.config(), folder.first_position(corpus)).dataset(step).locate(step)
    samples = [read_sample(corpus.train[index], spans) for index, spans in rows]
    logits = torch.cat([model(torch.tensor(sample["input_ids"])[None]).logits[0] for sample in samples])
    labels = torch.cat([torch.tensor(sample["labels"]) for sample in samples])
    return torch.nn.functional.cross_entropy(logits, labels).item(), int((labels != -100).sum())


def at(folder, step):
    return Path(folder, f"checkpoints/step_{step:08d}")


def test_each_stage_has_its_own_shape_base_and_blend(staged):
    described = [read(at(staged, step) / "config.json") for step in (4, 5)]
    assert [(one["rope_theta"], one["max_position_embeddings"]) for one in described] == [(1e4, 32), (30, 64)]
    assert column(staged, "tokens")[:2] == [14 * 32, 2 * 14 * 32]
    assert [plan["micro_batch"] for plan in read(staged / "plan.json")["stages"]] == [14, 6, 6]
    first, last = metrics(staged)[1], metrics(staged)[-1]
    assert first["val_loss"] == pytest.approx(first["val_loss/web"]) != first["val_loss/chat"]
    assert last["val_loss"] == pytest.approx((last["val_loss/web"] + 2 * last["val_loss/chat"]) / 3)
    shown = run(["inspect", staged, "--step", "8"]).ok().output
    assert shown.count("--- sequence") == 6 and "⟦" in shown and "⟦A story?" not in shown


def test_eval_scores_each_checkpoint_as_its_stage_did(staged):
    for step in (2, 8):
        run(["eval", f"eval.model={at(staged, step)}", "eval.output=scores"]).ok()
        for name in ("val_loss", "val_bpb/chat"):
            assert read("scores")["val"][name] == pytest.approx(metrics(staged)[step - 1][name], abs=1e-5)


def test_kills_at_the_boundaries_change_no_bit(mixed, staged):
    recipe = [*mixed, STAGES, "run.dir=run", "checkpoint.every=1", "eval.every=2"]

    def killed_in(fatal):
        from codsworth.training.trainer import Trainer

        take = Trainer.train_step
        Trainer.train_step = lambda self, step, *rest: (
            os.kill(os.getpid(), 9) if step == fatal else take(self, step, *rest)
        )
        command(recipe)

    for step in (3, 5, 6):  # The checkpoint of the step before may or may not be complete.
        assert run(lambda step=step: killed_in(step)).codes == [-signal.SIGKILL]
    run(recipe).ok()
    assert same_weights("run", staged)
    assert all(column("run", name) == column(staged, name) for name in ("loss", "val_loss", "val_loss/chat", "tokens"))


@pytest.mark.parametrize("packing", ["whole", pytest.param("padded", marks=pytest.mark.slow)])
def test_the_ranks_may_change_at_a_boundary(mixed, packing):
    recipe = [*mixed, STAGES, f"data.packing={packing}", "train.bitwise=true", "train.micro_batch=4"]
    recipe += ["train.stop_at=6", "eval.every=6"]
    run([*recipe, "run.dir=one"]).ok()
    run([*recipe, "run.dir=changing", "train.stop_at=4"], ranks=2).ok()
    run([*recipe, "run.dir=changing", "data.num_workers=1"]).ok()
    assert same_weights("one", "changing") and column("one", "val_loss") == column("changing", "val_loss")


@pytest.mark.slow
def test_a_branch_that_changes_the_weights_and_the_base_equals_that_stage(mixed):
    common = [*mixed, "schedule.decay_start=4", "checkpoint.every=1", "model.dropout=0", "train.stop_at=7"]
    run([*common, "run.dir=planned", "train.stages=[{from_step:5,weights:[1,2],rope_theta:30}]"]).ok()
    run([*common, "run.dir=parent", "train.stop_at=4"]).ok()
    mixture = mixed[-3].replace("weight:0", "weight:2")
    branch = [*common, mixture, "model.rope_theta=30", "init.checkpoint=parent"]
    output = run([*branch, "init.state=all", "run.dir=branch"]).ok().output
    assert same_weights("branch", "planned") and "repeats" not in output
    loss, targets = loss_by_transformers("branch", 7)
    assert column("branch", "loss")[6] == pytest.approx(loss, abs=1e-4)
    assert column("branch", "tokens")[6] - column("branch", "tokens")[5] == targets < 14 * 32

    # In 4 steps the branch takes 19 rows of web, and its parent has seen them all.
    branch += ["train.steps=4", "train.stop_at=3"]
    assert "repeats about 60" in run([*branch, "init.continue_data=false", "run.dir=again"]).ok().output
    assert "repeats" not in run([*branch, "run.dir=on"]).ok().output
    assert column("on", "batch_hash") == column("planned", "batch_hash")[4:]


def test_trained_weights_are_scored_before_the_first_step(staged):
    branch = [f"init.checkpoint={at(staged, 6)}", "init.state=all", "train.stop_at=7"]
    run(["train", "--config", staged / "config.yaml", *branch]).ok()
    records = metrics(next(Path("runs").iterdir()))
    assert records[6]["before/val_loss/chat"] == records[5]["val_loss/chat"]
    assert ["before/val_loss" in record for record in records] == [step == 7 for step in range(1, 8)]


def test_a_transformers_model_takes_a_new_base_and_context_in_mid_run(small):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "initializer_range": 0.5}
    settings = transformers.LlamaConfig(vocab_size=320, num_hidden_layers=1, max_position_embeddings=32, **shape)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained("base")
    load_tokenizer("bytes").save(Path("base"))
    recipe = [*small, "model=pretrained", "model.name=base", "checkpoint.every=1", "checkpoint.keep=9", "run.dir=run"]
    run([*recipe, "train.stages=[{from_step:5,seq_len:64}]"]).refused("context of 32", "rope_theta")
    run([*recipe, "train.stages=[{from_step:5,seq_len:64,rope_theta:30}]", "train.stop_at=6"]).ok()
    assert metrics("run")[0]["before/val_loss"] > 0
    for step in (4, 6):
        assert column("run", "loss")[step - 1] == pytest.approx(loss_by_transformers("run", step)[0], abs=1e-4)
    assert read(at("run", 5) / "config.json")["rope_parameters"]["rope_theta"] == 30


@pytest.mark.slow
def test_a_model_that_keeps_its_first_base_is_refused(small):
    launch = edited_copy(
        ("model/transformer.py", "self.config = config", "self.config, self.base = config, config.rope_theta"),
        ("model/transformer.py", "self.config.rope_theta", "self.base"),
    )
    launch(*small, "train.stages=[{from_step:5,rope_theta:30}]").refused("rope_theta", "transformer.py")


@pytest.mark.slow
def test_a_sharded_run_learns_the_same_and_replays(mixed):
    recipe = [*mixed, STAGES, "model.dropout=0", "data.packing=whole", "data.mask_documents=true"]
    run([*recipe, "run.dir=one"]).ok()
    run([*recipe, "run.dir=two", "train.micro_batch=2", "train.shard=true"], ranks=2).ok()
    assert_same_run("one", "two")
    assert column("two", "val_loss/chat")[-1] == pytest.approx(column("one", "val_loss/chat")[-1], abs=1e-4)
    assert "identical: steps 3 to 8" in run(["verify", "two"]).ok().output


@pytest.mark.slow
def test_a_compiled_run_stays_compiled_through_more_shapes_than_a_function_may_have(small):
    entries = ",".join(f"{{from_step:{step},global_batch:{step}}}" for step in range(2, 6))

    def graphs():
        import torch  # Its config modules cannot be pickled.
        from torch._dynamo import config

        made, config.recompile_limit, config.fail_on_recompile_limit_hit = [], 2, True
        torch.compile = partial(torch.compile, backend=lambda graph, _: (made.append(graph), graph)[1])
        command([*small, "train.compile=true", "train.global_batch=1", f"train.stages=[{entries}]", "run.dir=run"])
        return len(made)

    assert run(graphs).ok().values[0] >= 5 and read("run/plan.json")["made_for"]["compiled"]


@pytest.mark.slow
def test_a_stage_that_runs_out_of_memory_gets_a_smaller_plan_and_the_others_keep_theirs(mixed):
    recipe = [*mixed, STAGES.replace("seq_len:64", "seq_len:512"), "checkpoint.every=4", "run.dir=run"]

    def failing():
        from codsworth.training.trainer import Trainer

        take = Trainer.train_step
        Trainer.train_step = lambda self, step, *rest: torch.empty(2**60) if step == 6 else take(self, step, *rest)
        command(recipe)

    run(failing).refused("smaller plan", code=3)
    plans = [plan["micro_batch"] for plan in read("run/plan.json")["stages"]]
    run([*recipe, "train.stop_at=5"]).ok()
    assert plans == [plan["micro_batch"] for plan in read("run/plan.json")["stages"]] == [14, 6, 1]


def test_plan_and_bench_count_every_stage():
    keys = [*SMALL, "train.stages=[{from_step:3,global_batch:8,seq_len:64}]", "train.compile=false"]
    planned = run(["plan", *keys]).ok().output
    assert f"{2 * 14 * 32 + 6 * 8 * 64:,} tokens in 8 steps" in planned and planned.count("Plan: ") == 2
    run(["bench", *keys, "bench.steps=1", "bench.warmup=1", "bench.output=bench.json"]).ok()
    figures = read("bench.json")
    assert [one["tokens_per_step"] for one in figures["stages"]] == [14 * 32, 8 * 64]
    seconds = 2 * figures["stages"][0]["step_seconds"][0] + 6 * figures["stages"][1]["step_seconds"][0]
    assert figures["hours"] * 3600 == pytest.approx(seconds)


@pytest.mark.slow
def test_the_shipped_experiment_goes_through_its_stages_to_a_chat_model():
    keys = ["data.max_tokens=1e5", "data.tokenizer=bytes", "train.steps=10", "eval.max_tokens=500", "model.layers=1"]
    keys.append("eval.every=6")  # No conversation fits the first stages' context.
    assert run(["train", "+experiment=staged", *keys, "run.dir=run"]).ok().output.count("Next stage") == 4
    assert column("run", "val_loss/chat")[-1] < column("run", "val_loss/chat")[5]
    run(["sample", "run", "--chat", "What does os.getcwd do?", "--max-tokens=8"]).ok()
