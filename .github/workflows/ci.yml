name: CI
on: [push, pull_request]

jobs:
  test:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        include:
          - { python: "3.11", torch: "2.11.0" } # the oldest that pyproject.toml allows
          - { python: "3.13", torch: "2.13.0" }
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sed -i 's/^torch==.*/torch==${{ matrix.torch }}/' requirements.txt
      - run: make lint
        if: matrix.torch == '2.13.0'
      - uses: mamba-org/setup-micromamba@v2
      - run: make test test-slow test-llama wheel-check
      - run: make oldest-torch-check test-lowest
        if: matrix.torch == '2.11.0'
      - run: sudo make test-cluster ARGS=--no-skips
