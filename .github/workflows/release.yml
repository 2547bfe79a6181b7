name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  build:
    strategy:
      matrix:
        # The builder's glibc decides where a wheel installs, so these are the oldest runners.
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup default 1.95
      # npm publishes from a workflow only a package that names the workflow's repository.
      - run: npm pkg set "repository.url=git+$GITHUB_SERVER_URL/$GITHUB_REPOSITORY.git"
        working-directory: typescript
      - run: scripts/release
      - name: Install the wheel
        run: |
          python3 -m venv .venv
          .venv/bin/pip install --no-index dist/*.whl
          .venv/bin/python -c 'import sandbank'
          .venv/bin/sandbank --version
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      # PyPI and npm trust this workflow, so it keeps no token.
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: built
      - name: Sort the files, and check that the tag is their version
        run: |
          mkdir all python
          for folder in built/*; do cp "$folder"/* all; done
          cp all/*.whl "all/sandbank-${GITHUB_REF_NAME#v}.tar.gz" python
          test -e "all/sandbank-${GITHUB_REF_NAME#v}.tgz"
          cd all && sha256sum -- * >../SHA256SUMS
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: python
      - uses: actions/setup-node@v5
        with:
          node-version: 24
      - run: npm publish ./all/*.tgz
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes all/* SHA256SUMS
