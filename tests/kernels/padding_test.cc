// The rows of a layout that no token fills.
#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(PaddingTest);

// Checks a call that skips its padding against the same call with zeros there.
absl::Status CheckSkipped(const Result& skipped, const Result& zeroed, const std::string& scales,
                          const std::function<bool(int64_t row)>& is_padding) {
  for (int64_t row = 0; row < zeroed["y"].shape()[0]; ++row) {
    std::string want = zeroed["y"].Rows(row, 1).bytes();
    if (is_padding(row)) want.assign(want.size(), reference::kUnwrittenByte);
    if (skipped["y"].Rows(row, 1).bytes() != want) {
      return absl::InternalError(absl::StrCat("row ", row, " of y differs"));
    }
  }
  if (!zeroed.out.contains(scales)) return absl::OkStatus();
  const std::string& want = zeroed[scales].bytes();
  const std::string& got = skipped[scales].bytes();
  for (size_t i = 0; i < want.size(); ++i) {
    if (got[i] == want[i] || (want[i] == 0 && got[i] == reference::kUnwrittenByte)) continue;
    return absl::InternalError(absl::StrCat("byte ", i, " of ", scales, " differs"));
  }
  return absl::OkStatus();
}

// A third of the cases have the options that DeepGEMM's masked GEMMs take.
Case<Quantize> RandomMaskedQuantize(Random& random) {
  const int experts = random.Pick({1, 3, 33, 256, 1100});
  const int capacity = experts > 256 ? 4 : random.Pick({0, 1, 4, 4, 12});
  const int width = experts > 33 ? 128 : random.Pick({46, 128, 640, 1152});
  const int rows = experts * capacity;
  Case<Quantize> call;
  QuantizationOptions& options = call.options.quantization;
  if (random.OneIn(3)) {
    options = RandomQuantization(random, rows, width, experts, call.in);
  } else if (random.OneIn(2)) {
    options = RandomBlockQuantization(random, rows, width, experts, call.in);
    if (IsBlockFormat(options.format)) options.scale_layout = ScaleLayout::kRowMajor;
  } else {
    options = {.scale_layout = ScaleLayout::kTransposed,
               .activation = random.Pick({Activation::kNone, Activation::kSiluMul}),
               .rows_per_expert = capacity % 4 == 0 ? capacity : 0};
    call.in["x"] = random.Normal(random.Pick({DType::kBF16, DType::kF16}), {rows, 2L * width});
  }
  if (call.in.contains("scales")) {
    call.in["ids"] = random.Uniform(DType::kI32, {rows}, 0, experts - 1);
  }
  call.in["counts"] = random.Uniform(random.IndexType(), {experts}, 0, capacity);
  if (random.OneIn(2)) random.Sprinkle(call.in["counts"], random.Int(1, 2), {0});
  return call;
}

TEST_P(PaddingTest, QuantizeZeroesTheRowsPastItsCounts) { VerifyRounds(120, RandomMaskedQuantize); }

TEST_P(PaddingTest, QuantizeSkipsThemOnRequest) {
  ForRounds(120, [&](Random& random) {
    Case<Quantize> call = RandomMaskedQuantize(random);
    const Result zeroed = Get(call);
    call.options.skip_padding = true;
    const HostTensor& counts = call.in["counts"];
    const int64_t capacity = call.in["x"].shape()[0] / counts.size();
    return CheckSkipped(Get(call), zeroed, "scales", [&](int64_t row) {
      return row % capacity >= counts.Index(row / capacity);
    });
  });
}

TEST_P(PaddingTest, TheDeepGemmLayoutsSkipIt) {
  ForRounds(20, [&](Random& random) {
    const int tokens = random.Int(1, 60);
    Case<Dispatch> call = ModelDispatch(random, Models().back(), tokens, random.Pick({46, 640}));
    if (random.OneIn(2)) call.options.quantization.emplace();
    const bool masked = random.OneIn(2);
    call.options.layout =
        masked ? LayoutOptions::DeepGemmMasked(8, 64) : LayoutOptions::DeepGemm(8);
    const Result skipped = Get(call);
    for (const double offset : skipped["offsets"].Values()) {
      EXPECT_EQ(static_cast<int>(offset) % (masked ? 64 : 128), 0);
    }
    call.options.layout->skip_padding = false;
    return CheckSkipped(skipped, Get(call), "row_scales",
                        [&](int64_t row) { return skipped["row_tokens"][row] < 0; });
  });
}

}  // namespace
}  // namespace moed::test
