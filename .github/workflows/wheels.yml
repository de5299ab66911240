name: wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths:
      - rlblocks/kernels/native_kernels/**
      - setup.py
      - pyproject.toml
      - MANIFEST.in
      - .github/workflows/wheels.yml
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install cibuildwheel==4.4.0
      - run: python -m cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      # This also builds a wheel from the sdist, which shows that no source is missing.
      - run: pipx run build
        env:
          RLBLOCKS_REQUIRE_EXTENSION: "1"
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
