#pragma once

#include <cstdint>

namespace moed::server {

// What a server may use. docs/flags.md explains each. The runtime works out a size that is 0,
// and a count that is kByDefault, from the host, the device and the model.
struct Limits {
  static constexpr uint64_t kLargestMessage = INT32_MAX;  // that protobuf can parse
  static constexpr int kLongestLeaseSeconds = 86400;
  static constexpr int kByDefault = -1;

  uint64_t max_message_bytes = kLargestMessage;
  uint64_t max_output_bytes = uint64_t{4} << 30;
  uint64_t max_device_bytes = 0;
  int lanes = 8;  // --streams, since each has one
  int max_queue = 1024;
  int max_graphs = kByDefault;  // for each lane
  int max_load_counters = 1024;
  uint64_t max_host_bytes = 0;
  uint64_t max_pinned_bytes = 0;
  uint64_t max_buffer_bytes = 0;
  int max_buffers = 4096;
  uint64_t max_region_bytes = uint64_t{64} << 30;
  int max_regions = 256;
  int max_exchanges = 1024;
  int lease_seconds = 300;
  int send_timeout_seconds = 60;
  int max_connections = kByDefault;
  int max_merged_tokens = 256;
};

}  // namespace moed::server
