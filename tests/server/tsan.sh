#!/usr/bin/env bash
# Runs the server's concurrent tests under ThreadSanitizer. Arguments go to the tests.
source "$(dirname "$0")/../../scripts/common.sh"

build moed_server_tsan_tests
tests=build/moed_server_tsan_tests
# The distribution's libraries are not instrumented, so the sanitizer would see what they allocate
# and copy, but not their locks.
ldd $tests | awk '$1 ~ /^lib(grpc|gpr|upb|absl|stdc)/ { print "called_from_lib:" $1 }' \
  >build/tsan_suppressions.txt
printf 'race:%s\n' grpc::internal::CallOp grpc_core::AVL >>build/tsan_suppressions.txt  # its templates
filter='Reuse.Sixteen*:About.Resetting*:Buffer*:*Streams*:DeviceFaults*:Errors.CallsCutOff*:Metrics*'
filter+=':HostExports*:Regions.AReplay*:Program.Sigterm*:Program.ALost*'
filter+=':Layers.Concurrent*:Merging*:ManyWorkers*:Loading.Health*:StartUp.Sigterm*-*/cuda'
TSAN_OPTIONS="suppressions=$PWD/build/tsan_suppressions.txt" $tests --gtest_filter="$filter" "$@"
