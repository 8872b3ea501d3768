# Qwen3-8B's shape: 7.4B parameters with the GPT-2 vocabulary, and 8.2B with Qwen3's own.
layers: 36
width: 4096
heads: 32
kv_heads: 8
head_dim: 128
ffn: 12288
tied: false
init: plain
