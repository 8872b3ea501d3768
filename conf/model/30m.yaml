# 30M parameters with the GPT-2 vocabulary.
layers: 6
width: 384
heads: 6
kv_heads: 6
head_dim: 64
ffn: 1024
tied: true
