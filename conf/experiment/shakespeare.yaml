# @package _global_
# nanoGPT's CPU example on a tenth of its tokens. Give the text as data.source and data.val_source.
data:
  tokenizer: bytes
train:
  steps: 200
  seq_len: 64
  global_batch: 12
eval:
  every: 0
