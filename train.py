"""Train a model: `torchrun --nproc-per-node 8 train.py +experiment=350m`. See `python train.py --help`.

codsworth/app.py            the @hydra.main function: conf/ and your overrides become a Config
codsworth/training/loop.py  train(cfg): the training itself
"""

import sys

from codsworth.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
