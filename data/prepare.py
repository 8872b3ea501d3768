"""Turn a corpus into a token store: `python data/prepare.py data.source=corpus/`. Runs under any launcher."""

import sys

from codsworth.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
