#include <cmath>

#include "moed/tests/kernels/harness/cases.h"
#include "moed/tests/reference/gate.h"

namespace moed::test {
namespace {

// Adds the options and the inputs of the losses. A token keeps one finite logit, so that its
// logsumexp is finite.
template <class Op>
void DrawLosses(Random& random, bool with_counts, Case<Op>& call) {
  HostTensor& logits = call.in["logits"];
  const int tokens = logits.shape()[0];
  const int experts = reference::NumExperts(call.options.router, logits.view());
  for (int64_t i = 0; i < logits.size(); ++i) {
    if (logits[i] == INFINITY || (i % logits.shape()[1] == 0 && !std::isfinite(logits[i])))
      logits.Set(i, 1);
  }
  const int sequences = tokens == 0 || random.OneIn(3) ? 1 : RandomDivisor(random, tokens);
  call.options.losses = {.sequences = sequences, .interleaved = random.OneIn(2)};
  if (random.OneIn(2)) {
    call.in["padding_mask"] = HostTensor(DType::kBool, {tokens});
    random.Sprinkle(call.in["padding_mask"], random.Pick({1, 2, 2, 9}), {1});
  }
  if (random.OneIn(4)) call.in["active_tokens"] = random.Uniform(DType::kI32, {1}, 0, tokens);
  if (!with_counts) return;
  const DType dtype = random.Pick({DType::kI32, DType::kI64, DType::kF32});
  call.in["total_counts"] =
      random.Uniform(dtype, {sequences, experts}, 0, random.Pick({0, 3, 5000}));
}

}  // namespace

Case<Route> RandomRouteWithLosses(Random& random) {
  Case<Route> call = RandomRoute(random, 256);
  HostTensor& logits = call.in["logits"];
  // F32 may tie two capped logits that are close, so these are equal or far apart.
  logits = call.options.router.soft_cap > 0 || random.OneIn(4)
               ? random.Ties(logits.dtype(), logits.shape(), 9)
               : random.Normal(logits.dtype(), logits.shape(), 2);
  if (random.OneIn(4)) random.Sprinkle(logits, 9, {NAN, -INFINITY});
  DrawLosses(random, random.OneIn(3), call);
  return call;
}

Case<RouteGradient> RandomLossGradient(Random& random) {
  Case<RouteGradient> call = RandomRouteGradient(random);
  const int wanted = random.Int(1, 3);
  DrawLosses(random, wanted != 2, call);
  if (wanted != 2) call.in["grad_balance_loss"] = random.Normal(random.FloatType(), {1});
  if (wanted != 1) call.in["grad_z_loss"] = random.Normal(random.FloatType(), {1});
  if (call.options.router.score == Score::kSparseMixer || random.OneIn(2))
    call.in.erase("grad_weights");
  return call;
}

Case<RouteGradient> RandomRouteGradient(Random& random, bool smooth) {
  Case<Route> route = RandomSelection(random, smooth ? 2 : 200);
  RouterOptions& router = route.options.router;
  HostTensor& logits = route.in["logits"];
  logits = random.Normal(smooth ? DType::kF32 : logits.dtype(), logits.shape(), 2);
  if (!smooth && random.OneIn(3)) random.Sprinkle(logits, 9, {NAN, INFINITY, -INFINITY});
  if (router.score == Score::kSparseMixer) router.soft_cap = 0;  // F32 may tie two capped logits

  HostTensor ids = reference::Select(router, route.inputs()).ids;
  const bool may_be_forced = router.score != Score::kSparseMixer;
  if (may_be_forced && router.shared_experts == 0 && random.OneIn(3)) {
    random.Sprinkle(ids, 4, {-1, 0, 0, 1 << 20});
  }
  Case<RouteGradient> call{{router}, std::move(route.in)};
  call.in.erase("bias");
  call.in["ids"] = HostTensor::Of(random.IndexType(), ids.shape(), ids.Values());
  call.in["grad_weights"] = random.Normal(random.FloatType(), ids.shape());
  return call;
}

Case<PermuteGradient> RandomPermuteGradient(Random& random) {
  const Case<Unpermute> gather = RandomUnpermute(random, true);
  const HostTensor& rows = gather.in.at("y");
  const HostTensor& slot_rows = gather.in.at("slot_rows");
  Case<PermuteGradient> call{{random.OneIn(2)}, {{"grad_y", rows}, {"slot_rows", slot_rows}}};
  if (random.OneIn(2)) {
    call.in["grad_row_weights"] = random.Normal(random.FloatType(), {rows.shape()[0]});
  }
  if (call.options.weigh_input) {
    call.in["x"] = random.Normal(rows.dtype(), {slot_rows.shape()[0], rows.shape()[1]});
    call.in["weights"] = random.Normal(random.FloatType(), slot_rows.shape());
  }
  return call;
}

Case<UnpermuteGradient> RandomUnpermuteGradient(Random& random) {
  Case<UnpermuteGradient> call{{}, RandomUnpermute(random, true).in};
  const HostTensor& y = call.in["y"];
  const HostTensor& slot_rows = call.in["slot_rows"];
  call.in["grad_x"] = random.Normal(y.dtype(), {slot_rows.shape()[0], y.shape()[1]});
  if (random.OneIn(2)) return call;
  HostTensor& row_tokens = call.in["row_tokens"] =
      HostTensor::Filled(random.IndexType(), {y.shape()[0]}, -1);
  for (int64_t slot = 0; slot < slot_rows.size(); ++slot) {
    if (slot_rows[slot] >= 0)
      row_tokens.SetBits(slot_rows.Index(slot), slot / slot_rows.shape()[1]);
  }
  return call;
}

}  // namespace moed::test
