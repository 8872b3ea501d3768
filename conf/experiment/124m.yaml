# @package _global_
defaults:
  - override /model: 124m-gpt2
  - override /data: fineweb-edu
  - override /optim: muon-long

train:
  steps: 4770 # 2.5B tokens
  seq_len: 1024
  global_batch: 512
schedule:
  warmup: 100
checkpoint:
  every: 1000
eval:
  every: 250
  max_tokens: 10_485_760
