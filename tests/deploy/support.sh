# For the scripts that test packaging and deployment. Source it after scripts/common.sh. It gives
# them a folder, $scratch, and ends their background processes when they exit.
source scripts/tools.sh
command -v python3 >/dev/null || install_packages python3

scratch=$(mktemp -d)
readonly scratch
clean_up() {
  # Last started, first stopped: a process may need an earlier one in order to stop.
  local process
  for process in $(jobs -p | tac); do
    kill "$process" 2>/dev/null && wait "$process" 2>/dev/null || true
  done
  rm -rf --one-file-system "$scratch"
}
trap clean_up EXIT

# need PROGRAM:PACKAGE... installs from conda-forge those that are not on PATH.
need() {
  local pair missing=()
  for pair in "$@"; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  install_from_conda_forge "${missing[@]}" && return 0
  [[ -z ${CI:-} ]] || die "CI needs ${missing[*]}, from PATH or through micromamba, mamba or conda"
  echo "Skipped: no ${missing[*]}, and no conda client to install with." >&2
  exit 0
}

# eventually SECONDS COMMAND... repeats the command until it succeeds.
eventually() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >"$scratch/attempt" 2>&1; do
    ((SECONDS < deadline)) || die "gave up on \`$*\`: $(tail -n 5 "$scratch/attempt")"
    sleep 0.1
  done
}

# expect WHAT WANTED GOT
expect() { [[ $3 == "$2" ]] || die "$1 is '$3', expected '$2'"; }

# refused TEXT COMMAND... needs the command to fail, and to say TEXT.
refused() {
  local text=$1 output
  shift
  if output=$("$@" 2>&1); then die "\`$*\` succeeded"; fi
  [[ $output == *"$text"* ]] || die "\`$*\` did not say '$text', but: $output"
}

free_port() {
  python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}
