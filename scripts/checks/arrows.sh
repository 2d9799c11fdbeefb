#!/usr/bin/env bash
# Keeps the includes between folders pointing one way, as CONTRIBUTING.md describes them.
source "$(dirname "$0")/../common.sh"

# A file's folder, and the folders that it may include. The first row that matches decides.
allowed='
  common/                common/
  kernels/core/          kernels/core/
  kernels/               kernels/
  models/                models/ kernels/
  server/runtime/layers/ server/runtime/ models/ kernels/
  server/runtime/        server/runtime/ kernels/core/
  server/rpc/            server/rpc/ server/runtime/ server/version.h models/ kernels/ v1/
  server/                server/ common/ models/ kernels/core/ kernels/unpermute/ v1/
  python/                python/ models/ kernels/
  client/cpp/            client/cpp/ models/ v1/ kernels/core/ kernels/op_list.h
  client/cli/            client/ bench/calls/ common/ models/ v1/ kernels/core/ kernels/op_list.h
  bench/calls/           bench/calls/ client/cpp/ models/ v1/ kernels/core/
'

# Each line has a file and one of the project's headers that it includes.
includes() {
  grep -rHoP --include='*.h' --include='*.cc' --include='*.cuh' --include='*.cu' \
    '^#include "moed/\K[^"]+' "$@" | tr : ' '
}

say "The arrows between folders"
includes common kernels models server client python bench/calls | awk -v allowed="$allowed" '
  BEGIN { rows = split(allowed, row, "\n") }
  {
    for (i = 1; i <= rows; ++i) {
      words = split(row[i], word, " ")
      if (words > 0 && index($1, word[1]) == 1) break
    }
    for (j = 2; j <= words; ++j) if (index($2, word[j]) == 1) next
    print $1 " may not include " $2
    failed = 1
  }
  END { exit failed }' || die "an include points the wrong way"

# tsort names the folders of any circle. The files that lie directly in the parent count as one.
for parent in kernels server/runtime; do
  includes $parent | grep " $parent/" | grep -v ' kernels/op_list.h' |
    sed -E "s#($parent/([^/ ]+/)?)[^ ]*#\1#g" | tsort >/dev/null ||
    die "folders of $parent/ include each other"
done

install_packages python3
python3 scripts/python_imports.py python | tsort >/dev/null || die "Python modules import in a circle"
