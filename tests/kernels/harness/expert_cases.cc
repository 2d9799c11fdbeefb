#include "moed/tests/kernels/harness/expert_cases.h"

#include <algorithm>
#include <cmath>

namespace moed::test {
namespace {

bool IsPlain(DType format) { return SizeOf(format) > 1 && format != kInt4; }

// What a length must be a multiple of.
int BlockOf(DType format) {
  if (format == kNvfp4) return 16;
  return format == kInt4 || format == DType::kU8 ? 32 : 1;
}

void AddInt4Stack(Random& random, const std::string& name, const Shape& shape, int halves,
                  Tensors& in) {
  const auto inputs = static_cast<int>(shape[2]);
  in[name] = random.AnyBits(kInt4, {shape[0], shape[1], inputs / 8});
  int groups = random.OneIn(2) ? inputs / 32 : random.Int(1, inputs / 32);
  while (inputs / 32 % groups != 0) --groups;
  const Shape of_groups = {shape[0], shape[1], groups};
  const double size = 0.25 / std::sqrt(inputs);
  in[name + "_scales"] = random.Uniform(random.FloatType(), of_groups, -size, size);
  if (random.OneIn(2)) {
    HostTensor& points = in[name + "_zero_points"] = HostTensor(DType::kU8, of_groups);
    for (int64_t i = 0; i < points.size(); ++i) points.Set(i, random.Int(0, 15));
  }
  if (!random.OneIn(3)) return;
  HostTensor& order = in[name + "_order"] = HostTensor(DType::kI32, {shape[0], halves, inputs});
  HostTensor own = random.Permutation(DType::kI32, inputs);
  for (int64_t i = 0; i < order.size(); ++i) {
    if (i % inputs == 0 && random.OneIn(2)) own = random.Permutation(DType::kI32, inputs);
    order.Set(i, own[i % inputs]);
  }
}

void AddStack(Random& random, const std::string& name, DType format, bool transposed,
              const Shape& shape, int halves, Tensors& in) {
  const int64_t experts = shape[0];
  const int64_t outputs = shape[1];
  const int64_t inputs = shape[2];
  const double deviation = 1 / std::sqrt(inputs);
  const int exponent = std::ilogb(deviation);
  if (format == kInt4) {
    AddInt4Stack(random, name, shape, halves, in);
  } else if (format == kNvfp4) {
    in[name] = random.AnyBits(DType::kU8, {experts, outputs, inputs / 16, 8});
    in[name + "_scales"] = random.Uniform(DType::kF8E4M3, {experts, outputs, inputs / 16}, 0, 448);
    in[name + "_row_scales"] =
        random.Uniform(DType::kF32, {experts, outputs}, deviation / 2000, deviation / 500);
  } else if (format == DType::kU8) {
    in[name] = random.AnyBits(format, {experts, outputs, inputs / 32, 16});
    HostTensor& scales = in[name + "_scales"] = HostTensor(format, {experts, outputs, inputs / 32});
    for (int64_t i = 0; i < scales.size(); ++i) scales.Set(i, 127 + exponent - random.Int(0, 4));
  } else if (format == DType::kF8E4M3) {
    HostTensor& values = in[name] = random.Normal(format, shape, 64);
    random.Sprinkle(values, 50, {448, -448, 0x1p-9, -0x1.8p-7, 0});
    HostTensor& scales = in[name + "_scales"] = HostTensor(
        DType::kF32, {experts, halves * CeilDiv(outputs / halves, 128), CeilDiv(inputs, 128)});
    for (int64_t i = 0; i < scales.size(); ++i) {
      scales.Set(i, std::ldexp(random.Int(1, 16), exponent - 9));
    }
  } else {
    in[name] =
        random.Normal(format, transposed ? Shape{experts, inputs, outputs} : shape, deviation);
  }
}

void AddBiases(Random& random, const std::string& prefix, const ExpertOptions& options,
               const LayerSizes& sizes, Tensors& in) {
  const int outputs = sizes.inner * (options.gated() ? 2 : 1);
  if (random.OneIn(3)) {
    in[prefix + "gate_up_bias"] = random.Normal(random.FloatType(), {sizes.experts, outputs});
  }
  if (random.OneIn(3)) {
    in[prefix + "down_bias"] = random.Normal(random.FloatType(), {sizes.experts, sizes.hidden});
  }
}

DType RandomWeightFormat(Random& random) { return kWeightFormats[random.Int(0, 4)]; }

int RandomLength(Random& random, DType format) {
  const int multiple = BlockOf(format) > 1 ? BlockOf(format) : random.Pick({1, 8, 16, 32});
  return RoundUp(random.LogInt(1, format == kInt4 || format == kNvfp4 ? 800 : 400), multiple);
}

LayerSizes RandomSizes(Random& random, DType format) {
  constexpr int kMostWeights = 100'000;
  constexpr int kMostProducts = 2'000'000;
  LayerSizes sizes{.top_k = random.LogInt(1, 10),
                   .hidden = RandomLength(random, format),
                   .inner = RandomLength(random, format)};
  const int weights = sizes.hidden * sizes.inner;
  sizes.experts = random.LogInt(1, std::clamp(kMostWeights / weights, 2, 400));
  const int most_tokens = std::clamp(kMostProducts / weights / sizes.top_k, 1, 600);
  sizes.tokens = random.OneIn(30) ? 0 : random.LogInt(1, most_tokens);
  return sizes;
}

ExpertOptions RandomExpertOptions(Random& random, DType format) {
  ExpertOptions options{.activation = static_cast<ExpertActivation>(random.Int(0, 5)),
                        .limit = random.Pick({0.0F, 0.0F, 0.75F}),
                        .alpha = random.Pick({1.702F, 0.5F}),
                        .transposed = IsPlain(format) && random.OneIn(4),
                        .weigh_input = random.OneIn(4)};
  options.interleaved = options.gated() && random.OneIn(3);
  return options;
}

// Among them are ids that name no expert, and tokens that name one expert several times.
void AddRandomChoices(Random& random, const LayerSizes& sizes, int ids, Tensors& in) {
  in["ids"] = random.Ids(random.IndexType(), sizes.tokens, sizes.top_k, ids,
                         random.Pick({Load::kEven, Load::kSkewed}));
  if (random.OneIn(2)) random.Sprinkle(in["ids"], 4, {-1, -7, 1e6, 1.0 * ids, ids - 1.0});
  in["weights"] = random.Uniform(random.FloatType(), {sizes.tokens, sizes.top_k}, -1, 1);
}

// Multiples of `unit`, from -4 to 4 of them.
HostTensor Coarse(Random& random, DType dtype, const Shape& shape, double unit) {
  HostTensor values(dtype, shape);
  for (int64_t i = 0; i < values.size(); ++i) values.Set(i, random.Int(-4, 4) * unit);
  return values;
}

}  // namespace

void AddExpertWeights(Random& random, const std::string& prefix, DType format,
                      const ExpertOptions& options, const LayerSizes& sizes, Tensors& in) {
  const int outputs = sizes.inner * (options.gated() ? 2 : 1);
  AddStack(random, prefix + "gate_up", format, options.transposed,
           {sizes.experts, outputs, sizes.hidden}, options.gated() && !options.interleaved ? 2 : 1,
           in);
  AddStack(random, prefix + "down", format, options.transposed,
           {sizes.experts, sizes.hidden, sizes.inner}, 1, in);
}

Case<Experts> MakeExperts(Random& random, DType format, DType dtype, const LayerSizes& sizes,
                          const ExpertOptions& options, Load load) {
  Case<Experts> call{
      {options},
      {{"x", random.Normal(dtype, {sizes.tokens, sizes.hidden})},
       {"ids", random.Ids(DType::kI32, sizes.tokens, sizes.top_k, sizes.experts, load)},
       {"weights", random.Uniform(DType::kF32, {sizes.tokens, sizes.top_k}, 0, 1)}}};
  AddExpertWeights(random, "", format, options, sizes, call.in);
  return call;
}

Case<Forward> MakeForward(Random& random, DType format, DType dtype, const LayerSizes& sizes,
                          const LayerOptions& options) {
  const Shape gate{sizes.experts + options.router.zero_experts, sizes.hidden};
  Case<Forward> call{{options},
                     {{"x", Coarse(random, dtype, {sizes.tokens, sizes.hidden}, 0.25)},
                      {"gate", Coarse(random, IsPlain(format) ? format : DType::kBF16, gate,
                                      std::ldexp(0.5, -std::ilogb(sizes.hidden) / 2))}}};
  call.options.layer.router.top_k = sizes.top_k;
  AddExpertWeights(random, "", format, options.experts, sizes, call.in);
  return call;
}

namespace {

Case<Experts> RandomExpertsCallIn(Random& random, DType format) {
  const LayerSizes sizes = RandomSizes(random, format);
  ExpertOptions options = RandomExpertOptions(random, format);
  if (random.OneIn(4)) options.first_expert = random.Int(1, sizes.experts);
  Case<Experts> call = MakeExperts(random, format, random.FloatType(), sizes, options);
  if (random.OneIn(4)) call.options.x_dtype = DType::kF32;
  AddRandomChoices(random, sizes, options.first_expert + sizes.experts, call.in);
  AddBiases(random, "", options, sizes, call.in);
  return call;
}

Case<Forward> RandomForwardIn(Random& random, DType format) {
  LayerSizes sizes = RandomSizes(random, format);
  const DType shared_format = random.OneIn(2) ? format : random.FloatType();
  const LayerOptions options{.router = {.score = random.Pick({Score::kSoftmax, Score::kSigmoid}),
                                        .renormalize = random.OneIn(2),
                                        .scale = random.Pick({1.0F, 2.5F}),
                                        .zero_experts = random.OneIn(5) ? random.Int(1, 5) : 0},
                             .experts = RandomExpertOptions(random, format),
                             .shared = RandomExpertOptions(random, shared_format)};
  const int ids = sizes.experts + options.router.zero_experts;
  sizes.top_k = std::min(sizes.top_k, ids);
  Case<Forward> call = MakeForward(random, format, random.FloatType(), sizes, options);
  Tensors& in = call.in;
  call.options.routed_only = random.OneIn(5);
  if (random.OneIn(4)) call.options.x_dtype = DType::kF32;
  AddBiases(random, "", options.experts, sizes, in);
  if (random.OneIn(3)) in["gate_bias"] = Coarse(random, random.FloatType(), {ids}, 0.25);
  if (random.OneIn(3)) in["score_bias"] = random.Normal(DType::kF32, {ids}, 0.1);
  if (random.OneIn(5)) in["expert_scales"] = random.Uniform(DType::kF32, {ids}, 0.5, 2);
  if (random.OneIn(4)) AddRandomChoices(random, sizes, ids, in);
  if (options.router.zero_experts > 0 || random.OneIn(3)) return call;

  sizes.experts = 1;
  sizes.inner = RoundUp(random.Int(1, 2 * sizes.inner), BlockOf(format));
  AddExpertWeights(random, "shared_", shared_format, options.shared, sizes, in);
  AddBiases(random, "shared_", options.shared, sizes, in);
  if (random.OneIn(2)) {
    in["shared_gate"] =
        random.Normal(random.FloatType(), {1, sizes.hidden}, 1 / std::sqrt(sizes.hidden));
  }
  return call;
}

}  // namespace

Case<Experts> RandomExpertsCall(Random& random) {
  return RandomExpertsCallIn(random, RandomWeightFormat(random));
}

Case<Forward> RandomForward(Random& random) {
  return RandomForwardIn(random, RandomWeightFormat(random));
}

Case<Experts> RandomQuantizedExpertsCall(Random& random) {
  if (!random.OneIn(4)) return RandomExpertsCallIn(random, random.Pick({kInt4, kInt4, kNvfp4}));
  Case<Experts> call = RandomExpertsCall(random);
  for (const std::string name : {"gate_up", "down"}) {
    const Shape shape = call.in[name].shape();
    call.in[name + "_row_scales"] = random.Uniform(
        DType::kF32, {shape[0], shape[call.options.experts.transposed ? 2 : 1]}, 0.25, 1.5);
  }
  return call;
}

Case<Forward> RandomQuantizedForward(Random& random) {
  return RandomForwardIn(random, random.Pick({kInt4, kNvfp4}));
}

void MakeSymmetric(Tensors& in) {
  for (const std::string name : {"gate_up", "down"}) {
    HostTensor& scales = in[name + "_scales"];
    scales = HostTensor::Of(DType::kBF16, scales.shape(), scales.Values());
    in.erase(name + "_zero_points");
    in.erase(name + "_order");
  }
}

void KeepTokens(Tensors& in, int first, int count) {
  for (const char* name : {"x", "ids", "weights"}) in[name] = in[name].Rows(first, count);
}

}  // namespace moed::test
