#include "moed/server/runtime/lanes/graph_cache.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"

namespace moed::server {

GraphKey::GraphKey(OpCall& call, const Tensor& workspace, const Work& work)
    : options_(call.CopyOptions()) {
  arguments_.reserve(internal::kMaxOutputs / 2);
  int field = 0;
  const auto add = [&](const Tensor& tensor) {
    ++field;
    if (!tensor) return;
    const auto address = reinterpret_cast<uintptr_t>(tensor.data);
    arguments_.push_back({field, address, tensor.dtype, tensor.shape});
    hash_ = absl::HashOf(hash_, address, tensor.bytes());
  };
  for (const Field& input : call.inputs()) add(*input.tensor);
  for (const Field& output : call.outputs()) add(*output.tensor);
  for (const Tensor* resident : call.residents()) add(*resident);
  add(workspace);
  moves_.reserve(work.before.size() + work.after.size());
  moves_.insert(moves_.end(), work.before.begin(), work.before.end());
  moves_.insert(moves_.end(), work.after.begin(), work.after.end());
  for (const Move& move : moves_) hash_ = absl::HashOf(hash_, move.to, move.from);
}

bool GraphKey::Names(std::span<const std::byte> memory) const {
  const auto begin = reinterpret_cast<uintptr_t>(memory.data());
  const auto inside = [&](auto pointer) {
    return reinterpret_cast<uintptr_t>(pointer) - begin < memory.size();
  };
  return std::ranges::any_of(arguments_, inside, &Argument::address) ||
         std::ranges::any_of(moves_, inside, &Move::to) ||
         std::ranges::any_of(moves_, inside, &Move::from);
}

absl::Status GraphCache::Launch(OpCall& call, const Tensor& workspace, Work& work) {
  const auto bind = [&]() -> const Work& {
    work.kernels = call.Bind(workspace);
    return work;
  };
  {
    const std::lock_guard lock(mutex_);
    const Graph* graph =
        capacity_ > 0 ? FindOrCapture(GraphKey(call, workspace, work), bind) : nullptr;
    if (graph != nullptr) return stream_.Replay(*graph);
    ++use_.eager_runs;
  }
  return stream_.Launch(bind());
}

const Graph* GraphCache::FindOrCapture(GraphKey key, absl::FunctionRef<const Work&()> bind) {
  if (const Entry* found = entries_.Find(key)) {
    if (found->graph != nullptr) ++use_.replays;
    return found->graph.get();
  }
  if (!seen_once_.Remove(key)) {
    seen_once_.Add({std::move(key)});
    return nullptr;
  }
  absl::StatusOr<std::unique_ptr<Graph>> graph = stream_.Capture(bind());
  ++(graph.ok() ? use_.captures : use_.failed_captures);
  return entries_.Add({std::move(key), std::move(graph).value_or(nullptr)}).graph.get();
}

void GraphCache::Forget(std::span<const std::byte> memory) {
  const std::lock_guard lock(mutex_);
  const auto names_memory = [&](const auto& entry) { return entry.key.Names(memory); };
  entries_.RemoveIf(names_memory);
  seen_once_.RemoveIf(names_memory);
}

GraphUse GraphCache::use() const {
  const std::lock_guard lock(mutex_);
  GraphUse use = use_;
  use.cached =
      std::ranges::count_if(entries_.entries(), [](const Entry& entry) { return !!entry.graph; });
  return use;
}

}  // namespace moed::server
