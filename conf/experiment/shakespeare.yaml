# @package _global_
# nanoGPT's CPU example on a tenth of its tokens. Give the text as data.source and data.val_source.
data:
  tokenizer: bytes
train:
  steps: 200
  seq_len: 64
  global_batch: 12
model: # 0.61M parameters. On so few tokens heads help more than width, whose cube is the cost of Muon.
  width: 96
  heads: 8
  kv_heads: 2
  ffn: 288
  rope_theta: 200
  init_scale: 0.3
optim:
  lr: 0.018
  momentum: 0.7 # A run of 200 steps has no use for a long memory.
  head_lr: 0.008
  gain_lr: 0.02
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0
schedule:
  decay: 0.55
  floor: 0.05
eval:
  every: 0
