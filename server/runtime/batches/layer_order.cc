#include "moed/server/runtime/batches/layer_order.h"

#include <algorithm>
#include <utility>

namespace moed::server {

int NextLayer(std::span<const WaitingLayer> waiting, int layers) {
  const WaitingLayer& oldest = *std::ranges::max_element(waiting, {}, &WaitingLayer::waited);
  if (oldest.waited > Patience(std::ssize(waiting))) return oldest.position;

  int next = 0;
  std::pair<int, int64_t> best;  // the stretch behind it, and then how long it has waited
  int previous = waiting.back().position - layers;
  for (const WaitingLayer& layer : waiting) {
    const std::pair claim(layer.position - std::exchange(previous, layer.position), layer.waited);
    if (claim <= best) continue;
    best = claim;
    next = layer.position;
  }
  return next;
}

}  // namespace moed::server
