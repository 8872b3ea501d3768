# @package _global_
model:
  factory:
    _target_: own_parts.GatedConvNet
    width: 64
    layers: 3
optim:
  factory:
    _target_: own_parts.Lion
    betas: [0.9, 0.99]
  lr: 0.001
  head_lr: 0.003
  embed_lr: 0.01
  gain_lr: 0.001
callbacks:
  smoothed:
    _target_: own_parts.SmoothedLoss
    memory: 0.9
