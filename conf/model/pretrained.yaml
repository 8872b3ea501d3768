# @package _global_
# Any transformers causal LM, with its own shape and tokenizer: model=pretrained model.name=distilbert/distilgpt2
model:
  name: ???
  init: plain
# The defaults are tuned for training from scratch. Fine-tuning takes plain Muon and AdamW.
optim:
  momentum: 0.95
  momentum_warmup: 0
  balance: false
  by_head: false
  beta2: 0.95
  eps: 1e-8
  weight_decay: 0.025
schedule:
  decay: 0.7
