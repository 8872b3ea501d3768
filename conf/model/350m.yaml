# 355M parameters with the GPT-2 vocabulary.
layers: 20
width: 1024
heads: 8
kv_heads: 4
head_dim: 128
ffn: 3072
tied: false
init: plain
