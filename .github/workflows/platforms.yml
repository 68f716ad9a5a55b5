name: platforms

on:
  push:
    branches: [main]
    paths: ["csrc/**", "tests/c/**", "scripts/cross_check.sh"]
  pull_request:
    paths: ["csrc/**", "tests/c/**", "scripts/cross_check.sh"]

permissions:
  contents: read

jobs:
  emulated:
    strategy:
      fail-fast: false
      matrix:
        part: [arm64, old-x86, amx, riscv64, windows, windows-arm64, macos]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/cross_check.sh ${{ matrix.part }}
