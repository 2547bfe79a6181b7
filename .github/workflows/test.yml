name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  linux:
    strategy:
      fail-fast: false
      matrix:
        include:
          - runner: ubuntu-24.04
            pytest: ""
          # The emulated host is x86-64, and could not run this program.
          - runner: ubuntu-24.04-arm
            pytest: --ignore=tests/hosts/test_ordinary_host.py
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The tests need Debian, and a /usr that is a plain folder, which a container's overlay is not.
      - name: Unpack Debian 12 with Rust
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo mkdir /debian
          docker export "$(docker create rust:1.95-bookworm)" | sudo tar -x -C /debian
          sudo cp -r . /debian/source
          sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
      - name: Run the checks
        env:
          PYTEST_ADDOPTS: ${{ matrix.pytest }}
        run: |
          sudo podman run --rm --privileged --pids-limit=-1 --shm-size=2g --workdir /source \
            --env RUSTUP_HOME=/usr/local/rustup --env CARGO_HOME=/usr/local/cargo \
            --env PATH=/usr/local/cargo/bin:/usr/local/bin:/usr/sbin:/usr/bin \
            --env "PYTEST_ADDOPTS=$PYTEST_ADDOPTS" --rootfs /debian .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup default 1.95
      - name: Install the client
        run: |
          python3 -m venv .venv
          .venv/bin/pip install .
          .venv/bin/python -c 'import sandbank'
          .venv/bin/sandbank ls 2>&1 | grep SANDBANK_URL
