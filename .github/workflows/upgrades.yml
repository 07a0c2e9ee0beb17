# Warns of what other projects are about to break. It runs on no pull request, so it blocks none.
name: Upgrades

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.versions.name }}, ${{ matrix.part.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        versions:
          - { name: PyTorch 2.11, python: "3.13", torch: 2.11.0 }
          - { name: PyTorch 2.12, python: "3.12", torch: 2.12.1 }
          - { name: PyTorch 2.14, python: "3.11", torch: 2.14.1 }
          - { name: newest PyTorch, python: "3.13", torch: newest }
          - { name: nightly PyTorch, python: "3.13", torch: nightly }
          - { name: newest llvmlite and Triton, python: "3.13", newest: llvmlite triton }
          - name: newest MLIR consumers
            python: "3.12"
            newest: iree-base-compiler iree-base-runtime jax jaxlib ml-dtypes numpy scipy tosa-tools
        part:
          - { name: lazy tensors, args: -k lazy }
          - { name: the rest, args: -k 'not lazy' }
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      TORCH: ${{ matrix.versions.torch }}
      NEWEST: ${{ matrix.versions.newest }}
      ARGS: ${{ matrix.part.args }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
      - run: make test

  slow:
    name: The tests that are too slow for each change
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          sudo apt-get update
          sudo apt-get install --yes gcc-aarch64-linux-gnu libc6-dev-arm64-cross libomp5 lld qemu-user
      - run: make test-long ARGS="-m 'slow and not pretrained'"

  emulated:
    name: make ${{ matrix.goal }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        goal: [test-windows, test-arm]
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make ${{ matrix.goal }}
