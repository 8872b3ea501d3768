# Plain Muon, tuned for +experiment=shakespeare.
lr: 0.018
head_lr: 0.008
gain_lr: 0.02
momentum: 0.7 # A run of 200 steps has no use for a long memory.
momentum_warmup: 0
balance: false
by_head: false
beta1: 0.9
beta2: 0.99
eps: 1e-8
weight_decay: 0
