#include <algorithm>
#include <cmath>

#include "moed/tests/kernels/harness/cases.h"
#include "moed/tests/reference/quantized_rows.h"

namespace moed::test {
namespace {

// About the most values that the reference computes for one case, and that it copies.
constexpr int kValuesPerCase = 1 << 17;
constexpr int kCopiesPerCase = 1 << 19;

int RowsThatFit(int values, int width) { return std::clamp(values / width, 8, 4096); }

DType AnyType(Random& random) {
  return random.Pick({DType::kBF16, DType::kBF16, DType::kF32, DType::kF16, DType::kF8E4M3,
                      DType::kF8E5M2, DType::kI8, DType::kU8, DType::kBool, DType::kI16,
                      DType::kI32, DType::kI64, DType::kF64, DType::kF8E8M0, DType::kF4E2M1x2});
}

HostTensor RandomScales(Random& random, int count) {
  const DType dtype = random.Pick({DType::kF32, DType::kF32, random.FloatType()});
  HostTensor scales = random.Uniform(dtype, {count}, 0.004, 2);
  if (dtype != DType::kF16 && random.OneIn(4)) {
    random.Sprinkle(scales, 1, {1, 0x1p-7, 1e-20, 1e20, 1e-39, 3e38, 0x1.fffffep0});
  }
  return scales;
}

void DrawComputedScales(Random& random, int width, QuantizationOptions& options) {
  options.group_size =
      random.Pick({1, 7, 16, 32, 32, 64, 96, 128, 128, 128, 256, 512, 1024, width, width + 5});
  options.min_magnitude = random.Pick({1e-10F, 1e-10F, 1e-4F, 1e-30F, 2.0F});
  options.scale_layout = random.Pick({ScaleLayout::kRowMajor, ScaleLayout::kRowMajor,
                                      ScaleLayout::kTransposed, ScaleLayout::kTransposedUe8m0});
  options.power_of_two = options.scale_layout == ScaleLayout::kTransposedUe8m0 || random.OneIn(4);
}

// Fills in x, its scales and the options for its rows.
void DrawRows(Random& random, int tokens, int width, int experts, bool quantized, bool weighted,
              RowOptions& options, Tensors& in) {
  options.unused_rows = random.Pick(
      {UnusedRows::kZero, UnusedRows::kZero, UnusedRows::kUnwritten, UnusedRows::kTrimmed});
  options.weigh_input = weighted && random.OneIn(3);
  if (quantized) {
    options.quantization = RandomQuantization(random, tokens, width, experts, in);
    // Weights may be huge, and an inexact activation has no one answer where it overflows.
    if (options.quantization->activation != Activation::kNone && in.contains("weights")) {
      in["weights"] = random.Normal(DType::kF32, in["weights"].shape());
    }
    return;
  }
  in["x"] = options.weigh_input ? RandomActivations(random, random.FloatType(), {tokens, width})
                                : random.AnyBits(AnyType(random), {tokens, width});
  if (random.OneIn(3)) {
    in["x_scales"] =
        random.AnyBits(random.Pick({DType::kF32, DType::kI32, DType::kU8, DType::kF8E8M0}),
                       {tokens, random.Pick({1, 3, 14, 56, 130})});
    options.transpose_scales = random.OneIn(2) && SizeOf(in["x_scales"].dtype()) == 4;
  }
}

HostTensor WithIndexType(Random& random, const HostTensor& indices) {
  return HostTensor::Of(random.IndexType(), indices.shape(), indices.Values());
}

}  // namespace

int RandomWidth(Random& random) {
  if (random.OneIn(4)) return random.LogInt(1, 3000);
  return random.Pick(
      {1, 8, 32, 46, 128, 256, 1023, 1368, 2048, 2880, 3584, 4096, 7168, 16384, 16416, 20001});
}

HostTensor RandomActivations(Random& random, DType dtype, const Shape& shape) {
  if (random.OneIn(10)) return random.AnyBits(dtype, shape);
  const double tiny = dtype == DType::kF16 ? 1e-6 : 1e-38;
  const double huge = dtype == DType::kF16 ? 1e4 : 1e37;
  HostTensor x = random.Normal(dtype, shape, random.Pick({1.0, 1.0, 1.0, 300.0, 1e-5, tiny, huge}));
  if (random.OneIn(4)) random.SprinkleSpecials(x, random.Pick({3, 100, 3000}));
  if (random.OneIn(10)) random.Sprinkle(x, random.Int(1, 2), {0.0, -0.0});
  return x;
}

QuantizationOptions RandomQuantization(Random& random, int tokens, int width, int experts,
                                       Tensors& in) {
  QuantizationOptions options;
  options.format =
      random.Pick({Format::kFp8E4M3, Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8});
  options.scaling = random.Pick({Scaling::kPerGroup, Scaling::kPerGroup, Scaling::kPerGroup,
                                 Scaling::kPerRow, Scaling::kStatic, Scaling::kPerExpert});
  if (options.scaling == Scaling::kStatic || options.scaling == Scaling::kPerExpert) {
    in["scales"] = RandomScales(random, options.scaling == Scaling::kStatic ? 1 : experts);
  } else {
    DrawComputedScales(random, width, options);
  }
  if (width % 32 == 0 && random.OneIn(3)) {
    options.hadamard = 32;
    options.hadamard_in_f32 = random.OneIn(2);
  }
  const DType dtype = random.Pick({DType::kBF16, random.FloatType()});
  if (random.OneIn(6)) {
    options.activation = Activation::kSiluMul;
    in["x"] = random.Normal(dtype, {tokens, 2L * width}, 2);
    if (random.OneIn(3)) random.Sprinkle(in["x"], 500, {NAN, 0, -0.0, 30, -30});
  } else {
    in["x"] = RandomActivations(random, dtype, {tokens, width});
  }
  return options;
}

Case<Quantize> RandomQuantize(Random& random) {
  const int width = RandomWidth(random);
  const int tokens = RandomTokens(random, RowsThatFit(kValuesPerCase, width) / 2);
  const int experts = RandomExperts(random);
  Case<Quantize> call;
  call.options.quantization = RandomQuantization(random, tokens, width, experts, call.in);
  if (call.options.quantization.scaling != Scaling::kPerExpert) return call;
  const Shape shape = random.OneIn(2) ? Shape{tokens} : Shape{tokens, random.Pick({1, 3, 8, 35})};
  HostTensor& ids = call.in["ids"] = random.Uniform(random.IndexType(), shape, 0, experts - 1);
  const double huge = ids.dtype() == DType::kI64 ? 0x1p32 : 0x1p30;
  if (random.OneIn(2)) random.Sprinkle(ids, 5, {-1, 1.0 * experts, huge});
  return call;
}

QuantizationOptions RandomBlockQuantization(Random& random, int tokens, int width, int experts,
                                            Tensors& in) {
  QuantizationOptions options;
  if (width % 16 != 0 || random.OneIn(3)) {
    options = RandomQuantization(random, 0, width, experts, in);
  } else {
    options.format = width % 32 != 0
                         ? Format::kNvfp4
                         : random.Pick({Format::kMxfp8, Format::kMxfp4, Format::kNvfp4});
    options.scale_layout = random.Pick({ScaleLayout::kRowMajor, ScaleLayout::kSwizzled});
    options.power_of_two = options.format != Format::kNvfp4 && random.OneIn(3);
    if (options.format == Format::kNvfp4 && !random.OneIn(4)) {
      in["scales"] = RandomScales(random, random.Pick({1, experts}));
    }
  }
  const int hadamard = random.Pick({16, 16, 64, 128, 256, 512});
  options.hadamard = width % hadamard == 0 && random.OneIn(2) ? hadamard : 0;
  options.hadamard_in_f32 = random.OneIn(3);
  options.activation = Activation::kNone;
  const DType dtype = random.Pick({DType::kBF16, random.FloatType()});
  if ((IsBlockFormat(options.format) || options.hadamard != 0) && !random.OneIn(3)) {
    in["x"] = RandomActivations(random, dtype, {tokens, width});
    return options;
  }
  options.activation = static_cast<Activation>(random.Int(1, 6));
  options.interleaved = IsGated(options.activation) && random.OneIn(2);
  const bool plain = options.activation == Activation::kSiluMul && !options.interleaved;
  options.limit = plain || random.OneIn(2) ? random.Pick({0.75F, 3.0F}) : 0;
  options.alpha = random.Pick({1.702F, 0.5F});
  in["x"] = random.Normal(dtype, {tokens, IsGated(options.activation) ? 2L * width : width}, 2);
  if (random.OneIn(3)) random.Sprinkle(in["x"], 500, {NAN, 0, -0.0, 8, -8});
  return options;
}

Case<Quantize> RandomBlockQuantize(Random& random) {
  const int width = random.Pick({16, 32, 46, 48, 96, 512, 1040, 2560, 2880, 7168});
  const int experts = random.Pick({1, 2, 5});
  const bool masked = width <= 96 && random.OneIn(3);
  const int tokens =
      masked ? 128 * experts : RandomTokens(random, RowsThatFit(kValuesPerCase / 4, width));
  Case<Quantize> call;
  call.options.quantization = RandomBlockQuantization(random, tokens, width, experts, call.in);
  if (masked) call.in["counts"] = random.Uniform(random.IndexType(), {experts}, 0, 128);
  const Shape shape = masked || random.OneIn(2) ? Shape{tokens} : Shape{tokens, 3};
  call.in["ids"] = random.Uniform(random.IndexType(), shape, -1, experts);
  return call;
}

Case<Permute> RandomBlockPermute(Random& random) {
  const int width = random.Pick({16, 32, 46, 96, 544, 1024});
  const int experts = random.Pick({1, 3, 6});
  const Shape slots{RandomTokens(random, RowsThatFit(kValuesPerCase / 8, width)), random.Int(1, 3)};
  Case<Permute> call;
  call.in["ids"] = random.Uniform(random.IndexType(), slots, -1, experts - 1);
  call.in["weights"] = random.Uniform(DType::kF32, slots, -1, 1);
  call.options.weigh_input = random.OneIn(3);
  call.options.unused_rows =
      random.Pick({UnusedRows::kZero, UnusedRows::kUnwritten, UnusedRows::kTrimmed});
  call.options.quantization = RandomBlockQuantization(random, slots[0], width, experts, call.in);
  const bool swizzled = call.options.quantization->scale_layout == ScaleLayout::kSwizzled;
  call.options.layout = {.num_experts = experts, .align = swizzled ? 128 : random.Pick({1, 8})};
  if (random.OneIn(5)) {
    call.options.layout = {.num_experts = experts, .expert_capacity = 128, .pad_to_capacity = true};
  }
  return random.OneIn(4) ? WithEarlierPlan(random, std::move(call)) : call;
}

Case<Permute> RandomPermute(Random& random, bool quantized) {
  const int width = RandomWidth(random);
  Case<Plan> plan =
      RandomPlan(random, 0, RowsThatFit(quantized ? kValuesPerCase : kCopiesPerCase, width));
  const int tokens = Plan::Describe(plan.options, plan.inputs())->slot_rows.shape[0];
  Case<Permute> call{{{}, plan.options.layout}, std::move(plan.in)};
  const bool weighted = call.in.contains("weights") || (call.in.contains("packed") && !quantized);
  DrawRows(random, tokens, width, call.options.layout.num_experts, quantized, weighted,
           call.options, call.in);
  return call;
}

Case<Permute> WithEarlierPlan(Random& random, Case<Permute> call) {
  const Answer plan = reference::Compute(Plan::Options{call.options.layout}, call.inputs());
  call.options.layout = {};
  call.in.erase("expert_map");
  const auto& quantization = call.options.quantization;
  if (!quantization || !reference::UsesExpertScales(*quantization, call.inputs().scales)) {
    call.in.erase("ids");
    call.in.erase("mask");
  }
  call.in["slot_rows"] = WithIndexType(random, plan["slot_rows"]);
  if (random.OneIn(2)) {
    call.in["row_tokens"] = WithIndexType(random, plan["row_tokens"]);
  } else {
    call.options.layout.rows = plan["row_tokens"].size();
  }
  if (!random.OneIn(4)) call.in["num_rows"] = WithIndexType(random, plan["num_rows"]);
  return call;
}

Case<Dispatch> RandomDispatch(Random& random) {
  const int width = std::min(RandomWidth(random), 7168);
  Case<Route> route;
  do {
    route = RandomRoute(random, RowsThatFit(kValuesPerCase, width));
  } while (route.in.at("logits").shape()[1] + route.options.router.shared_experts > kMaxExperts ||
           (route.in.contains("replicas") && !route.options.layout));
  const int experts = PlannedExperts(route);
  Case<Dispatch> call{{route.options, {}}, std::move(route.in)};
  // Only these weights are sure to be small; see DrawRows.
  const bool weighted = route.options.router.score != Score::kSqrtSoftplus;
  DrawRows(random, call.in.at("logits").shape()[0], width, experts, random.OneIn(2), weighted,
           call.options, call.in);
  return call;
}

HostTensor RandomSlotRows(Random& random, int tokens, int slots, int rows) {
  const HostTensor order = random.Permutation(DType::kI32, std::max(tokens * slots, rows));
  HostTensor slot_rows(random.Pick({DType::kI32, DType::kI32, DType::kI64}), {tokens, slots});
  for (int64_t i = 0; i < slot_rows.size(); ++i) slot_rows.Set(i, order[i] < rows ? order[i] : -1);
  if (random.OneIn(3)) random.Sprinkle(slot_rows, random.Pick({1, 2, 10}), {-1});
  return slot_rows;
}

Case<Unpermute> RandomUnpermute(Random& random, bool finite) {
  const int width = RandomWidth(random);
  const int slots = random.Pick({1, 2, 4, 6, 8, 8, 9, 33, 64, 256});
  const int most_rows = RowsThatFit(kValuesPerCase, width);
  const int tokens = RandomTokens(random, most_rows / std::min(slots, 8));
  const int rows = std::min(most_rows, tokens * slots) + random.Pick({0, 0, 5});
  const DType dtype = random.Pick({DType::kBF16, random.FloatType()});
  const auto values = [&](DType type, const Shape& shape) {
    const bool ordinary = finite || random.OneIn(2);
    return ordinary ? random.Normal(type, shape) : RandomActivations(random, type, shape);
  };
  Case<Unpermute> call;
  if (!finite) call.options.x_dtype = random.Pick({DType::kNone, DType::kNone, dtype, DType::kF32});
  call.in["y"] = values(dtype, {rows, width});
  call.in["slot_rows"] = RandomSlotRows(random, tokens, slots, rows);
  if (!random.OneIn(4)) {
    call.in["weights"] = values(random.Pick({DType::kF32, random.FloatType()}), {tokens, slots});
  }
  if (random.OneIn(3)) {
    call.in["residual"] = values(finite ? dtype : random.FloatType(), {tokens, width});
    if (random.OneIn(2)) call.in["residual_weights"] = values(random.FloatType(), {tokens});
  }
  return call;
}

Case<SortChunks> RandomSortChunks(Random& random) {
  const int width = RandomWidth(random);
  const int tokens = RandomTokens(random, RowsThatFit(kCopiesPerCase, width));
  const int chunks = tokens == 0 ? random.Int(0, 2) : random.LogInt(1, 5000);
  Case<SortChunks> call;
  call.in["x"] = random.AnyBits(AnyType(random), {tokens, width});
  HostTensor& sizes = call.in["sizes"] = HostTensor(random.IndexType(), {chunks});
  const bool skewed = random.OneIn(2);
  for (int token = 0; token < tokens; ++token) {
    const int chunk = skewed ? random.LogInt(0, chunks - 1) : random.Int(0, chunks - 1);
    sizes.Set(chunk, sizes[chunk] + 1);
  }
  call.in["order"] = random.Permutation(random.IndexType(), chunks);
  if (random.OneIn(2)) call.in["weights"] = random.Normal(random.FloatType(), {tokens});
  return call;
}

}  // namespace moed::test
