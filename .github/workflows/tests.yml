# OpenCL tests on a runner with no GPU. To use this in your own project, change the last two steps.
name: tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  pocl:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install PoCL, an OpenCL driver for the CPU
        run: sudo apt-get update && sudo apt-get install -y pocl-opencl-icd ocl-icd-opencl-dev
      - name: Keep compiled kernels between runs
        uses: actions/cache@v4
        with:
          path: |
            ~/.cache/clopt
            ~/.cache/pocl
          key: opencl-${{ github.sha }}
          restore-keys: opencl-
      - name: Install
        run: pip install ".[test]"
      - name: Test
        run: clopt devices && CLOPT_CACHE_DIR=~/.cache/clopt pytest --numprocesses=auto
