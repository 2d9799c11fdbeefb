// INT4, NVFP4 and row scales.
#include <cmath>

#include "moed/tests/kernels/harness/expert_cases.h"
#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(WeightFormatsTest);

TEST_P(WeightFormatsTest, ExpertsMatches) { VerifyRounds(250, RandomQuantizedExpertsCall); }
TEST_P(WeightFormatsTest, ForwardMatches) { VerifyRounds(60, RandomQuantizedForward); }

// Worked out by hand. Up has one row that is not zero, and down sums the squares.
TEST_P(WeightFormatsTest, Int4HasItsKnownValues) {
  Case<Experts> call{{{ExpertActivation::kReluSquared}},
                     {{"x", HostTensor(DType::kF32, {1, 32})},
                      {"ids", I32({1, 1}, {0})},
                      {"weights", F32({1, 1}, {1})},
                      {"gate_up", HostTensor::Of(kInt4, {1, 1, 4}, {0x76543DBA, 0, 0, 0})},
                      {"gate_up_scales", F32({1, 1, 1}, {0.5})},
                      {"down", HostTensor::Filled(DType::kF32, {1, 32, 1}, 1)}}};
  call.in["x"].Set(1, 4);
  EXPECT_NEAR(Get(call)["x"][0], std::pow((11 - 8) * 0.5 * 4, 2), 1e-3);
  call.in["gate_up_zero_points"] = HostTensor::Filled(DType::kU8, {1, 1, 1}, 3);
  EXPECT_NEAR(Get(call)["x"][0], std::pow((11 - 3) * 0.5 * 4, 2), 1e-3);
  HostTensor& order = call.in["gate_up_order"] = HostTensor(DType::kI32, {1, 1, 32});
  for (int column = 0; column < 32; ++column) order.Set(column, (column + 31) % 32);
  EXPECT_NEAR(Get(call)["x"][0], std::pow((13 - 3) * 0.5 * 4, 2), 1e-3);

  order.Set(5, 32);
  EXPECT_EQ(Get(call).status, EncodeFault(Fault::kBadOrder, 5));
}

TEST_P(WeightFormatsTest, ATokenDependsOnNoOtherEvenIfThatIsNotFinite) {
  ForRounds(30, [&](Random& random) {
    const DType dtype = random.FloatType();
    Case<Experts> call =
        MakeExperts(random, random.Pick({kInt4, kNvfp4}), dtype, {23, 2, 3, 544, 96});
    call.in["x"].Set(random.Int(0, 543), random.Pick({kInf, std::nan("")}));
    const HostTensor whole = Get(call)["x"];
    EXPECT_TRUE(std::isnan(whole[7]));
    const int count = random.Int(1, 9);
    KeepTokens(call.in, 1, count);
    EXPECT_TRUE(Get(call)["x"] == whole.Rows(1, count));
    return Verify(device(), call, {});
  });
}

// The tile's size is chosen from what the device says of itself.
TEST(WeightFormatsWithoutGpu, ACallForOneFails) {
  if (FindDevice(DeviceKind::kCuda) != nullptr) GTEST_SKIP() << "there is a GPU";
  Random random(1);
  for (const DType format : {kInt4, kNvfp4, DType::kU8}) {
    const Case<Experts> call = MakeExperts(random, format, DType::kBF16, {1, 1, 1, 32, 32});
    HostTensor answer(DType::kBF16, {1, 32});
    const Experts::Outputs outputs{answer.view()};
    std::vector<std::max_align_t> workspace(
        *WorkspaceBytes<Experts>(call.options, call.inputs(), outputs));
    StatusWord fault = 0;
    const absl::Status status = moed::Run<Experts>(call.options, call.inputs(), outputs,
                                                   {.device = DeviceKind::kCuda,
                                                    .workspace = workspace.data(),
                                                    .workspace_bytes = workspace.size(),
                                                    .status = &fault});
    EXPECT_TRUE(absl::IsUnavailable(status)) << status;
  }
}

// On a GPU these batches go through each shape of tile, the ring
// of stages goes round, and misaligned weights are loaded as they are on other GPUs than Hopper.
TEST_P(WeightFormatsTest, LargeLayersGiveEachTokenWhatItGetsAlone) {
  const bool on_cpu = GetParam() == DeviceKind::kCpu;
  ForRounds(on_cpu ? 4 : 60, [&](Random& random) {
    const DType format = random.Pick({kInt4, kInt4, kInt4, kNvfp4, DType::kU8});
    int tokens = on_cpu ? 70 : random.Int(300, 900);
    LayerSizes sizes{tokens, 2, 12, 32 * random.Int(20, 64), 32 * random.Int(3, 12)};
    if (random.OneIn(2)) std::swap(sizes.hidden, sizes.inner);
    const DType dtype = random.OneIn(4) ? DType::kF16 : DType::kBF16;
    Case<Experts> call = MakeExperts(random, format, dtype, sizes, {.interleaved = random.OneIn(3)},
                                     random.Pick({Load::kEven, Load::kSkewed}));
    if (format == kInt4 && random.OneIn(3)) MakeSymmetric(call.in);
    HostTensor earlier = Get(call)["x"];
    EXPECT_TRUE(earlier == Get(call, {.misaligned = true, .seed = random.Bits()})["x"]);
    while (tokens > 1) {
      KeepTokens(call.in, 1, tokens = CeilDiv(tokens, 5));
      const HostTensor got = Get(call)["x"];
      if (!(got == earlier.Rows(1, tokens))) {
        return absl::DataLossError(std::to_string(tokens) + " tokens differ from a larger batch's");
      }
      earlier = got;
    }
    call.options.x_dtype = DType::kF32;
    EXPECT_LT(RelativeError(earlier, reference::Compute(call.options, call.inputs())["x"]),
              dtype == DType::kF16 ? 5e-4
              : on_cpu             ? 2e-2
                                   : 1e-2);
    return absl::OkStatus();
  });
}

// On a GPU each block takes several tiles, of any number of stages. So the scales that several
// stages share are replaced while the ring is full, and pairs of stages begin in any of its slots.
TEST_P(WeightFormatsTest, ManyExpertsMatchWithRowsOfAnyLength) {
  const bool on_cpu = GetParam() == DeviceKind::kCpu;
  VerifyRounds(on_cpu ? 2 : 24, [&](Random& random) {
    const DType format = random.Pick({kInt4, kInt4, kNvfp4, DType::kU8});
    LayerSizes sizes{random.Pick({100, 200}), 4, on_cpu ? 20 : 400,
                     256 * random.LogInt(1, 9) - random.Pick({0, 0, 32}), 32};
    if (random.OneIn(2)) std::swap(sizes.hidden, sizes.inner);
    Case<Experts> call = MakeExperts(random, format, DType::kBF16, sizes);
    if (format == kInt4 && random.OneIn(2)) MakeSymmetric(call.in);
    return call;
  });
}

}  // namespace
}  // namespace moed::test
