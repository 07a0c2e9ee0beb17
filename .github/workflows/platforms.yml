# The README's commands for Windows, which need no make, on each system other than Linux x86-64.
name: Platforms

on: [push, pull_request]

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
  OMP_WAIT_POLICY: passive

jobs:
  test:
    name: ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-latest, macos-15, ubuntu-24.04-arm]
    # Each step is one command, since PowerShell would go on after one that fails.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python -m pip install --constraint constraints.txt --editable ".[dev]" --editable examples/iree_target
      - run: rushlight doctor
      - run: python examples/demo.py
      - run: python -m pytest -q -n auto "@tests/windows.txt"
      - if: ${{ !cancelled() && runner.arch == 'ARM64' }}
        run: python -m pytest -q -n auto "@tests/arm.txt"
