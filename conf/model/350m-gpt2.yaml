# model=350m with GPT-2's 50,257 tokens, padded to a multiple of 64.
defaults:
  - 350m

vocab_size: 50304
