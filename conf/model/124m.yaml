# 124M parameters with the GPT-2 vocabulary: the size of GPT-2 small.
layers: 12
width: 768
heads: 12
kv_heads: 12
head_dim: 64
ffn: 2048
tied: true
init: plain
