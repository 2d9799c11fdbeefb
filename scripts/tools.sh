# The programs that tests and linters need beyond the distribution's. They go into .tools/.
export PATH=$tools/conda/bin:$tools/venv/bin:$PATH

# Installs into $conda_prefix, if that is set. Returns 1 where there is no conda client, or it fails.
install_from_conda_forge() {
  local client verb=create prefix=${conda_prefix:-$tools/conda}
  client=$(command -v micromamba mamba conda | head -n 1) || true
  [[ -n $client ]] || return 1
  [[ -d $prefix/conda-meta ]] && verb=install
  say "Installing $* from conda-forge"
  "$client" "$verb" --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
}

install_test_tools() {
  install_packages git jq openssl
  command -v grpcurl >/dev/null || install_from_conda_forge grpcurl || {
    [[ -z ${CI:-} ]] || die "CI needs grpcurl, from PATH or through micromamba, mamba or conda"
    echo "No grpcurl, and no conda client to install it with: its test will be skipped." >&2
  }
}

# Version 22 leaves the libraries' headers unchecked, which makes it many times faster than 14.
install_clang_tidy() {
  install_packages clang-tidy-22 libclang-rt-22-dev && return 0
  [[ -z ${CI:-} ]] || die "CI needs clang-tidy-22, which apt does not have"
  echo "Skipped: apt does not have clang-tidy-22." >&2
  exit 0
}

install_linters() {
  install_packages git clang-format-14 python3-venv
  [[ -x $tools/venv/bin/pip ]] || /usr/bin/python3 -m venv "$tools/venv"
  "$tools/venv/bin/pip" install --quiet --disable-pip-version-check -r scripts/lint-requirements.txt
}
