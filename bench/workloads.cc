#include "moed/bench/workloads.h"

namespace moed::bench {
namespace {

constexpr QuantizationOptions kHadamard{.hadamard = 32, .scaling = Scaling::kPerExpert};

Tensor Rows(const Case& spec, int64_t rows) {
  return {spec.model->dtype, {rows, spec.model->hidden}};
}

LayoutOptions Layout(const Case& spec) { return {.num_experts = spec.model->experts}; }

Timing TimeRoute(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Route>(batch, {.router = spec.model->router}, batch.inputs);
}

Timing TimeRouteLosses(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Route>(batch, {.router = spec.model->router, .losses = LossOptions()},
                               batch.inputs);
}

Timing TimeLossGradient(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  RouteGradient::Inputs inputs{.logits = batch.inputs.logits};
  inputs.total_counts = {batch.routed.counts.data, DType::kI32, {1, spec.model->experts}};
  inputs.grad_balance_loss = inputs.grad_z_loss = {batch.expert_scales.data, DType::kF32, {1}};
  return stopwatch.Time<RouteGradient>(batch, {spec.model->router, LossOptions()}, inputs);
}

Timing TimePlan(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Plan>(batch, {Layout(spec)}, {.ids = batch.routed.ids});
}

Timing TimeRoutePlan(Stopwatch& stopwatch, Batch& batch, const Case& /*spec*/) {
  return stopwatch.Time<Route>(batch, batch.options, batch.inputs);
}

Timing TimePermute(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  Permute::Inputs inputs;
  inputs.x = Rows(spec, spec.tokens);
  inputs.slot_rows = batch.routed.slot_rows;
  inputs.row_tokens = batch.routed.row_tokens;
  return stopwatch.Time<Permute>(batch, {}, inputs);
}

Timing TimePlanPermute(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  Permute::Inputs inputs;
  inputs.x = Rows(spec, spec.tokens);
  inputs.ids = batch.routed.ids;
  return stopwatch.Time<Permute>(batch, {{}, Layout(spec)}, inputs);
}

Timing TimeUnpermute(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Unpermute>(batch, {},
                                   {.y = Rows(spec, batch.routed.row_tokens.shape[0]),
                                    .slot_rows = batch.routed.slot_rows,
                                    .weights = batch.routed.weights});
}

template <Scaling kScaling>
Timing TimeQuantize(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Quantize>(batch, {{.scaling = kScaling}}, {.x = Rows(spec, spec.tokens)});
}

Timing TimeHadamard(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  const Tensor ids(batch.routed.ids.data, DType::kI32, {spec.tokens});
  return stopwatch.Time<Quantize>(batch, {kHadamard},
                                  {Rows(spec, spec.tokens), batch.expert_scales, ids});
}

Timing TimeHadamardFanOut(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Quantize>(batch, {kHadamard},
                                  {Rows(spec, spec.tokens), batch.expert_scales, batch.routed.ids});
}

Timing TimeDispatch(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Dispatch>(batch, {batch.options, {.quantization = QuantizationOptions{}}},
                                  {batch.inputs, {.x = Rows(spec, spec.tokens)}});
}

// DeepGEMM's contiguous layout. The floor is that of the rows that are not padding.
Timing TimeAlignedDispatch(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  Dispatch::Options options{batch.options, {.quantization = QuantizationOptions{}}};
  options.layout = LayoutOptions::DeepGemm(spec.model->experts);
  Timing timing = TimeDispatch(stopwatch, batch, spec);
  timing.seconds =
      stopwatch.Time<Dispatch>(batch, options, {batch.inputs, {.x = Rows(spec, spec.tokens)}})
          .seconds;
  return timing;
}

Timing TimeAlignedPlan(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Plan>(batch, {{.num_experts = spec.model->experts, .align = 64}},
                              {.ids = batch.routed.ids});
}

Timing TimeAlignedRoutePlan(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  Route::Options options = batch.options;
  options.layout = {.num_experts = spec.model->experts, .align = 64};
  return stopwatch.Time<Route>(batch, options, batch.inputs);
}

constexpr int64_t kGateAndUp = int64_t{2} * 2048;

// The step between an expert's two GEMMs, on a row for each choice.
Timing TimeSiluQuantize(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Quantize>(
      batch, {{.activation = Activation::kSiluMul}},
      {.x = {spec.model->dtype, {batch.routed.ids.shape.elements(), kGateAndUp}}});
}

// The same on DeepGEMM's masked layout, with room for the busiest expert.
Timing TimeMaskedSiluQuantize(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  std::vector<int32_t> counts(spec.model->experts);
  stopwatch.rig().Transfer(counts.data(), batch.routed.counts.data, batch.routed.counts.bytes());
  const int capacity = RoundUp(std::ranges::max(counts), 128);
  const Quantize::Options options{.quantization = {.scale_layout = ScaleLayout::kTransposed,
                                                   .activation = Activation::kSiluMul,
                                                   .rows_per_expert = capacity},
                                  .skip_padding = true};
  Timing timing = TimeSiluQuantize(stopwatch, batch, spec);
  timing.seconds =
      stopwatch
          .Time<Quantize>(batch, options,
                          {.x = {spec.model->dtype, {std::ssize(counts) * capacity, kGateAndUp}},
                           .counts = batch.routed.counts})
          .seconds;
  return timing;
}

template <Format kFormat, int kHadamardSize = 0>
Timing TimeBlocks(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Quantize>(batch, {{.format = kFormat, .hadamard = kHadamardSize}},
                                  {.x = Rows(spec, spec.tokens)});
}

// As Blackwell's GEMMs take them, which for NVFP4 is under a scale for the tensor.
template <Format kFormat>
Timing TimeSwizzledBlocks(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  Quantize::Inputs inputs{.x = Rows(spec, spec.tokens)};
  if (kFormat == Format::kNvfp4) inputs.scales = {batch.expert_scales.data, DType::kF32, {1}};
  return stopwatch.Time<Quantize>(
      batch, {{.format = kFormat, .scale_layout = ScaleLayout::kSwizzled}}, inputs);
}

// NVFP4 has a scale for each expert, so each of a token's rows is encoded anew.
template <Format kFormat>
Timing TimeBlockDispatch(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  const Tensor scales = kFormat == Format::kNvfp4 ? batch.expert_scales : Tensor();
  return stopwatch.Time<Dispatch>(
      batch, {batch.options, {.quantization = QuantizationOptions{.format = kFormat}}},
      {batch.inputs, {.x = Rows(spec, spec.tokens), .scales = scales}});
}

template <Activation kActivation, bool kInterleaved>
Timing TimeActivatedBlocks(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  return stopwatch.Time<Quantize>(
      batch, {{.format = Format::kMxfp8, .activation = kActivation, .interleaved = kInterleaved}},
      {.x = {spec.model->dtype, {batch.routed.ids.shape.elements(), kGateAndUp}}});
}

// A chunk for each expert, sized as the first T choices fall, put in reverse.
Timing TimeSortChunks(Stopwatch& stopwatch, Batch& batch, const Case& spec) {
  const int experts = spec.model->experts;
  std::vector<int32_t> sizes(experts);
  std::vector<int32_t> order(experts);
  std::vector<int32_t> ids(spec.tokens);
  stopwatch.rig().Transfer(ids.data(), batch.routed.ids.data, ids.size() * sizeof(int32_t));
  for (const int32_t id : ids) ++sizes[id];
  for (int i = 0; i < experts; ++i) order[i] = experts - 1 - i;
  return stopwatch.Time<SortChunks>(batch, {},
                                    {.x = Rows(spec, spec.tokens),
                                     .sizes = batch.Upload(sizes.data(), DType::kI32, {experts}),
                                     .order = batch.Upload(order.data(), DType::kI32, {experts})});
}

constexpr std::array kWorkloads = {
    Workload{"route", TimeRoute},
    Workload{"plan", TimePlan},
    Workload{"route_plan", TimeRoutePlan},
    Workload{"permute", TimePermute},
    Workload{"plan_permute", TimePlanPermute},
    Workload{"unpermute", TimeUnpermute},
    Workload{"quantize", TimeQuantize<Scaling::kPerGroup>},
    Workload{"quantize_rows", TimeQuantize<Scaling::kPerRow>},
    Workload{"hadamard", TimeHadamard, kHadamard.hadamard},
    Workload{"hadamard_fan_out", TimeHadamardFanOut, kHadamard.hadamard},
    Workload{"dispatch", TimeDispatch},
    Workload{"dispatch_aligned", TimeAlignedDispatch},
    Workload{"plan_aligned", TimeAlignedPlan},
    Workload{"route_plan_aligned", TimeAlignedRoutePlan},
    Workload{"silu_quantize", TimeSiluQuantize},
    Workload{"silu_quantize_masked", TimeMaskedSiluQuantize},
    Workload{"sort_chunks", TimeSortChunks},
    Workload{"route_losses", TimeRouteLosses},
    Workload{"loss_gradient", TimeLossGradient},
    Workload{"mxfp8", TimeBlocks<Format::kMxfp8>, 32},
    Workload{"mxfp4", TimeBlocks<Format::kMxfp4>, 32},
    Workload{"nvfp4", TimeBlocks<Format::kNvfp4>, 16},
    Workload{"mxfp8_swizzled", TimeSwizzledBlocks<Format::kMxfp8>, 32},
    Workload{"nvfp4_swizzled", TimeSwizzledBlocks<Format::kNvfp4>, 16},
    Workload{"nvfp4_hadamard16", TimeBlocks<Format::kNvfp4, 16>, 16},
    Workload{"mxfp8_hadamard128", TimeBlocks<Format::kMxfp8, 128>, 128},
    Workload{"swiglu_oai_mxfp8", TimeActivatedBlocks<Activation::kSwigluOai, true>},
    Workload{"gelu_mxfp8", TimeActivatedBlocks<Activation::kGelu, false>},
    Workload{"dispatch_mxfp8", TimeBlockDispatch<Format::kMxfp8>, 32},
    Workload{"dispatch_nvfp4", TimeBlockDispatch<Format::kNvfp4>, 16},
};

}  // namespace

std::span<const Workload> Workloads() { return kWorkloads; }

}  // namespace moed::bench
