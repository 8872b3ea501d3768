# @package _global_
# nanoGPT's CPU example on a tenth of its tokens. Give the text as data.source and data.val_source.
defaults:
  - override /model: shakespeare
  - override /data: bytes
  - override /optim: shakespeare

train:
  steps: 200
  seq_len: 64
  global_batch: 12
schedule:
  decay: 0.55
  floor: 0.05
eval:
  every: 0
