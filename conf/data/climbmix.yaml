# nanochat's corpus: a shuffled copy of NVIDIA's ClimbMix, which is for non-commercial use only (CC BY-NC 4.0).
source: hf://karpathy/climbmix-400b-shuffle
max_tokens: 1e10 # of 400B
tokenizer: openai-community/gpt2
