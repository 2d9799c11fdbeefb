#pragma once

#include "moed/kernels/core/cpu/nodes.h"
#include "moed/kernels/experts/experts.h"

namespace moed::internal {

// Puts each expert's memory on the NUMA node whose threads will read it. A page goes to the node
// that first writes it, so call this before the weights are loaded. Unlike a memory policy, that
// needs no privilege in a container. With one node it does nothing.
void SpreadOverNodes(const ExpertWeights& weights, const Nodes& nodes = Nodes::Usable());

}  // namespace moed::internal
