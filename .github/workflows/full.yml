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
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/full "$SUITE"
