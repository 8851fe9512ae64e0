# The same make targets as .ci/run, with one job for each.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-cluster]
    env:
      CONSTRAINTS: constraints.txt
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install the dependencies
        run: make .venv/.has-dev

      - name: Run the target
        if: matrix.target != 'test-cluster'
        run: make "$TARGET"

      - name: Install micromamba, which installs MinIO
        if: matrix.target == 'test-cluster'
        uses: mamba-org/setup-micromamba@v2
      - name: Run the target as root, with SLURM
        if: matrix.target == 'test-cluster'
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends slurmctld slurmd slurm-client munge iproute2
          make .minio/bin/minio
          sudo --preserve-env=CONSTRAINTS make "$TARGET"
