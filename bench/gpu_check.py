"""Checks a GPU machine in one go, within a time limit, and leaves gpu-check.json and one trace.

It installs nothing and downloads nothing. With --cpu it does the same at a small size, which is how CI tests it.
"""

import argparse
import importlib.util
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import common
from bench.common import CODSWORTH, ROOT, bench, measure, scratch, torchrun

Figures = dict[str, Any]
NEEDED = {"torch": "torch", "transformers": "transformers", "hydra": "hydra-core", "loguru": "loguru"}
NEEDED |= {name: name for name in ("psutil", "pydantic", "pytest", "cloudpickle", "accelerate")}
EXPERIMENT = ["+experiment=350m", "data=stdlib"]
SMALL = ["model=tiny", "model.layers=2", "model.vocab_size=2048", "train.seq_len=128", "train.global_batch=4"]
# The largest errors that rounding explains: in the loss, and relative to the norm of any one parameter's gradient.
LOSS_ERROR, GRADIENT_ERROR = 0.02, 0.1
FP8_LOSS_ERROR = 0.03  # of the validation loss
PRECISIONS = ("bf16", "fp8")
ALTERNATIVES = ("unchunked_loss", "fused_products", "flash_attention")  # in bench/alternatives.py


@dataclass
class Check:
    cards: int  # 0 on CPU
    output: Path
    results: Figures
    only: list[str] | None  # the stages to run

    @property
    def shape(self) -> list[str]:
        return EXPERIMENT if self.cards else [*EXPERIMENT, *SMALL, "train.precision=bf16", "train.compile=true"]

    def tests(self, which: str) -> Figures:
        options = ["-q", "-rs", "-p", "no:cacheprovider", "-m", "gpu", "-k", which, *["--on-cpu"] * (not self.cards)]
        output = measure(sys.executable, "-m", "pytest", *options, ROOT / "tests/training/test_cuda.py").output
        return {"summary": output.strip().splitlines()[-1]}

    def numerics(self) -> Figures:
        output = measure(
            sys.executable, "-m", "bench.numerics", *self.shape, *["train.global_batch=2"] * bool(self.cards)
        ).output
        figures = json.loads(next(line for line in output.splitlines() if line.startswith('{"precision"')))
        close = figures["loss_error"] < LOSS_ERROR and figures["worst_gradient_error"] < GRADIENT_ERROR
        return figures | {"passed": close and figures["compiled"]}

    def training(self) -> Figures:
        """On Python's standard library, on every card, with a stop half-way."""
        launcher = torchrun(self.cards) if self.cards > 1 else [sys.executable]
        keys = ["data.dir=store", "run.dir=run", "train.steps=20", "schedule.warmup=5", "eval.max_tokens=65536"]
        keys += [f"train.global_batch={16 * self.cards}"] * bool(self.cards) + ["checkpoint.keep=1"]
        for stop in (10, "null"):
            measure(*launcher, "-m", "codsworth", "train", *self.shape, *keys, f"train.stop_at={stop}")
        records = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
        launches = json.loads(Path("run/provenance.json").read_text())["launches"]
        scores = [record["val_loss"] for record in records if "val_loss" in record]
        resumed = [launch["after_step"] for launch in launches] == [0, 10] and len(records) == 20
        passed = resumed and launches[-1]["hardware"]["compiled"] and scores[-1] < scores[0] - 0.5
        return {"passed": passed, "losses": [record["loss"] for record in records], "val_losses": scores}

    def speed(self) -> Figures:
        figures = bench(*self.shape, "bench.warmup=2", "bench.steps=4", f"bench.trace={self.output / 'trace.json.gz'}")
        return figures | {"passed": figures["peak_bytes"] < 1.1 * figures["predicted_bytes"]}

    def trainer(self) -> Figures:
        """The compiled transformers Trainer, at the largest micro-batch that fits."""
        from bench.throughput import peer

        ours = self.results["speed"]
        keys = [*self.shape, f"train.precision={ours['hardware']['precision']}"]
        micro_batch = 2 ** (ours["plan"]["micro_batch"].bit_length() - 1)
        while True:
            try:
                rate = peer(keys, micro_batch, 5, compiled=True, warmup=2)[0]
                return {"tokens_per_s": rate, "micro_batch": micro_batch, "ours_over_it": ours["tokens_per_s"] / rate}
            except RuntimeError as error:
                if "out of memory" not in str(error) or not (micro_batch := micro_batch // 2):
                    raise

    def all_cards(self, *keys: str) -> Figures:
        launcher = [*torchrun(self.cards), "-m", "codsworth"]
        return bench(*self.shape, *keys, "bench.warmup=2", "bench.steps=4", launcher=launcher)

    def sharded(self, *keys: str) -> Figures:
        """One rank's part of a run on eight, at a size that only sharding lets it hold."""
        import torch

        shape = self.shape
        if self.cards:
            large = torch.cuda.get_device_properties(0).total_memory > 70 * 2**30
            shape = [*shape, f"model={'8b' if large else '1b'}", f"train.seq_len={4096 if large else 1024}"]
        launcher = [sys.executable, "-m", "bench.fake_ranks", 8]
        figures = bench(*shape, "train.global_batch=64", "train.shard=true", *keys, launcher=launcher)
        return figures | {"passed": figures["peak_bytes"] < 1.1 * figures["predicted_bytes"]}

    def bitwise(self) -> Figures:
        """Whether two runs end in the same bits, and what that costs."""
        keys = [*self.shape, "train.bitwise=true", "train.compile=auto", *["train.global_batch=16"] * bool(self.cards)]
        files = [self.train(f"bitwise-{name}", 3, *keys, "eval.max_tokens=4096")[0] for name in "ab"]
        # Its micro-batch is small, and the ordinary one's is large, so both need the real batch for this.
        rate = bench(*self.shape, "train.bitwise=true", "train.compile=auto", "bench.warmup=1", "bench.steps=1")
        cost = self.results["speed"]["tokens_per_s"] / rate["tokens_per_s"]
        return {"passed": files[0] == files[1], "time_over_ordinary": cost}

    def fp8_speed(self, *keys: str) -> Figures:
        figures = {name: bench(*self.shape, *keys, f"train.precision={name}", "bench.steps=3") for name in PRECISIONS}
        return _fp8_over_bf16(figures)

    def fp8_sharded(self) -> Figures:
        return _fp8_over_bf16({name: self.sharded(f"train.precision={name}") for name in PRECISIONS})

    def fp8_loss(self) -> Figures:
        """After equal tokens, at a width at which a GPU takes fp8."""
        shape = ["model.layers=4", "model.vocab_size=2048", "train.seq_len=512", "train.global_batch=16"]
        keys = [*self.shape, *shape * bool(self.cards), "eval.max_tokens=65536"]
        steps = 300 if self.cards else 10
        losses = {name: self.train(name, steps, *keys, f"train.precision={name}")[1] for name in PRECISIONS}
        return losses | {"passed": abs(losses["fp8"] / losses["bf16"] - 1) < FP8_LOSS_ERROR}

    def train(self, folder: str, steps: int, *keys: str) -> tuple[dict[str, str], float]:
        """The checksums of the run's last weights, and its validation loss."""
        measure(*CODSWORTH, "train", *keys, "data.dir=store", f"run.dir={folder}", f"train.steps={steps}")
        files = json.loads(Path(folder, "checkpoints/latest/state.json").read_text())["files"]
        weights = {name: checksum for name, checksum in files.items() if name.startswith("model")}
        return weights, json.loads(Path(folder, "summary.json").read_text())["val_loss"]

    def alternative(self, name: str) -> Figures:
        launcher = [sys.executable, "-m", "bench.alternatives", name]
        rate = bench(*self.shape, "bench.steps=3", launcher=launcher)["tokens_per_s"]
        return {"tokens_per_s": rate, "over_ours": rate / self.results["speed"]["tokens_per_s"]}

    def run(self, name: str, stage: Callable[[], Figures], required: bool = True) -> None:
        """A stage that fails does not stop the others, and the file is rewritten after each."""
        if self.only and name not in self.only:
            return
        began = time.monotonic()
        try:
            figures = {"passed": True} | stage()
        except TimeoutError:
            figures = {"passed": False, "error": "the time limit came first"}
        except Exception:
            figures = {"passed": False, "error": traceback.format_exc()[-6000:]}
        required = required or "error" not in figures  # An optional stage need not run, but must pass if it does.
        self.results[name] = figures | {"required": required, "seconds": round(time.monotonic() - began, 1)}
        shown = {
            key: value
            for key, value in figures.items()
            if isinstance(value, str | float | int) and key not in ("passed", "error")
        }
        verdict = "ok" if figures["passed"] else "FAILED" if required else "not measured"
        print(f"{name}: {verdict} {shown}", flush=True)
        (self.output / "gpu-check.json").write_text(json.dumps(dict(self.results), indent=2) + "\n")


def _fp8_over_bf16(by_precision: dict[str, Figures]) -> Figures:
    fp8 = by_precision["fp8"]
    return by_precision | {
        "passed": fp8["peak_bytes"] < 1.1 * fp8["predicted_bytes"],
        "mfu": fp8["mfu"],
        "over_bf16": fp8["tokens_per_s"] / by_precision["bf16"]["tokens_per_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, at a small size")
    parser.add_argument("--minutes", type=float, default=8, help="default: %(default)s")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"), help="default: %(default)s")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="those after `speed` compare with it, and need it")
    options = parser.parse_args()
    common.deadline = time.monotonic() + 60 * options.minutes - 5
    if missing := [package for module, package in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"error: This needs {', '.join(missing)}. Install them, or put them on PYTHONPATH.")
    os.environ |= {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if options.cpu else {})
    import torch

    if not options.cpu and not torch.cuda.device_count():
        sys.exit("error: torch sees no CUDA device. Check the driver with nvidia-smi, or add --cpu for a dry run.")
    options.output.mkdir(parents=True, exist_ok=True)
    check = Check(torch.cuda.device_count(), options.output.resolve(), {"torch": torch.__version__}, options.only)
    with scratch():
        measure(
            *CODSWORTH, "prepare", "data.dir=store", *["data.max_tokens=200000", "data.val_fraction=0.2"] * options.cpu
        )
        with ThreadPoolExecutor(4 if check.cards else 2) as side_by_side:  # None of these is timed.
            side_by_side.submit(check.run, "tests", lambda: check.tests("not memory and not sharded"))
            side_by_side.submit(check.run, "sharded_tests", lambda: check.tests("sharded"))
            side_by_side.submit(check.run, "numerics", check.numerics)
            side_by_side.submit(check.run, "training", check.training)
        check.run("speed", check.speed)
        check.run("sharded", check.sharded)
        check.run("trainer", check.trainer)
        if check.cards:
            check.run("memory", lambda: check.tests("memory"))  # These fill the card.
        if check.cards > 1:
            check.run("all_cards", check.all_cards, required=False)
            check.run("all_cards_sharded", lambda: check.all_cards("train.shard=true"), required=False)
        if check.cards or options.only:  # On a CPU these take long and say little, so they run only when named.
            check.run("fp8_350m", check.fp8_speed, required=False)
            check.run("fp8_1b", lambda: check.fp8_speed(*["model=1b"] * bool(check.cards)), required=False)
            check.run("fp8_sharded", check.fp8_sharded, required=False)
            check.run("fp8_loss", check.fp8_loss, required=False)
            check.run("bitwise", check.bitwise, required=False)
        for name in ALTERNATIVES if check.cards else ALTERNATIVES[:2]:  # A CPU has no cuDNN.
            check.run(name, lambda name=name: check.alternative(name), required=False)
    stages = {name: one for name, one in check.results.items() if isinstance(one, dict)}
    if failed := [name for name, stage in stages.items() if stage["required"] and not stage["passed"]]:
        sys.exit(f"error: These failed: {', '.join(failed)}. {check.output / 'gpu-check.json'} has the details.")
    print(f"Passed. The figures and the trace are in {check.output}.")


if __name__ == "__main__":
    main()
