#!/usr/bin/env bash
# Builds the Python package from the kernels in build/, installs it into an environment of its own,
# and tests and type-checks it. Arguments go to pytest.
source "$(dirname "$0")/../common.sh"
source scripts/python.sh

[[ -f build/kernels/libmoed_kernels.a ]] || die "build/ has no kernels yet; run scripts/test"
install_pytorch
install_moed

say "Testing the Python package"
OMP_NUM_THREADS=1 run_python -m pytest --quiet --numprocesses=2 --dist=worksteal "$@"

say "mypy"
run_python -m mypy
