// Where a CPU has AMX, large batches on 4-bit weights take it, and small ones do not.
#include <sys/mman.h>

#include <cmath>
#include <cstring>

#include "moed/tests/kernels/harness/expert_cases.h"
#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

constexpr int kLargeBatch = Experts::kMaxInvariantTokens + 1;

class LargeNibbleBatchesTest : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, LargeNibbleBatchesTest, testing::Values(DeviceKind::kCpu), DeviceName);

// Its experts have from one token to several passes of them, and one matrix has long rows.
Case<Experts> RandomLargeBatch(Random& random) {
  const DType format = random.Pick({kInt4, kInt4, kNvfp4, DType::kU8});
  const int block = format == kNvfp4 ? kNvfp4Block : kLeastInt4Group;
  LayerSizes sizes{kLargeBatch, 1, random.LogInt(1, 40), RoundUp(random.Int(1, 700), block),
                   RoundUp(random.Int(1, 64), block)};
  if (random.OneIn(2)) std::swap(sizes.hidden, sizes.inner);
  ExpertOptions options;
  if (random.OneIn(4)) options.activation = ExpertActivation::kReluSquared;
  options.interleaved = options.gated() && random.OneIn(3);
  const DType dtype = random.OneIn(4) ? DType::kF16 : DType::kBF16;
  return MakeExperts(random, format, dtype, sizes, options, Load::kSkewed);
}

TEST_P(LargeNibbleBatchesTest, Matches) { VerifyRounds(60, RandomLargeBatch); }

// The tolerance of a whole layer would hide weights that are all a little too small. Here each
// token has one inner value of 1, so its answer is a column of down.
TEST_P(LargeNibbleBatchesTest, EachWeightIsWithinALastPlaceAndNoneLeansToZero) {
  constexpr int kWidth = 288;
  ForRounds(8, [&](Random& random) {
    const DType format = random.Pick({kInt4, kInt4, kNvfp4});
    Case<Experts> call = MakeExperts(random, format, DType::kBF16, {kWidth, 1, 1, kWidth, kWidth},
                                     {ExpertActivation::kReluSquared});
    std::erase_if(call.in, [](const auto& named) { return named.first.starts_with("gate_up"); });
    HostTensor& x = call.in["x"];
    for (int i = 0; i < x.size(); ++i) x.Set(i, i % (kWidth + 1) == 0 ? 1 : 0);
    call.in["gate_up"] = HostTensor(DType::kBF16, {1, kWidth, kWidth});
    for (int i = 0; i < x.size(); ++i) call.in["gate_up"].Set(i, x[i]);
    call.in["weights"] = HostTensor::Filled(DType::kF32, {kWidth, 1}, 1);
    call.options.x_dtype = DType::kF32;
    const HostTensor want = reference::Compute(call.options, call.inputs())["x"];
    const HostTensor got = Get(call)["x"];
    double worst = 0;
    double lean = 0;
    for (int i = 0; i < want.size(); ++i) {
      const double error = got[i] == want[i] ? 0 : got[i] / want[i] - 1;
      worst = std::max(worst, std::abs(error));
      lean += error / static_cast<double>(want.size());
    }
    EXPECT_LT(worst, 0x1p-7);
    EXPECT_LT(std::abs(lean), 0x1p-10);
    return absl::OkStatus();
  });
}

TEST_P(LargeNibbleBatchesTest, AnOrderThatNamesNoInputIsReported) {
  Random random(1);
  Case<Experts> call = MakeExperts(random, kInt4, DType::kBF16, {kLargeBatch, 1, 1, 64, 32});
  HostTensor& order = call.in["gate_up_order"] = HostTensor(DType::kI32, {1, 2, 64});
  for (int i = 0; i < order.size(); ++i) order.Set(i, i % 64);
  order.Set(70, -1);
  EXPECT_EQ(Get(call).status, EncodeFault(Fault::kBadOrder, 70));
}

// Each tensor ends where the readable memory does. The small batches' rows end within a vector.
TEST_P(LargeNibbleBatchesTest, NothingIsReadPastATensor) {
  constexpr size_t kRoom = 4 << 20;
  constexpr size_t kBytes = 32 * kRoom;
  const std::shared_ptr<void> mapping(
      mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      [](void* start) { munmap(start, kBytes); });
  ASSERT_NE(mapping.get(), MAP_FAILED);
  ForRounds(40, [&](Random& random) {
    const DType format = random.Pick({kInt4, kNvfp4, DType::kU8});
    Case<Experts> call = random.OneIn(2)
                             ? RandomLargeBatch(random)
                             : MakeExperts(random, format, DType::kBF16, {3, 1, 1, 352, 96});
    call.in["ids"].Set(0, static_cast<double>(call.in["down"].shape()[0] - 1));
    Experts::Inputs inputs = call.inputs();
    char* end = static_cast<char*>(mapping.get()) - kRoom;
    ExpertWeights::Visit(inputs.experts, [&](auto, Tensor& tensor, Role) {
      end += 2 * kRoom;
      EXPECT_EQ(mprotect(end - kRoom, kRoom, PROT_READ | PROT_WRITE), 0);
      if (tensor) tensor.data = std::memcpy(end - tensor.bytes(), tensor.data, tensor.bytes());
    });
    HostTensor got(inputs.x.dtype, inputs.x.shape);
    const Experts::Outputs outputs{got.view()};
    std::vector<std::max_align_t> workspace(
        *WorkspaceBytes<Experts>(call.options, inputs, outputs));
    absl::Status status =
        moed::Run<Experts>(call.options, inputs, outputs,
                           {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
    EXPECT_TRUE(got == Get(call)["x"]);
    return status;
  });
}

}  // namespace
}  // namespace moed::test
