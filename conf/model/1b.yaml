# 1.01B parameters with the GPT-2 vocabulary.
layers: 16
width: 2048
heads: 16
kv_heads: 8
head_dim: 128
ffn: 6144
tied: false
init: plain
