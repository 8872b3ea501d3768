"""Train a model: `torchrun --nproc-per-node 8 train.py +experiment=350m`. See `python train.py --help`."""

import sys

from codsworth.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])  # composes the config, and calls train() in codsworth/training/loop.py
