# 3.1B parameters with the GPT-2 vocabulary.
layers: 28
width: 3072
heads: 24
kv_heads: 8
head_dim: 128
ffn: 8192
tied: false
init: plain
