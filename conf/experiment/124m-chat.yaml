# @package _global_
# The 124M model from nothing to a chat model, on 3.1B tokens. See docs/stages.md.
defaults:
  - override /model: 124m

run:
  name: 124m-chat
model:
  vocab_size: 50304
data:
  tokenizer: openai-community/gpt2
  mixture:
    - {name: web, source: "hf://HuggingFaceFW/fineweb-edu", hub_config: sample-10BT, weight: 1}
    - {name: textbooks, source: "hf://HuggingFaceTB/smollm-corpus", hub_config: cosmopedia-v2, max_tokens: 1e9, weight: 0}
    - {name: chat, source: "hf://HuggingFaceTB/smol-smoltalk", text_field: messages, weight: 0}
  packing: whole
train:
  steps: 6200
  seq_len: 1024
  global_batch: 128
  stages:
    - {from_share: 0.03, global_batch: 256} # the batch ramp
    - {from_share: 0.06, global_batch: 512}
    - {from_share: 0.6, weights: [6, 4, 0]} # the anneal: the rate starts to fall, and better data comes in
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
