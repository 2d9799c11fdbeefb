#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"
#include "moed/tests/reference/numbers.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(QuantizeTest);

constexpr Format kFormats[] = {Format::kFp8E4M3, Format::kFp8E5M2, Format::kInt8};

Case<Quantize> Static(Format format, const HostTensor& x, double scale) {
  return {{{.format = format, .scaling = Scaling::kStatic}},
          {{"x", x}, {"scales", F32({1}, {scale})}}};
}

HostTensor Row(const Values& values) { return F32({1, std::ssize(values)}, values); }

HostTensor EveryValue(DType dtype) {
  HostTensor x(dtype, {64, 1024});
  for (int bits = 0; bits < 65536; ++bits) x.SetBits(bits, bits);
  return x;
}

// Values whose quotients by `scale` lie at, or a few steps from, the midpoints between codes. A
// product with the reciprocal rounds some of them the other way.
HostTensor NearMidpoints(DType stored, float scale) {
  HostTensor x(DType::kF32, {8, 128});
  for (int code = 0; code < 128; ++code) {
    const double midpoint =
        (reference::Decode(stored, code) + reference::Decode(stored, code + 1)) / 2;
    const uint64_t bits = reference::Encode(DType::kF32, midpoint * scale);
    for (int step = 0; step < 8; ++step) x.SetBits(step * 128 + code, bits + step - 4);
  }
  return x;
}

TEST_P(QuantizeTest, Matches) { VerifyRounds(450, RandomQuantize); }

TEST_P(QuantizeTest, MatchesOnModels) {
  Random random(1);
  for (const Model& model : Models()) {
    for (const int tokens : {0, 1, 17}) {
      Case<Quantize> call{{}, {{"x", random.Normal(DType::kBF16, {tokens, model.width})}}};
      for (const Scaling scaling : {Scaling::kPerGroup, Scaling::kPerRow}) {
        call.options.quantization.scaling = scaling;
        ASSERT_TRUE(Matches(call)) << model.name;
      }
    }
  }
}

TEST_P(QuantizeTest, MatchesOnLargeBatches) {
  Random random(2);
  for (const Shape& shape : {Shape{16384, 128}, Shape{600, 7168}}) {
    EXPECT_TRUE(Matches(Case<Quantize>{{}, {{"x", random.Normal(DType::kBF16, shape)}}}));
  }
}

TEST_P(QuantizeTest, MatchesOnEverySixteenBitValue) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    const HostTensor x = EveryValue(dtype);
    for (const Format format : kFormats) {
      for (const double scale : {1.0, 3.0, 0.0123, 0x1.fffffep-3, 1e-30, 1e30, 1e-42, 3.3e38}) {
        ASSERT_TRUE(Matches(Static(format, x, scale))) << "scale " << scale;
      }
      for (const int size : {1, 32, 128}) {
        const QuantizationOptions options{.format = format,
                                          .group_size = size,
                                          .min_magnitude = 1e-30F,
                                          .power_of_two = size == 32};
        ASSERT_TRUE(Matches(Case<Quantize>{{options}, {{"x", x}}}));
      }
    }
  }
}

TEST_P(QuantizeTest, DividesExactly) {
  ForRounds(150, [&](Random& random) {
    const auto [format, stored] = random.Pick({std::pair(Format::kFp8E4M3, DType::kF8E4M3),
                                               {Format::kFp8E5M2, DType::kF8E5M2},
                                               {Format::kInt8, DType::kI8}});
    const float scale = std::exp2(random.OneIn(4) ? random.Real(-125, 110) : random.Real(-12, 4));
    return Verify(device(), Static(format, NearMidpoints(stored, scale), scale), {});
  });
}

// One scale; a scale for each token's expert; and a row for each of a token's experts.
TEST_P(QuantizeTest, MatchesInFastDeploysThreeForms) {
  Random random(3);
  Case<Quantize> call = Static(Format::kFp8E4M3, random.Normal(DType::kBF16, {9, 3584}), 0.03);
  call.options.quantization.hadamard = 32;
  EXPECT_TRUE(Matches(call));
  call.options.quantization.scaling = Scaling::kPerExpert;
  call.in["scales"] = random.Uniform(DType::kF32, {64}, 0.01, 0.1);
  for (const Shape& shape : {Shape{9}, Shape{9, 8}}) {
    call.in["ids"] = random.Uniform(DType::kI64, shape, 0, 63);
    EXPECT_TRUE(Matches(call));
  }
}

TEST_P(QuantizeTest, ATokenDoesNotDependOnItsBatch) {
  Random random(4);
  const HostTensor x = random.Normal(DType::kBF16, {500, 1024});
  for (const Activation activation : {Activation::kNone, Activation::kSiluMul}) {
    const Quantize::Options options{{.activation = activation}};
    const Result whole = Get(Case<Quantize>{options, {{"x", x}}});
    const Result alone =
        Get(Case<Quantize>{options, {{"x", x.Rows(377, 1)}}}, {.misaligned = true});
    EXPECT_TRUE(alone["y"] == whole["y"].Rows(377, 1));
    EXPECT_TRUE(alone["scales"] == whole["scales"].Rows(377, 1));
  }
}

