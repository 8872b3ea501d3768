"""Archives half-done runs as this checkout writes them: `PYTHONPATH=tests python tests/formats/make.py NAME [CASE...]`.

Run it once for each new format version. Never replace an archive: every later release must open them all.
A new format of the store is archived as `store-N chat`.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import SMALL, column, edited_copy, read, run, spawn, stories, write_jsonl

from codsworth import TokenStore
from codsworth.data.store import Store
from codsworth.data.tokenizer import load_tokenizer

HERE = Path(__file__).resolve().parent
BASE = [*SMALL, "model.width=8", "model.ffn=16", "data.source=stories.jsonl", "data.vocab_size=300", "data.dir=store"]
EDIT = ("model/transformer.py", "F.silu", "F.gelu")
CASES = {
    "plain": [],
    "mixture": ["data.mixture=[{source:stories.jsonl,dir:store,weight:7},{source:more.jsonl,dir:more,weight:3}]"],
    "branch": ["init.checkpoint=parent/checkpoints/step_00000002", "init.state=all", "init.skip_batches=1"],
    "bitwise": ["train.bitwise=true", "train.micro_batch=5", "model.dropout=0.1"],
    "padded": ["data.packing=padded", "optim=adamw", "model.tied=false"],
    "edited": [],
    "sharded": ["train.shard=true", "train.average=0.7"],
    **{
        f"stages-{packing}": [
            f"data.packing={packing}",
            "data.mixture=[{source:stories.jsonl,dir:store,name:a},{source:more.jsonl,dir:more,weight:0}]",
            "train.stages=[{from_step:3,weights:[1,2],seq_len:64},{from_step:6,seq_len:16,rope_theta:100}]",
        ]
        for packing in ("packed", "whole")
    },
    "excluded": ["data.exclude=[stories.jsonl:3,stories.jsonl:7]"],
    "conversations": [
        *("data.source=chat.jsonl", "data.prompt_field=prompt", "data.text_field=answer"),
        *("data.mask_documents=true", "train.seq_len=512", "train.global_batch=2"),
    ],
    "bucket": [],
    "experts": ["model=pretrained", "model.name=base", "data.tokenizer=bytes"],
}


def save_experts(folder):
    import transformers

    shape = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(vocab_size=320, num_hidden_layers=2, **shape, **routing)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer("bytes").save(Path(folder))


def make_portable(folder):
    """Without its code, its logs, and the paths of the place where it was made."""
    shutil.rmtree(folder / "code")
    shutil.rmtree(folder / "logs")
    for file in folder / "provenance.json", folder / "config.yaml":
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", "").replace("file://", ""))
    if (lease := folder / ".lease").exists():
        lease.write_text(json.dumps(read(lease) | {"host": "node", "process": ["node", 1, 0]}))


def half_done_run(case):
    overrides = [*BASE, *CASES[case]]
    if case == "experts":
        overrides = [one for one in overrides if not one.startswith("model.") or one == "model.name=base"]
        save_experts("base")
    if case == "branch":
        run(["train", *BASE, "run.dir=parent", "train.stop_at=2"]).ok()
        make_portable(Path("parent"))
    launch = edited_copy(*EDIT) if case == "edited" else lambda *argv: run(argv, ranks=1 + (case == "sharded"))
    launch("train", *overrides, "run.dir=whole").ok()
    place = [f"run.dir=file://{Path.cwd()}/runs/a"] if case == "bucket" else []
    launch("train", *overrides, *place, "train.stop_at=4").ok()
    (folder,) = Path("runs").iterdir()
    make_portable(folder)
    expected = {"overrides": overrides, "run": str(folder), "edit": EDIT if case == "edited" else None}
    expected["documents"] = [load_tokenizer("store").decode(document[:-1]) for document in TokenStore("store")]
    if case == "edited":
        expected["sample"] = launch("sample", folder, "Story", "--max-tokens=12", "--temperature=0").ok().output
    return expected | {name: column("whole", name) for name in ("batch_hash", "loss", "val_loss")}


def program_results():
    shutil.copy(HERE / "program.py", ".")
    spawn(sys.executable, "program.py").ok()
    return read("results.json")


def chat_store():
    """No run, but a store with masks and the conversations that it was made from."""
    overrides = ["data.source=chat.jsonl", "data.prompt_field=prompt", "data.text_field=answer", "data.vocab_size=300"]
    run(["prepare", *overrides, "data.dir=store"]).ok()
    store = Store("store")
    trained = store.read(0, store.tokens)[store.trained(0, store.tokens)]
    return {"overrides": overrides, "trained": store.tokenizer.decode(trained)}


def archive(name, case):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(HERE / f"{name}-{case}.tar.xz", "x:xz") as file:
        os.chdir(scratch)
        write_jsonl("stories.jsonl", stories(30))
        write_jsonl("more.jsonl", stories(25, seed=1))
        pairs = zip(stories(12, seed=2), stories(12, seed=3))
        write_jsonl("chat.jsonl", [{"prompt": prompt, "answer": answer} for prompt, answer in pairs])
        expected = {"program": program_results, "chat": chat_store}.get(case, lambda: half_done_run(case))()
        Path("expected.json").write_text(json.dumps(expected))
        kept = (
            ["program.py", "stories.jsonl", "store"]
            if case == "program"
            else ["store", "more", "parent", "base", "runs"]
        )
        for path in filter(os.path.exists, [*kept, "chat.jsonl", "expected.json"]):
            file.add(path)
        os.chdir(HERE)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    name, *cases = sys.argv[1:]  # A command overwrites these.
    for case in cases or [*CASES, "program"]:
        archive(name, case)
