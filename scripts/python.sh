# A Python environment in .tools/ with PyTorch and the package. Source it after common.sh.

# Kept off PATH, where CMake would prefer its abseil and protobuf to the distribution's.
environment=$tools/python
readonly torch_version=2.13

run_python() { "$environment/bin/python" "$@"; }
pip_install() { run_python -m pip install --quiet --disable-pip-version-check --root-user-action=ignore "$@"; }

# Given "cuda", PyPI's build goes into an environment of its own. It is some GB larger than
# conda-forge's build for the CPU.
install_pytorch() {
  local conda=
  if [[ ${1:-} == cuda ]]; then
    environment=$tools/python-cuda
  else
    conda=$(command -v micromamba mamba conda | head -n 1) || true
  fi
  [[ -d $(echo "$environment"/lib/python3.??/site-packages/torch) ]] && return 0
  say "Installing PyTorch"
  if [[ -n $conda ]]; then
    "$conda" create --yes --quiet --prefix "$environment" --override-channels -c conda-forge \
      python=3.12 pip "pytorch-cpu=$torch_version" >/dev/null
  else
    install_packages python3-dev python3-venv
    /usr/bin/python3 -m venv "$environment"
    pip_install "torch==$torch_version.*"
  fi
}

# Builds a wheel from the kernels in build/, and installs it. The wheel stays in $environment-build/,
# and works on other machines, since auditwheel copies abseil and Highway into it.
install_moed() {
  # Compiling all of transformers to bytecode would take longer than importing the part in use.
  pip_install --no-compile -r tests/python/requirements.txt
  say "Building the Python package"
  local name folder=$environment-build settings=(MOED_REUSE_BUILD="$PWD/build")
  for name in MOED_CUDA absl_DIR hwy_DIR; do
    settings+=("$name=$(sed -n "s/^$name:[A-Z]*=//p" build/CMakeCache.txt)")
  done
  rm -f "$folder"/*.whl
  run_python -m pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-deps \
    --wheel-dir="$folder" --config-settings=build-dir="$folder" \
    "${settings[@]/#/--config-settings=cmake.define.}" .
  PATH=$environment/bin:$PATH auditwheel repair --wheel-dir="$folder" "$folder"/*.whl
  pip_install --no-deps --force-reinstall "$folder"/*manylinux*.whl
}
