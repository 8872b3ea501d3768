# @package _global_
# nanoGPT's CPU example on a tenth of its tokens. Give the text as data.source and data.val_source.
data:
  tokenizer: bytes
train:
  steps: 200
  seq_len: 64
  global_batch: 12
model:
  rope_theta: 1000
optim:
  lr: 0.015
  momentum: 0.85 # A run of 200 steps has no use for a long memory.
  head_lr: 0.009
  beta1: 0.9
schedule:
  warmup: 5
eval:
  every: 0
