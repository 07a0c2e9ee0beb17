name: Wheel

on:
  push:
    tags: ["*"]

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  wheel:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheel
      - name: Try it outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          pip install --constraint "$GITHUB_WORKSPACE/constraints.txt" "$GITHUB_WORKSPACE"/dist/*-py3-none-any.whl
          rushlight doctor
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
