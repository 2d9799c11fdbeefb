// The block formats, with every activation and Hadamard size. The Python tests compare the formats
// with torchao.
#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(BlockFormatsTest);

constexpr Format kBlockFormats[] = {Format::kMxfp8, Format::kMxfp4, Format::kNvfp4};

TEST_P(BlockFormatsTest, QuantizeMatches) { VerifyRounds(300, RandomBlockQuantize); }

TEST_P(BlockFormatsTest, PermuteMatches) { VerifyRounds(120, RandomBlockPermute); }

TEST_P(BlockFormatsTest, DispatchMatches) {
  VerifyRounds(30, [](Random& random) {
    const Model model = Models().back();
    const int tokens = random.Int(0, 40);
    Case<Dispatch> call = ModelDispatch(random, model, tokens, 64);
    call.options.layout = {.align = 128};
    call.options.quantization = RandomBlockQuantization(random, tokens, 64, model.experts, call.in);
    return call;
  });
}

TEST_P(BlockFormatsTest, MatchesOnEverySixteenBitValue) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    HostTensor x(dtype, {64, 1024});
    for (int bits = 0; bits < 65536; ++bits) x.SetBits(bits, bits);
    for (const Format format : kBlockFormats) {
      EXPECT_TRUE(Matches(Case<Quantize>{{{.format = format}}, {{"x", x}}}));
    }
  }
}

// Each block's scale is 1, and its values lie on a tie or a power of two, or a few places beside
// it.
TEST_P(BlockFormatsTest, RoundsAtEveryThresholdOfE2m1) {
  const Values thresholds = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 1, 2, 4};
  HostTensor x(DType::kF32, {70, 32});
  for (int i = 0; i < x.size(); ++i) {
    const int row = i / 32;
    const double threshold = thresholds[row % 10];
    const double nudge = std::ldexp(row / 10 - 3, std::ilogb(threshold) - 23);
    x.Set(i,
          i % 16 == 0 ? 6 : (threshold + nudge * (i % 3 == 0 ? 0.5 : 1)) * (i % 2 == 0 ? 1 : -1));
  }
  for (const Format format : {Format::kMxfp4, Format::kNvfp4}) {
    EXPECT_TRUE(Matches(Case<Quantize>{{{.format = format}}, {{"x", x}}}));
  }
}

// With this many slots, a warp encodes a token anew for each of its experts.
TEST_P(BlockFormatsTest, EachRowOfATokenTakesItsExpertsScale) {
  Random random(1);
  for (const int slots : {8, 35}) {
    const Case<Permute> call{{{.quantization = {{.format = Format::kNvfp4}}}, {.num_experts = 40}},
                             {{"x", random.Normal(DType::kBF16, {600, 48})},
                              {"ids", random.Uniform(DType::kI32, {600, slots}, -1, 39)},
                              {"scales", random.Uniform(DType::kF32, {40}, 0.001, 2)}}};
    EXPECT_TRUE(Matches(call)) << slots;
  }
}

// A GPU's warp takes two of these rows, and half as many columns.
TEST_P(BlockFormatsTest, SwizzledNvfp4MatchesForAnyNumberOfRowsAndColumns) {
  VerifyRounds(40, [](Random& random) {
    const int hadamard = random.Pick({0, 0, 16, 256, 512});
    const int rows = random.LogInt(1, 140);
    const int width = RoundUp(random.Int(1, 1400), std::max(hadamard, 16));
    return Case<Quantize>{
        {{.format = Format::kNvfp4, .hadamard = hadamard, .scale_layout = ScaleLayout::kSwizzled}},
        {{"x", random.Normal(random.Pick({DType::kBF16, DType::kF16}), {rows, width})},
         {"scales", random.Uniform(DType::kF32, {5}, 0.001, 2)},
         {"ids", random.Uniform(DType::kI32, {rows}, -1, 4)}}};
  });
}

// Its rows are written past the cache.
TEST_P(BlockFormatsTest, MatchesOnALargeBatch) {
  Random random(1);
  const Case<Permute> call{{{.quantization = {{.format = Format::kMxfp8}}}, {.num_experts = 4}},
                           {{"x", random.Normal(DType::kBF16, {190, 2880})},
                            {"ids", random.Uniform(DType::kI32, {190, 8}, 0, 3)}}};
  EXPECT_TRUE(Matches(call));
}

TEST_P(BlockFormatsTest, AScaleThatIsNotPositiveIsAFault) {
  const Case<Quantize> call{{{.format = Format::kNvfp4}},
                            {{"x", Bf16({2, 16}, Values(32, 1))},
                             {"scales", F32({3}, {1, 2, 0})},
                             {"ids", I32({2}, {0, 2})}}};
  ASSERT_EQ(reference::Compute(call.options, call.inputs()).fault, Fault::kBadScale);
  EXPECT_TRUE(Matches(call));
}

}  // namespace
}  // namespace moed::test
