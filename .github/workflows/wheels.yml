name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  pure:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: make wheel KIND=pure
      - uses: actions/upload-artifact@v4
        with:
          name: pure
          path: wheelhouse/*.whl

  cpu:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run 'cibuildwheel>=3,<4'
      - uses: actions/upload-artifact@v4
        with:
          name: cpu-${{ matrix.os }}
          path: wheelhouse/*.whl

  cuda:
    strategy:
      fail-fast: false
      matrix:
        cuda: ["12.8", "13.0"]
        python: [cp310, cp311, cp312, cp313, cp314]
    runs-on: ubuntu-24.04
    env:
      CIBW_BUILD: ${{ matrix.python }}-manylinux_x86_64
      CIBW_BEFORE_ALL_LINUX: bash {project}/tools/install_cuda.sh ${{ matrix.cuda }}
      CIBW_ENVIRONMENT_LINUX: RJM_FAST_CUDA=1 CUDA_HOME=/usr/local/cuda-${{ matrix.cuda }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run 'cibuildwheel>=3,<4'
      - uses: actions/upload-artifact@v4
        with:
          name: cuda-${{ matrix.cuda }}-${{ matrix.python }}
          path: wheelhouse/*.whl
