# 0.61M parameters. On so few tokens heads help more than width, whose cube is the cost of Muon.
width: 96
heads: 8
kv_heads: 2
ffn: 288
rope_theta: 200
init: plain
init_scale: 0.3
