#include "moed/kernels/core/limits.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/tests/kernels/harness/fixture.h"
#include "moed/tests/kernels/hasty_reader.h"

#if MOED_WITH_CUDA
namespace moed::test {
namespace {

class OverlapTest : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, OverlapTest, testing::Values(DeviceKind::kCuda), DeviceName);

// One warp adds up all the slots, which takes far longer than starting the next kernel.
TEST_P(OverlapTest, AKernelThatDoesNotWaitStillSeesTheOutputs) {
  struct Memory {
    int32_t slot_rows[kMaxSlotsPerToken] = {};
    float y = 1;
    float x = -1;
    float seen = -2;
  } host;
  auto* memory = reinterpret_cast<Memory*>(device().Arena(sizeof(Memory)));
  ASSERT_TRUE(Ok(device().Copy(memory, &host, sizeof(host))));
  bool overlaps = false;
  ASSERT_TRUE(Ok(device().Execute(Mode::kIndirect, [&](const Context& context) {
    MOED_RETURN_IF_ERROR(
        moed::Run<Unpermute>({},
                             {{&memory->y, DType::kF32, {1, 1}},
                              {memory->slot_rows, DType::kI32, {1, kMaxSlotsPerToken}}},
                             {{&memory->x, DType::kF32, {1, 1}}}, context));
    overlaps = LaunchHastyReader(context.stream, &memory->x, &memory->seen);
    return absl::OkStatus();
  })));
  if (!overlaps) GTEST_SKIP() << "this GPU does not overlap kernels";
  ASSERT_TRUE(Ok(device().Copy(&host, memory, sizeof(host))));
  EXPECT_EQ(host.seen, kMaxSlotsPerToken);
}

}  // namespace
}  // namespace moed::test
#endif
