#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moed/server/runtime/base/recent_list.h"
#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/lanes/op_call.h"

namespace moed::server {

// Everything that a graph bakes in: the op and its options, each tensor's field, address, dtype
// and shape, and the moves. Resident tensors count too, since they alone tell two layers apart.
class GraphKey {
 public:
  GraphKey(OpCall& call, const Tensor& workspace, const Work& work);

  bool operator==(const GraphKey&) const = default;
  size_t hash() const { return hash_; }
  bool Names(std::span<const std::byte> memory) const;

 private:
  struct Argument {
    int field;
    uintptr_t address;
    DType dtype;
    Shape shape;
    bool operator==(const Argument&) const = default;
  };

  size_t hash_ = 0;  // first, so that most comparisons end here
  std::vector<Argument> arguments_;
  std::vector<Move> moves_;
  AnyOptions options_;
};

struct GraphUse {
  uint64_t captures = 0;
  uint64_t replays = 0;
  uint64_t failed_captures = 0;
  uint64_t cached = 0;
  uint64_t eager_runs = 0;
};

// One stream's graphs. A key runs eagerly at first, is captured when seen again, and is replayed
// from then on. Keys seen once are kept apart, so that they push no graph out.
class GraphCache {
 public:
  // With a capacity of 0, everything runs eagerly.
  GraphCache(Stream& stream, size_t capacity)
      : stream_(stream), capacity_(capacity), entries_(capacity), seen_once_(capacity) {}

  // Runs, captures or replays the call on the stream. `work` comes with only its moves set. Only
  // the thread that holds the lane may call this.
  absl::Status Launch(OpCall& call, const Tensor& workspace, Work& work);

  // Destroys the graphs that name this memory, which no running call may be using. For any thread.
  void Forget(std::span<const std::byte> memory);
  GraphUse use() const;

 private:
  struct Entry {
    GraphKey key;
    std::unique_ptr<Graph> graph;  // null where capturing failed, so that it is not tried again
  };

  struct Sighting {
    GraphKey key;
  };

  // Null when the call is to run eagerly.
  const Graph* FindOrCapture(GraphKey key, absl::FunctionRef<const Work&()> bind);

  Stream& stream_;
  const size_t capacity_;

  mutable std::mutex mutex_;
  RecentList<Entry> entries_;
  RecentList<Sighting> seen_once_;
  GraphUse use_;
};

}  // namespace moed::server
