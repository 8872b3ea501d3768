# @package _global_
# The learning rates are `auto`: auto_settings in codsworth/training/optim.py works them out from the shape, the batch
# and the steps. `codsworth plan +experiment=350m` prints them, and optim.lr=... fixes one.
defaults:
  - override /model: 350m-gpt2
  - override /data: fineweb-edu
  - override /optim: muon-long

train:
  steps: 13350 # 7.0B tokens
  seq_len: 2048
  global_batch: 256
schedule:
  warmup: 100
checkpoint:
  every: 1000
eval:
  every: 250
  max_tokens: 10_485_760
