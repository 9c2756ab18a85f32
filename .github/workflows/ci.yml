name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Free disk space for three builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Install ccache
        run: sudo apt-get update && sudo apt-get install -y ccache
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            ~/.triton/cache
          key: compiler-${{ github.sha }}
          restore-keys: compiler-
      - run: bash .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: api-reference
          path: build/docs
