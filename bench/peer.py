"""The transformers Trainer on our architecture and data. Prints its steps' start and end times as JSON."""

import json
import os
import sys
import time
from typing import Any

import torch
import transformers

from codsworth.data.store import Store


class Rows(torch.utils.data.Dataset):
    def __init__(self, seq_len: int) -> None:
        self.store, self.seq_len = Store("store"), seq_len

    def __len__(self) -> int:
        return self.store.tokens // self.seq_len

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        ids = torch.from_numpy(self.store.read(row * self.seq_len, (row + 1) * self.seq_len))
        return {"input_ids": ids, "labels": ids}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.times = self.times or [time.time()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())


def main(config: dict[str, Any], micro_batch: int, steps: int, compiled: bool) -> None:
    shape, train = config["model"], config["train"]
    description = transformers.Qwen3Config(
        vocab_size=shape["vocab_size"],
        hidden_size=shape["width"],
        intermediate_size=shape["ffn"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        head_dim=shape["head_dim"],
        tie_word_embeddings=shape["tied"],
        use_cache=False,
    )
    arguments = transformers.TrainingArguments(
        "peer",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=train["global_batch"] // micro_batch,
        max_steps=steps,
        bf16=train["precision"] == "bf16",
        fp16=train["precision"] == "fp16",
        use_cpu=not torch.cuda.is_available(),
        optim="adamw_torch_fused",
        torch_compile=compiled,
        dataloader_num_workers=2 * torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    clock, model = Clock(), transformers.Qwen3ForCausalLM(description)
    transformers.Trainer(model, arguments, train_dataset=Rows(train["seq_len"]), callbacks=[clock]).train()
    print("\ntimes", json.dumps(clock.times))


if __name__ == "__main__":
    # One card, or the Trainer would spread over all that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    main(*json.loads(sys.argv[1]))