TEST_P(QuantizeTest, RoundsToEvenAndSaturates) {
  const HostTensor x = Row({17, 19, 2.5, 0x1p-10, 1e9, -kInf, -NAN});
  const Result e4m3 = Get(Static(Format::kFp8E4M3, x, 1));
  EXPECT_TRUE(Holds(e4m3["y"], {16, 20, 2.5, 0, 448, -448, NAN}));
  EXPECT_EQ(e4m3["y"].bytes(), std::string("\x58\x5A\x42\x00\x7E\xFE\x7F", 7));
  const Result e5m2 = Get(Static(Format::kFp8E5M2, x, 1));
  EXPECT_TRUE(Holds(e5m2["y"], {16, 20, 2.5, 0x1p-10, 57344, -57344, NAN}));
  EXPECT_EQ(e5m2["y"].bytes(), "\x4C\x4D\x41\x14\x7B\xFB\x7F");
  EXPECT_TRUE(Holds(Get(Static(Format::kInt8, x, 1))["y"], {17, 19, 2, 0, 127, -127, 0}));
}

TEST_P(QuantizeTest, AScaleComesFromTheLargestFiniteMagnitude) {
  Case<Quantize> call{{{.group_size = 3, .min_magnitude = 7}},
                      {{"x", Row({-1344, kInf, 3, NAN, 0, 1, 896})}}};
  const Result got = Get(call);
  EXPECT_TRUE(Holds(got["scales"], {3, 0x1p-6, 2}));
  EXPECT_TRUE(Holds(got["y"], {-448, 448, 1, NAN, 0, 64, 448}));
  call.options.quantization.power_of_two = true;
  EXPECT_TRUE(Holds(Get(call)["scales"], {4, 0x1p-6, 2}));
  call.options.quantization.scale_layout = ScaleLayout::kTransposedUe8m0;
  EXPECT_TRUE(Holds(Get(call)["scales"], {129 | 121 << 8 | 128 << 16, 0, 0, 0}));
  call.options.quantization = {.scaling = Scaling::kPerRow};
  EXPECT_TRUE(Holds(Get(call)["scales"], {3}));
}

TEST_P(QuantizeTest, AnExpertOutOfRangeGivesAZeroRow) {
  const Case<Quantize> call{
      {{.scaling = Scaling::kPerExpert}},
      {{"x", Row({8, NAN})}, {"scales", F32({2}, {2, 4})}, {"ids", I32({1, 4}, {1, 2, 0, -1})}}};
  EXPECT_TRUE(Holds(Get(call)["y"], {2, NAN, 0, 0, 4, NAN, 0, 0}));
}

TEST_P(QuantizeTest, HadamardIsTheSylvesterMatrix) {
  HostTensor identity(DType::kBF16, {32, 32});
  Values sylvester;
  for (int i = 0; i < 32 * 32; ++i) {
    identity.Set(i, i / 32 == i % 32 ? 1 : 0);
    sylvester.push_back(__builtin_parity(i / 32 & i % 32) != 0 ? -1 : 1);
  }
  Case<Quantize> call = Static(Format::kInt8, identity, 1);
  call.options.quantization.hadamard = 32;
  EXPECT_TRUE(Holds(Get(call)["y"], sylvester));
}

TEST_P(QuantizeTest, HadamardRoundsEachButterflyUnlessAskedNotTo) {
  Values values = {256, 1, -256};  // BF16 has no 257
  values.resize(32);
  Case<Quantize> call = Static(Format::kInt8, Bf16({1, 32}, values), 1);
  call.options.quantization.hadamard = 32;
  EXPECT_EQ(Get(call)["y"][0], 0);
  call.options.quantization.hadamard_in_f32 = true;
  EXPECT_EQ(Get(call)["y"][0], 1);
}

// Their difference falls just under the power of two, where the spacing of numbers changes.
TEST_P(QuantizeTest, HadamardRoundsATinyValueBesideAPowerOfTwo) {
  Random random(1);
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    HostTensor x(dtype, {2000, 32});
    for (int64_t start = 0; start < x.size(); start += 32) {
      x.Set(start + random.Int(0, 3), std::ldexp(random.Real(-1, 1), random.Int(-18, -3)));
      x.Set(start + random.Int(0, 3), random.Pick({64, -64, 32}));
      x.Set(start + random.Int(4, 31), random.Int(0, 120) + 0.5);
    }
    Case<Quantize> call = Static(Format::kInt8, x, 1);
    call.options.quantization.hadamard = 32;
    EXPECT_TRUE(Matches(call)) << NameOf(dtype);
  }
}

TEST_P(QuantizeTest, TheActivationGatesTheSecondHalfByTheFirst) {
  Case<Quantize> call = Static(Format::kInt8, Row({1, -1, 0, 200, -200, 100, 100, 5, 0.5, 9}), 1);
  call.options.quantization.activation = Activation::kSiluMul;
  EXPECT_TRUE(Holds(Get(call)["y"], {73, -27, 0, 100, 0}));
}

}  // namespace
}  // namespace moed::test
