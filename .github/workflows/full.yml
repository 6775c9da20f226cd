name: Full suites

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-latest
    outputs:
      suites: ${{ steps.list.outputs.suites }}
    steps:
      - uses: actions/checkout@v5
      - id: list
        run: echo "suites=$(basename -a tests/full/[!_]*/ | jq -Rnc '[inputs]')" >> "$GITHUB_OUTPUT"

  suite:
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # Ubuntu's package sources for x86 have no arm64 packages, and Debian's do.
    container: ${{ matrix.suite == 'arm' && 'python:3.11-bookworm' || '' }}
    strategy:
      fail-fast: false
      matrix:
        suite: ${{ fromJSON(needs.list.outputs.suites) }}
    env:
      SUITE: ${{ matrix.suite }}
      # Lets Hatch's environments find the CPU build of torch.
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # The suite `released` runs the programs of an earlier release.
      - uses: actions/setup-python@v6
        if: matrix.suite != 'arm'
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2  # The suite installs the ollama program with it.
        if: matrix.suite == 'ollama'
      - run: .ci/full "$SUITE"
