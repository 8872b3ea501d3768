# @package _global_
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
