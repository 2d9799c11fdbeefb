// What Route and Dispatch derive from a selection.
#include <cmath>
#include <vector>

#include "moed/tests/reference/gate.h"
#include "moed/tests/reference/losses.h"
#include "moed/tests/reference/numbers.h"
#include "moed/tests/reference/reference.h"

namespace moed::reference {
namespace {

// A sum of weights in F32, in whichever order.
void AllowSum(const std::string& name, int64_t i, double magnitudes, Answer& answer) {
  answer.Allow(name, i, 1e-5 * magnitudes + kSameValue);
}

void AddResidualWeights(int first_zero, int experts, const Selection& selection, Answer& answer) {
  const Shape& shape = selection.ids.shape();
  HostTensor& residual = answer.Add("residual_weights", DType::kF32, {shape[0]});
  for (int64_t token = 0; token < shape[0]; ++token) {
    double sum = 0;
    double magnitudes = 0;
    for (int64_t slot = token * shape[1]; slot < (token + 1) * shape[1]; ++slot) {
      if (selection.ids[slot] < first_zero || selection.ids[slot] >= experts) continue;
      sum += selection.weights[slot];
      magnitudes += std::abs(selection.weights[slot]);
    }
    residual.Set(token, sum);
    AllowSum("residual_weights", token, magnitudes, answer);
  }
}

void AddExpertTables(int all_experts, const Selection& selection, Answer& answer) {
  const Shape& shape = selection.ids.shape();
  HostTensor& dense = answer.Add("dense_weights", DType::kF32, {shape[0], all_experts});
  HostTensor& mask = answer.Add("mask", DType::kBool, {shape[0], all_experts});
  HostTensor& load = answer.Add("expert_load", DType::kI64, {all_experts});
  for (int64_t slot = 0; slot < shape.elements(); ++slot) {
    const int64_t id = selection.ids.Index(slot);
    if (id < 0) continue;
    const int64_t at = slot / shape[1] * all_experts + id;
    dense.Set(at, dense[at] + selection.weights[slot]);
    AllowSum("dense_weights", at, mask[at] == 0 ? 0 : std::abs(dense[at]), answer);
    mask.Set(at, 1);
    load.Set(id, load[id] + 1);
  }
}

void AssignReplicas(const Route::Options& options, const Tensor& replicas, HostTensor& ids,
                    Answer& answer) {
  const int64_t most = replicas.shape[1];
  const int64_t physical = options.layout ? options.layout->num_experts : kMaxExperts;
  std::vector<int64_t> chosen(replicas.shape[0]);
  for (int64_t slot = 0; slot < ids.size(); ++slot) {
    const int64_t expert = ids.Index(slot);
    if (expert < 0) continue;
    ids.Set(slot, -1);
    int64_t count = 0;
    while (count < most && IndexAt(replicas, expert * most + count) >= 0) ++count;
    if (count == 0) continue;
    const int64_t at = expert * most + (chosen[expert]++ + options.router.replica_rotation) % count;
    if (IndexAt(replicas, at) < physical) {
      ids.Set(slot, IndexAt(replicas, at));
    } else {
      answer.Report(Fault::kBadReplica, at);
    }
  }
}

void AddPacked(Answer& answer) {
  const HostTensor& ids = answer["ids"];
  const HostTensor& weights = answer["weights"];
  HostTensor& packed = answer.Add("packed", DType::kI32, ids.shape());
  for (int64_t slot = 0; slot < ids.size(); ++slot) {
    packed.SetBits(slot, BitsAt(ids.view(), slot) << 16 | Encode(DType::kBF16, weights[slot]));
  }
}

Answer WithoutPlan(const Route::Options& options, const Route::Inputs& inputs,
                   const Selection& selection) {
  const RouterOptions& router = options.router;
  const int experts = NumExperts(router, inputs.logits);
  Answer answer;
  answer.tensors["weights"] = selection.weights;
  HostTensor& ids = answer.tensors["ids"] =
      HostTensor::Of(options.ids_dtype, selection.ids.shape(), selection.ids.Values());
  if (inputs.replicas) AssignReplicas(options, inputs.replicas, ids, answer);
  AddPacked(answer);
  if (router.zero_experts > 0) {
    AddResidualWeights(experts - router.zero_experts, experts, selection, answer);
  }
  AddExpertTables(experts + router.shared_experts, selection, answer);
  if (options.losses) AddLosses(options, inputs, answer);
  return answer;
}

LayoutOptions LayoutOf(const Route::Options& options, const Route::Inputs& inputs) {
  LayoutOptions layout = options.layout.value_or(LayoutOptions());
  if (layout.num_experts != 0) return layout;
  // Zero experts need no rows, but shared experts' ids lie beyond theirs.
  const RouterOptions& router = options.router;
  layout.num_experts = NumExperts(router, inputs.logits) +
                       (router.shared_experts > 0 ? router.shared_experts : -router.zero_experts);
  return layout;
}

Plan::Inputs ChoicesOf(const Answer& routed, const Route::Inputs& inputs) {
  return {.ids = routed["ids"].view(),
          .weights = routed["weights"].view(),
          .expert_map = inputs.expert_map};
}

}  // namespace

Answer Compute(const Route::Options& options, const Route::Inputs& inputs,
               const Selection& selection, Rows rows) {
  Answer answer = WithoutPlan(options, inputs, selection);
  if (options.layout) {
    answer.Merge(
        Compute(Plan::Options{LayoutOf(options, inputs)}, ChoicesOf(answer, inputs), rows));
  }
  return answer;
}

Answer Compute(const Dispatch::Options& options, const Dispatch::Inputs& inputs,
               const Selection& selection) {
  Answer answer = WithoutPlan(options, inputs, selection);
  const RowOptions& row_options = options;
  const RowInputs& row_inputs = inputs;
  answer.Merge(Compute(Permute::Options{row_options, LayoutOf(options, inputs)},
                       Permute::Inputs{row_inputs, ChoicesOf(answer, inputs)}));
  return answer;
}

}  // namespace moed::reference
