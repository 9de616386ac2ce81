#!/usr/bin/env bash
# Installs nvcc and the static runtime of one CUDA version, such as 13.0, in a manylinux_2_28 image.
set -euo pipefail
version=${1/./-}
dnf install -y dnf-plugins-core
dnf config-manager --add-repo \
  https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
dnf install -y "cuda-nvcc-$version" "cuda-cudart-devel-$version" "cuda-cccl-$version"
