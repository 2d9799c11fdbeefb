#include "moed/tests/kernels/harness/describe.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace moed::test {
namespace {

std::string Text(int value) { return std::to_string(value); }
std::string Text(float value) { return absl::StrFormat("%.9g", value); }
std::string Text(const std::optional<int>& value) { return Text(value.value_or(-1)); }
std::string Text(DType dtype) { return std::string(NameOf(dtype)); }

template <class Enum>
std::string Choice(Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? names.begin()[index] : std::to_string(index);
}
std::string Text(Score v) { return Choice(v, {"softmax", "sigmoid", "sqrt_softplus", "mixer"}); }
std::string Text(Drop v) { return Choice(v, {"last", "lightest"}); }
std::string Text(Format v) { return NamesOf(v).at(static_cast<size_t>(v)); }
std::string Text(Scaling v) { return Choice(v, {"per_group", "per_row", "static", "per_expert"}); }
std::string Text(ScaleLayout v) { return NamesOf(v).at(static_cast<size_t>(v)); }
std::string Text(Activation v) { return NamesOf(v).at(static_cast<size_t>(v)); }
std::string Text(UnusedRows v) { return Choice(v, {"zero", "unwritten", "trimmed"}); }
std::string Text(ExpertActivation v) {
  return Choice(v, {"silu", "swiglu_oai", "capped_silu", "gelu", "gelu_tanh", "relu_squared"});
}
std::string Text(Wanted v) { return Choice(v, {"all", "default", "random"}); }

template <class Value>
std::string Field(const char* name, const Value& value, const Value& standard) {
  return value == standard ? "" : absl::StrCat(" ", name, "=", Text(value));
}

#define MOED_FIELD(name) Field(#name, options.name, std::decay_t<decltype(options)>().name)

std::string Text(const RouterOptions& options) {
  return absl::StrCat(MOED_FIELD(top_k), MOED_FIELD(score), MOED_FIELD(groups),
                      MOED_FIELD(top_groups), MOED_FIELD(group_terms), MOED_FIELD(renormalize),
                      MOED_FIELD(scale), MOED_FIELD(norm_order), MOED_FIELD(norm_epsilon),
                      MOED_FIELD(soft_cap), MOED_FIELD(jitter), MOED_FIELD(shared_experts),
                      MOED_FIELD(shared_weight), MOED_FIELD(shared_logits),
                      MOED_FIELD(zero_experts), MOED_FIELD(replica_rotation));
}

std::string Text(const LayoutOptions& options) {
  return absl::StrCat(" layout{", MOED_FIELD(num_experts), MOED_FIELD(first_expert),
                      MOED_FIELD(local_experts), MOED_FIELD(expert_stride), MOED_FIELD(align),
                      MOED_FIELD(rows), MOED_FIELD(truncate), MOED_FIELD(expert_capacity),
                      MOED_FIELD(drop), MOED_FIELD(pad_to_capacity), MOED_FIELD(merge_duplicates),
                      MOED_FIELD(ranks), MOED_FIELD(max_choices), " }");
}

std::string Text(const QuantizationOptions& options) {
  return absl::StrCat(" quantization{", MOED_FIELD(format), MOED_FIELD(hadamard),
                      MOED_FIELD(hadamard_in_f32), MOED_FIELD(scaling), MOED_FIELD(group_size),
                      MOED_FIELD(min_magnitude), MOED_FIELD(power_of_two), MOED_FIELD(scale_layout),
                      MOED_FIELD(activation), MOED_FIELD(rows_per_expert), MOED_FIELD(limit),
                      MOED_FIELD(alpha), MOED_FIELD(interleaved), " }");
}

std::string Text(const LossOptions& options) {
  return absl::StrCat(" losses{", MOED_FIELD(sequences), MOED_FIELD(interleaved), " }");
}

std::string Text(const RowOptions& options) {
  return absl::StrCat(MOED_FIELD(weigh_input), MOED_FIELD(transpose_scales),
                      MOED_FIELD(unused_rows),
                      options.quantization ? Text(*options.quantization) : "");
}

std::string Text(const ExpertOptions& options) {
  return absl::StrCat(" {", MOED_FIELD(activation), MOED_FIELD(limit), MOED_FIELD(alpha),
                      MOED_FIELD(interleaved), MOED_FIELD(transposed), MOED_FIELD(weigh_input),
                      MOED_FIELD(first_expert), " }");
}

}  // namespace

std::string Describe(const Tensors& tensors) {
  std::string text;
  for (const auto& [name, tensor] : tensors) {
    absl::StrAppend(&text, " ", name, "=", Text(tensor.dtype()), tensor.shape().ToString());
  }
  return text;
}

std::string Describe(const Staging& staging) {
  const Staging& options = staging;
  return absl::StrCat("staging{", MOED_FIELD(wanted), MOED_FIELD(misaligned), MOED_FIELD(launches),
                      MOED_FIELD(overlap_previous), MOED_FIELD(overlap_next), " }");
}

std::string Describe(const Route::Options& options) {
  return Text(options.router) + MOED_FIELD(ids_dtype) +
         (options.layout ? Text(*options.layout) : "") +
         (options.losses ? Text(*options.losses) : "");
}

std::string Describe(const Plan::Options& options) { return Text(options.layout); }

std::string Describe(const Permute::Options& options) {
  return Text(static_cast<const RowOptions&>(options)) + Text(options.layout);
}

std::string Describe(const Unpermute::Options& options) { return MOED_FIELD(x_dtype); }

std::string Describe(const Quantize::Options& options) { return Text(options.quantization); }

std::string Describe(const Dispatch::Options& options) {
  return Describe(static_cast<const Route::Options&>(options)) +
         Text(static_cast<const RowOptions&>(options));
}

std::string Describe(const Experts::Options& options) {
  return Text(options.experts) + MOED_FIELD(x_dtype);
}

std::string Describe(const Forward::Options& options) {
  return absl::StrCat(Text(options.layer.router), Text(options.layer.experts),
                      Text(options.layer.shared), MOED_FIELD(routed_only), MOED_FIELD(x_dtype));
}

std::string Describe(const RouteGradient::Options& options) {
  return Text(options.router) + (options.losses ? Text(*options.losses) : "");
}

std::string Describe(const PermuteGradient::Options& options) { return MOED_FIELD(weigh_input); }

}  // namespace moed::test
