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
    runs-on: ubuntu-latest
    # .ci/run installs Debian packages. On Ubuntu, chromium is a snap that cannot read /tmp.
    container:
      image: python:3.14
      options: --init
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      # The container's user does not own the checkout, and the tests list its files with git.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
