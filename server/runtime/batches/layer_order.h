// Which layer the device serves next, when calls wait for several.
#pragma once

#include <cstdint>
#include <span>

namespace moed::server {

// A layer for which calls wait.
struct WaitingLayer {
  int position = 0;    // among the server's layers
  int64_t waited = 0;  // the batches that have run since its oldest call came
};

// Workers walk through the layers in a circle, and only those at the same layer can share a batch.
// Taking calls in order of arrival would keep them as far apart as they have drifted. So the
// rearmost go first, until they have caught up with those ahead. On a circle, the rearmost are
// those with the longest stretch of empty layers behind them.
//
// Returns a position. `waiting` is in ascending order of position, and not empty.
int NextLayer(std::span<const WaitingLayer> waiting, int layers);

// A layer that has waited for more batches than this goes first, wherever it is. It grows with the
// number of waiting layers, so that those who are catching up still get half of the turns.
constexpr int64_t Patience(int64_t waiting_layers) { return 16 + 2 * waiting_layers; }

}  // namespace moed::server
