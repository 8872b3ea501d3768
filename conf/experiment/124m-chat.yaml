# @package _global_
# The 124M model from nothing to a chat model, on 3.1B tokens. See docs/stages.md.
defaults:
  - override /model: 124m-gpt2
  - override /data: web-chat # web, textbooks, chat
  - override /optim: muon-long

train:
  steps: 6200
  seq_len: 1024
  global_batch: 128
  stages:
    - {from_share: 0.03, global_batch: 256} # the batch ramp
    - {from_share: 0.06, global_batch: 512}
    - {from_share: 0.6, weights: [6, 4, 0]} # the anneal: the learning rate starts to fall, and better data comes in
    - {from_share: 0.8, seq_len: 4096, global_batch: 128, rope_theta: 1e5} # a longer context
    - {from_share: 0.9, weights: [1, 1, 8]} # chat
schedule:
  warmup: 100
  decay: 0.4
checkpoint:
  every: 1000
eval:
  every: 250
  max_tokens: 10_485_760
