# Every key and its default stand in codsworth/config/schema.py; `python train.py --help` lists them.
# The files in this folder hold only what differs. All of these values are those of recipe=v1, and
# codsworth/config/versions.py has the ones that a later version puts in their place.
defaults:
  - model: tiny
  - data: stdlib
  - optim: muon
  - cluster: gpu
  - _self_
