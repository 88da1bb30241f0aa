name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  app:
    name: ${{ matrix.app }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        app: [paddle_resnet, pytorch_fixres_npu, tensorflow_vnet, mindspore_slb, tensorflow_epl_resnet]
    env:
      APP: ${{ matrix.app }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make lint
      - run: make test FULL=1 JOBS=1
