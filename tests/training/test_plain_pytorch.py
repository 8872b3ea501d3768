"""Our steps against a plain PyTorch loop, with transformers' Qwen3, torch's AdamW, and none of our training code."""

import numpy as np
import pytest
import torch
from harness import column, run, weights_of, write_jsonl
from transformers import Qwen3ForCausalLM

from codsworth import TokenStore

STEPS, WARMUP, BATCH, SEQ_LEN, CLIP = 10, 3, 6, 16, 0.5
LR, HEAD_LR, EMBED_LR, GAIN_LR, WEIGHT_DECAY = 3e-3, 5e-3, 7e-3, 2e-3, 0.1


def plain_loop(checkpoint, tokens):
    model = Qwen3ForCausalLM.from_pretrained(checkpoint).train()
    matrices = [p for p in model.model.layers.parameters() if p.ndim == 2]
    groups = [
        {"params": matrices, "lr": LR, "weight_decay": WEIGHT_DECAY},
        {"params": [model.lm_head.weight], "lr": HEAD_LR},
        {"params": [model.model.embed_tokens.weight], "lr": EMBED_LR},
        {"params": [p for p in model.parameters() if p.ndim == 1], "lr": GAIN_LR},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, weight_decay=0)
    # Linear warmup for three steps, and linear decay over the last five.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / WARMUP, 1, (STEPS - n) / 6))
    sequences = tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN)
    assert len(sequences) == BATCH  # So every step is one epoch, and the order of the shuffle plays no part.
    losses, norms = [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(sequences, labels=sequences).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses, norms, model.state_dict()


@pytest.mark.parametrize("ranks", [1, 2])
def test_ten_steps_are_those_of_a_plain_loop(small, ranks):
    with open("text.txt", "w") as file:
        file.write(
            "The otter found a kite, and sold it to my neighbour, who hid it behind the blue door of the bakery."
        )
    write_jsonl("held.jsonl", ["Zoë sold a map."])
    common = [*small, "data.source=text.txt", "data.val_source=held.jsonl", "data.dir=store", "data.tokenizer=bytes"]
    common += [f"train.seq_len={SEQ_LEN}", f"train.global_batch={BATCH}", "model.tied=false", "optim=adamw"]
    run([*common, "train.steps=1", "run.dir=start"]).ok()

    keys = f"optim.lr={LR} optim.head_lr={HEAD_LR} optim.embed_lr={EMBED_LR} optim.gain_lr={GAIN_LR} optim.clip={CLIP}"
    keys += f" optim.weight_decay={WEIGHT_DECAY} optim.beta1=0.9 optim.beta2=0.95 optim.eps=1e-8"
    keys += f" train.steps={STEPS} schedule.warmup={WARMUP} schedule.decay=0.5 train.micro_batch=2 train.loss_chunk=20"
    run([*common, *keys.split(), "init.checkpoint=start", "run.dir=ours"], ranks).ok()

    tokens = torch.from_numpy(np.concatenate(list(TokenStore("store"))).astype(np.int64))
    losses, norms, weights = plain_loop("start/checkpoints/latest", tokens)
    assert losses[-1] < losses[0] - 0.5 and min(norms) > CLIP
    assert column("ours", "loss") == pytest.approx(losses, abs=1e-5)
    assert column("ours", "grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(weights_of("ours"), dict(weights), atol=1e-4, rtol=0)
