# Every key and its default stand in codsworth/config/schema.py; `python train.py --help` lists them.
# The files in this folder hold only what differs.
defaults:
  - model: tiny
  - data: stdlib
  - optim: muon
  - cluster: gpu
  - _self_
