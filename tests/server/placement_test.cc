#include "moed/server/runtime/lanes/placement.h"

#include <gtest/gtest.h>

#include <array>

namespace moed::server {
namespace {

using enum Home;
using enum Place;
using enum Flow;
using enum Role;

Place PlaceOf(Role role, Flow flow, Home home, size_t bytes, bool on_cpu = false) {
  Tensor tensor(DType::kU8, {static_cast<int64_t>(bytes)});
  std::array operands = {Operand{&tensor, flow, role, home, flow != kInput && home == kMessage}};
  operands[0].single_pass = role == kRows;
  PlaceOperands(operands, on_cpu);
  return operands[0].place;
}

TEST(Placement, AnInputsSizeDecidesHowItCrossesTheBus) {
  EXPECT_EQ(PlaceOf(kRows, kInput, kMessage, kMappedCallBytes), kMapped);
  EXPECT_EQ(PlaceOf(kRows, kInput, kHostBuffer, kMappedCallBytes), kInBuffer);
  EXPECT_EQ(PlaceOf(kRows, kInput, kMessage, kMappedCallBytes + 1), kMoved);
  EXPECT_EQ(PlaceOf(kRows, kInput, kMessage, kMovedInputBytes + 1), kCopied);
  EXPECT_EQ(PlaceOf(kRows, kInput, kHostBuffer, kSharedKernelBytes), kMoved);
  EXPECT_EQ(PlaceOf(kRows, kInput, kHostBuffer, kSharedKernelBytes + 1), kInBuffer);
  EXPECT_EQ(PlaceOf(kValues, kInput, kHostBuffer, kSharedKernelBytes + 1), kCopied);
}

TEST(Placement, AnOutputsSizeDecidesHowItCrossesTheBus) {
  EXPECT_EQ(PlaceOf(kRows, kOutput, kMessage, kMovedOutputBytes), kMoved);
  EXPECT_EQ(PlaceOf(kRows, kOutput, kMessage, kMovedOutputBytes + 1), kCopied);
  EXPECT_EQ(PlaceOf(kRows, kOutput, kHostBuffer, kSharedKernelBytes + 1), kInBuffer);
  EXPECT_EQ(PlaceOf(kValues, kOutput, kHostBuffer, kSharedKernelBytes), kInBuffer);
  EXPECT_EQ(PlaceOf(kValues, kOutput, kHostBuffer, kSharedKernelBytes + 1), kCopied);
}

TEST(Placement, RowsThatKernelsReachAtFullSpeedStayWhereTheyAre) {
  for (const Flow flow : {kInput, kOutput}) {
    EXPECT_EQ(PlaceOf(kRows, flow, kDeviceBuffer, 1 << 30), kInBuffer);
    EXPECT_EQ(PlaceOf(kRows, flow, kHostBuffer, 1 << 30, /*on_cpu=*/true), kInBuffer);
  }
}

TEST(Placement, KernelsNeverUseIndicesWhereAClientCanChangeThem) {
  for (const Flow flow : {kInput, kOutput}) {
    EXPECT_EQ(PlaceOf(kIndices, flow, kDeviceBuffer, 4), kMoved);
    EXPECT_EQ(PlaceOf(kIndices, flow, kHostBuffer, 4), kMoved);
    EXPECT_EQ(PlaceOf(kIndices, flow, kHostBuffer, 4, /*on_cpu=*/true), kMoved);
  }
}

}  // namespace
}  // namespace moed::server
