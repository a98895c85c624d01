name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-oldest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/tf_syncnorm
          key: horovod-${{ matrix.target }}-${{ hashFiles('Makefile', 'tf_syncnorm/_commands/install_horovod.py', 'tf_syncnorm/_commands/horovod_patches/*') }}
      - run: make ${{ matrix.target }}
