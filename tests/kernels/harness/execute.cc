#include "moed/tests/kernels/harness/execute.h"

#include <type_traits>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/tests/kernels/harness/describe.h"
#include "moed/tests/kernels/harness/image.h"

namespace moed::test {
namespace {

template <class Op>
constexpr bool kWritesRows = std::is_base_of_v<RowOptions, typename Op::Options>;

template <class Op>
bool Trims(const Case<Op>& call) {
  if constexpr (kWritesRows<Op>) {
    return call.options.unused_rows == UnusedRows::kTrimmed && !call.in.contains("slot_rows");
  }
  return false;
}

template <class Op>
void Trim(const Case<Op>& call, typename Op::Outputs outputs, Result& result) {
  if constexpr (kWritesRows<Op>) {
    const int64_t rows = result["num_rows"].Index(0);
    if (rows < 0 || rows > Op::Describe(call.options, call.inputs())->y.shape[0]) return;
    Op::Trim(call.options, rows, outputs);
    Op::Outputs::Visit(outputs, [&](const char* name, const Tensor& tensor, Role) {
      if (!tensor) return;
      HostTensor& whole = result.out.at(name);
      whole = HostTensor(Tensor(whole.bytes().data(), tensor.dtype, tensor.shape));
    });
  }
}

template <class Outputs>
std::vector<std::string_view> ChooseOutputs(const Outputs& outputs, const Staging& staging,
                                            bool trims) {
  std::vector<std::string_view> names;
  if (staging.wanted == Wanted::kDefault) return names;
  Random random(~staging.seed);
  const int one_in = staging.wanted == Wanted::kAll ? 1 : random.Pick({2, 2, 5});
  Outputs::Visit(outputs, [&](std::string_view name, const Tensor& tensor, Role) {
    if (tensor && (random.OneIn(one_in) || (trims && name == "num_rows"))) names.push_back(name);
  });
  return names;
}

// The kernel's own choices, from the call itself if it shows them, once they are found right.
absl::StatusOr<reference::Selection> CheckedSelection(Device& device, const RouterOptions& router,
                                                      const Tensors& in, const Result& result) {
  Case<Route> plain{{.router = router}, {}};
  for (const char* name :
       {"logits", "bias", "forced_ids", "active_tokens", "padding_mask", "expert_scales"}) {
    if (in.contains(name)) plain.in[name] = in.at(name);
  }
  reference::Selection selection;
  if (result.out.contains("ids") && result.out.contains("weights") && !in.contains("replicas")) {
    selection = {result["ids"], result["weights"]};
  } else {
    MOED_ASSIGN_OR_RETURN(const Result routed,
                          Execute(device, plain, {.wanted = Wanted::kDefault}));
    selection = {routed["ids"], routed["weights"]};
  }
  MOED_RETURN_IF_ERROR(reference::CheckSelection(router, plain.inputs(), selection));
  return selection;
}

absl::StatusOr<Answer> AnswerOfForward(Device& device, const Case<Forward>& call) {
  Forward::Inputs inputs = call.inputs();
  if (inputs.ids) return reference::Compute(call.options, inputs);
  MOED_ASSIGN_OR_RETURN(const Result chosen, Execute(device, call, {}));
  const HostTensor logits = reference::GateLogits(inputs);
  const Route::Inputs route{.logits = logits.view(),
                            .bias = inputs.layer.score_bias,
                            .expert_scales = inputs.layer.expert_scales};
  MOED_RETURN_IF_ERROR(reference::CheckSelection(call.options.layer.router, route,
                                                 {chosen["ids"], chosen["weights"]}));
  inputs.ids = chosen["ids"].view();
  inputs.weights = chosen["weights"].view();
  Answer answer = reference::Compute(call.options, inputs);
  for (const char* name : {"ids", "weights"}) answer.tensors[name] = chosen[name];
  return answer;
}

template <class Op>
absl::Status CompareWithReference(Device& device, const Case<Op>& call, const Staging& staging,
                                  const Result& got) {
  Answer want;
  if constexpr (std::is_base_of_v<Route::Options, typename Op::Options>) {
    MOED_ASSIGN_OR_RETURN(const reference::Selection selection,
                          CheckedSelection(device, call.options.router, call.in, got));
    want = reference::Compute(call.options, call.inputs(), selection);
    HostTensor& load = want.tensors.at("expert_load");
    for (int64_t e = 0; e < load.size(); ++e) load.Set(e, load[e] * staging.launches);
  } else if constexpr (std::is_same_v<Op, Forward>) {
    MOED_ASSIGN_OR_RETURN(want, AnswerOfForward(device, call));
  } else {
    want = reference::Compute(call.options, call.inputs());
  }
  MOED_RETURN_IF_ERROR(reference::CompareFault(want, got.status));
  if (staging.wanted == Wanted::kAll && got.out.size() != want.tensors.size()) {
    return absl::DataLossError("the reference has other outputs:" + Describe(want.tensors));
  }
  return reference::Compare(want, got.out);
}

}  // namespace

Staging RandomStaging(Random& random) {
  return {.wanted = random.Pick({Wanted::kAll, Wanted::kDefault, Wanted::kRandom}),
          .misaligned = random.OneIn(3),
          .launches = random.OneIn(6) ? 2 : 1,
          .overlap_previous = !random.OneIn(4),
          .overlap_next = random.OneIn(2),
          .seed = random.Bits()};
}

template <class Op>
absl::StatusOr<Result> Execute(Device& device, const Case<Op>& call, const Staging& staging) {
  typename Op::Inputs inputs = call.inputs();
  MOED_ASSIGN_OR_RETURN(typename Op::Outputs outputs, Op::Describe(call.options, inputs));
  MOED_RETURN_IF_ERROR(KeepOutputs(outputs, ChooseOutputs(outputs, staging, Trims(call))));
  MOED_ASSIGN_OR_RETURN(const size_t workspace, WorkspaceBytes<Op>(call.options, inputs, outputs));
  Image image(staging);
  Op::Inputs::Visit(inputs, [&](std::string_view name, Tensor& tensor, Role) {
    if (tensor) image.AddInput(name, tensor);
  });
  Op::Outputs::Visit(outputs, [&](std::string_view name, Tensor& tensor, Role) {
    if (tensor) image.AddOutput(name, tensor);
  });
  absl::StatusOr<Result> result = image.Run(device, workspace, [&](const Context& context) {
    return Run<Op>(call.options, inputs, outputs, context);
  });
  if (result.ok() && Trims(call)) Trim(call, outputs, *result);
  return result;
}

template <class Op>
absl::Status Verify(Device& device, const Case<Op>& call, const Staging& staging) {
  const absl::StatusOr<Result> got = Execute(device, call, staging);
  const absl::Status status =
      got.ok() ? CompareWithReference(device, call, staging, *got) : got.status();
  if (status.ok()) return absl::OkStatus();
  return {status.code(),
          absl::StrCat(status.message(), "\n  ", std::string(Op::kName), Describe(call.options),
                       "\n  in:", Describe(call.in), "\n  out:", got.ok() ? Describe(got->out) : "",
                       "\n  ", Describe(staging))};
}

// NOLINTBEGIN(bugprone-macro-parentheses): `Op` is a type.
#define MOED_INSTANTIATE(Op)                                                         \
  template absl::StatusOr<Result> Execute(Device&, const Case<Op>&, const Staging&); \
  template absl::Status Verify(Device&, const Case<Op>&, const Staging&)
// NOLINTEND(bugprone-macro-parentheses)

MOED_INSTANTIATE(Route);
MOED_INSTANTIATE(Plan);
MOED_INSTANTIATE(Permute);
MOED_INSTANTIATE(Unpermute);
MOED_INSTANTIATE(Quantize);
MOED_INSTANTIATE(Dispatch);
MOED_INSTANTIATE(SortChunks);
MOED_INSTANTIATE(Experts);
MOED_INSTANTIATE(Forward);
MOED_INSTANTIATE(RouteGradient);
MOED_INSTANTIATE(PermuteGradient);
MOED_INSTANTIATE(UnpermuteGradient);

}  // namespace moed::test
