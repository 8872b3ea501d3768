# @package _global_
# From nothing to a model that answers in chat form, in minutes on a laptop and with no download. See docs/stages.md.
defaults:
  - override /data: stdlib-chat # code, chat

train:
  steps: 500
  global_batch: 8
  seq_len: 64
  stages:
    - {from_share: 0.1, global_batch: 32} # the batch ramp
    - {from_share: 0.5, seq_len: 256, global_batch: 8, rope_theta: 1e5} # a longer context, as the decay begins
    - {from_share: 0.6, weights: [3, 1]} # the anneal: better data comes in
    - {from_share: 0.85, weights: [1, 7]} # chat
schedule:
  decay: 0.5
eval:
  max_tokens: 16384
