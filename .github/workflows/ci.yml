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
  fast:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make test-fast

  cluster:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The test cluster is made of Debian's packages, network namespaces and mounts, so it needs a privileged container.
    container:
      image: debian:bookworm
      options: --privileged --init --shm-size=2g
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make python3
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The checkout belongs to the runner's user, and the tests run as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
