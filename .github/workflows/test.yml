name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "2.11.0", python: "3.12" }
          - { torch: "2.12.1", python: "3.11" }
          - { torch: "2.13.0", python: "3.11" }
          - { torch: "2.14.1", python: "3.11" }
          - { torch: "2.15.0", python: "3.11" }
          - { torch: "2.16.0", python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test TORCH=${{ matrix.torch }}
