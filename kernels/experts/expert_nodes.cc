#include "moed/kernels/experts/expert_nodes.h"

namespace moed::internal {

void SpreadOverNodes(const ExpertWeights& weights, const Nodes& nodes) {
  constexpr int64_t kSmallestPage = 4096;
  if (nodes.count() == 1) return;
  nodes.OnEach([&](int node, int thread, int threads) {
    ExpertWeights::Visit(weights, [&](auto, const Tensor& stack, Role) {
      if (!stack || stack.bytes() == 0) return;
      const int64_t experts = stack.shape[0];
      const int64_t expert_bytes = stack.bytes() / experts;
      const int64_t begin = nodes.FirstOf(node, experts) * expert_bytes;
      const int64_t bytes = nodes.FirstOf(node + 1, experts) * expert_bytes - begin;
      const int64_t end = begin + bytes * (thread + 1) / threads;
      for (int64_t at = begin + bytes * thread / threads; at < end; at += kSmallestPage) {
        stack.as<std::byte>()[at] = {};
      }
    });
  });
}

}  // namespace moed::internal
