// The block formats, and the activations and Hadamard sizes that have no CUDA kernel. The Python
// tests compare the formats with torchao.
#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(BlockFormatsTest);

constexpr Format kBlockFormats[] = {Format::kMxfp8, Format::kMxfp4, Format::kNvfp4};

TEST_P(BlockFormatsTest, QuantizeMatches) { VerifyCpuOnlyRounds(300, RandomCpuOnlyQuantize); }

TEST_P(BlockFormatsTest, PermuteMatches) { VerifyCpuOnlyRounds(120, RandomCpuOnlyPermute); }

TEST_P(BlockFormatsTest, DispatchMatches) {
  VerifyCpuOnlyRounds(30, [](Random& random) {
    const Model model = Models().back();
    const int tokens = random.Int(0, 40);
    Case<Dispatch> call = ModelDispatch(random, model, tokens, 64);
    call.options.layout = {.align = 128};
    call.options.quantization =
        RandomCpuOnlyQuantization(random, tokens, 64, model.experts, call.in);
    return call;
  });
}

TEST_P(BlockFormatsTest, MatchesOnEverySixteenBitValue) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    HostTensor x(dtype, {64, 1024});
    for (int bits = 0; bits < 65536; ++bits) x.SetBits(bits, bits);
    for (const Format format : kBlockFormats) {
      EXPECT_TRUE(Ok(VerifyCpuOnly(Case<Quantize>{{{.format = format}}, {{"x", x}}})));
    }
  }
}

// Its rows are written past the cache.
TEST_P(BlockFormatsTest, MatchesOnALargeBatch) {
  Random random(1);
  const Case<Permute> call{{{.quantization = {{.format = Format::kMxfp8}}}, {.num_experts = 4}},
                           {{"x", random.Normal(DType::kBF16, {190, 2880})},
                            {"ids", random.Uniform(DType::kI32, {190, 8}, 0, 3)}}};
  EXPECT_TRUE(Ok(VerifyCpuOnly(call)));
}

TEST_P(BlockFormatsTest, AScaleThatIsNotPositiveIsAFault) {
  const Case<Quantize> call{{{.format = Format::kNvfp4}},
                            {{"x", Bf16({2, 16}, Values(32, 1))},
                             {"scales", F32({3}, {1, 2, 0})},
                             {"ids", I32({2}, {0, 2})}}};
  ASSERT_EQ(reference::Compute(call.options, call.inputs()).fault, Fault::kBadScale);
  EXPECT_TRUE(Ok(VerifyCpuOnly(call)));
}

// A call is refused before its memory is looked at, so this needs no GPU.
TEST(BlockFormatsRefusalTest, NamesTheOptionThatAGpuLacks) {
  const std::pair<std::string, QuantizationOptions> cases[] = {
      {"quantization.format", {.format = Format::kMxfp8}},
      {"quantization.format", {.format = Format::kNvfp4}},
      {"quantization.hadamard", {.hadamard = 16}},
      {"quantization.hadamard", {.hadamard = 64}},
      {"quantization.activation", {.activation = Activation::kSwigluOai}},
      {"quantization.limit", {.activation = Activation::kSiluMul, .limit = 7}},
      {"quantization.interleaved", {.activation = Activation::kSiluMul, .interleaved = true}}};
  const Quantize::Inputs in{.x = {DType::kBF16, {2, 128}}};
  const auto run = [&](const QuantizationOptions& options) {
    return moed::Run<Quantize>({options}, in, *Quantize::Describe({options}, in),
                               {.device = DeviceKind::kCuda});
  };
  for (const auto& [field, options] : cases) {
    const absl::Status status = run(options);
    EXPECT_TRUE(absl::IsUnimplemented(status)) << status;
    EXPECT_TRUE(absl::StrCat(status.message()).starts_with(field)) << status;
  }
  // This one gets as far as its null pointers.
  EXPECT_TRUE(absl::IsInvalidArgument(run({.hadamard = 32, .activation = Activation::kSiluMul})));
}

}  // namespace
}  // namespace moed::test
