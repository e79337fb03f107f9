name: CI
on:
  push: {branches: [main]}
  pull_request:
  schedule: [{cron: "17 3 * * 1"}]
  workflow_dispatch:
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
      - uses: mamba-org/setup-micromamba@add3a49764cedee8ee24e82dfde87f5bc2914462 # v2.0.7
        with: {micromamba-binary-path: /usr/local/bin/micromamba}
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      # The runner has Docker, kind, kubectl and Helm.
      - run: .ci/run
      - run: docker build .

  arm64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: cargo test --locked --lib --test plugin
      - run: docker build .

  macos:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - run: cargo run --locked -- simulate examples/walk-through.yaml
      - run: cargo run --locked -- kubectl --help

  slow:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The guest is built from Debian's packages.
    container:
      image: rust:1.95-bookworm
      options: --privileged --cgroupns=host
    strategy:
      fail-fast: false
      matrix:
        command:
          - hack/e2e-numa newest
          - hack/e2e-numa 6.12 partitions
          - hack/e2e-upgrade
          - hack/e2e-lifecycle
          - hack/e2e-dra
          - hack/e2e-readme
          - hack/check-client
          - hack/check-signing
          - hack/e2e-fleet churn
          - hack/e2e-migrate
          - hack/e2e-podresources
          - hack/chaos
          - hack/plant-faults
          - hack/fuzz
          - hack/check-release --advisories
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        # hack/e2e-upgrade builds an older commit.
        with: {fetch-depth: 0}
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@add3a49764cedee8ee24e82dfde87f5bc2914462 # v2.0.7
        with: {micromamba-binary-path: /usr/local/bin/micromamba}
      - run: apt-get update && ${{ matrix.command }}
