// Valid calls drawn at random. None of them has a device fault.
#pragma once

#include <vector>

#include "moed/tests/kernels/harness/execute.h"

namespace moed::test {

// The sizes that the kernels have fast paths for.
struct Model {
  const char* name;
  int experts;
  int width;
  bool biased;
  RouterOptions router;
};
std::vector<Model> Models();
Case<Route> ModelRoute(Random& random, const Model& model, int tokens, DType dtype);
Case<Dispatch> ModelDispatch(Random& random, const Model& model, int tokens, int width);

// 0, 1, or up to `most` and 16384.
int RandomTokens(Random& random, int most);
int RandomExperts(Random& random);
int RandomWidth(Random& random);
int RandomDivisor(Random& random, int number);

// A router, its logits and the inputs that weigh or bias them.
Case<Route> RandomSelection(Random& random, int most_tokens = 16384);
// The same, at times with forced ids, active tokens, replicas and a layout.
Case<Route> RandomRoute(Random& random, int most_rows = 1 << 16);

// The experts that a call's layout is for, given or by default.
int PlannedExperts(const Case<Route>& call);

// A layout for `tokens` x `slots` choices that makes about `most_rows` rows at most. It may add an
// `expert_map` to `in`, and needs weights for Drop::kLightest.
LayoutOptions RandomLayout(Random& random, int experts, int tokens, int slots, int most_rows,
                           Tensors& in);
Case<Plan> RandomPlan(Random& random, int least_slots, int most_slots);

// Activations of widely varying size, at times with special values.
HostTensor RandomActivations(Random& random, DType dtype, const Shape& shape);
// Options for rows of `width`, and an `x` and any `scales` that fit them.
QuantizationOptions RandomQuantization(Random& random, int tokens, int width, int experts,
                                       Tensors& in);
Case<Quantize> RandomQuantize(Random& random);

// These mostly have a block format, and draw every Hadamard size and activation.
QuantizationOptions RandomBlockQuantization(Random& random, int tokens, int width, int experts,
                                            Tensors& in);
Case<Quantize> RandomBlockQuantize(Random& random);
Case<Permute> RandomBlockPermute(Random& random);

Case<Permute> RandomPermute(Random& random, bool quantized);
// The same call, made from the plan that it would have made.
Case<Permute> WithEarlierPlan(Random& random, Case<Permute> call);
Case<Dispatch> RandomDispatch(Random& random);

// [tokens, slots]: distinct rows below `rows`, and some -1.
HostTensor RandomSlotRows(Random& random, int tokens, int slots, int rows);
// No two slots name one row. With `finite`, all values are ordinary and share a dtype.
Case<Unpermute> RandomUnpermute(Random& random, bool finite = false);
Case<SortChunks> RandomSortChunks(Random& random);

// With `smooth`, there are few tokens, and their logits are finite F32.
Case<RouteGradient> RandomRouteGradient(Random& random, bool smooth = false);
// These have losses, and at times padding and total counts. No CUDA kernel runs them.
Case<Route> RandomRouteWithLosses(Random& random);
Case<RouteGradient> RandomLossGradient(Random& random);
Case<PermuteGradient> RandomPermuteGradient(Random& random);
Case<UnpermuteGradient> RandomUnpermuteGradient(Random& random);

}  // namespace moed::test
