#include "moed/client/cpp/tensors.h"

#include <cmath>
#include <limits>

#include "moed/tests/client/support.h"

namespace moed::client_tests {
namespace {

using testing::ElementsAre;
using testing::IsNan;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(Tensors, Bf16RoundsToNearestEven) {
  const float step = 0x1p-7;
  const v1::Tensor tensor =
      Bf16Tensor({5}, {1 + step / 2, 1 + 3 * step / 2, 1 + step * 0.51F, -kInfinity, NAN});
  EXPECT_THAT(Value(ToFloats(tensor)), ElementsAre(1, 1 + 2 * step, 1 + step, -kInfinity, IsNan()));
}

TEST(Tensors, F16RoundsToNearestEven) {
  const auto bits_of = [](float value) { return F16Tensor({1}, {value}).data(); };
  const auto stored = [](uint16_t bits) { return std::string(reinterpret_cast<char*>(&bits), 2); };
  const auto value_of = [&](uint16_t bits) {
    return Value(ToFloats(RawTensor(v1::DTYPE_F16, {1}, stored(bits)))).front();
  };
  for (uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const float tie = bits == 0x7BFF ? 65520 : (value_of(bits) + value_of(bits + 1)) / 2;
    ASSERT_EQ(bits_of(-value_of(bits)), stored(bits | 0x8000));
    ASSERT_EQ(bits_of(std::nextafter(tie, 0.0F)), stored(bits));
    ASSERT_EQ(bits_of(tie), stored(bits + bits % 2));
    ASSERT_EQ(bits_of(std::nextafter(tie, kInfinity)), stored(bits + 1));
  }
  EXPECT_THAT(Value(ToFloats(F16Tensor({2}, {-1e30, NAN}))), ElementsAre(-kInfinity, IsNan()));
}

TEST(Tensors, DecodeTheEdgesOfSmallFloats) {
  EXPECT_THAT(Value(ToFloats(RawTensor(v1::DTYPE_F8_E4M3, {4}, "\x01\x38\xFE\x7F"))),
              ElementsAre(0x1p-9F, 1, -448, IsNan()));
  EXPECT_THAT(Value(ToFloats(RawTensor(v1::DTYPE_F8_E5M2, {4}, "\x01\x7B\xFC\x7D"))),
              ElementsAre(0x1p-16F, 57344, -kInfinity, IsNan()));
  EXPECT_THAT(Value(ToFloats(RawTensor(v1::DTYPE_F16, {2}, "\xFF\x7B\xFF\x83"))),
              ElementsAre(65504, -1023 * 0x1p-24F));
}

TEST(Tensors, IntegersKeepTheirSign) {
  EXPECT_THAT(Value(ToInts(I64Tensor({2}, {-1, 1LL << 40}))), ElementsAre(-1, 1LL << 40));
  EXPECT_THAT(Value(ToInts(I32Tensor({1, 2}, {-1, 7}))), ElementsAre(-1, 7));
  EXPECT_THAT(Value(ToInts(RawTensor(v1::DTYPE_I16, {1}, "\xFE\xFF"))), ElementsAre(-2));
  EXPECT_THAT(Value(ToInts(RawTensor(v1::DTYPE_I8, {1}, "\xFF"))), ElementsAre(-1));
  EXPECT_THAT(Value(ToInts(RawTensor(v1::DTYPE_U8, {1}, "\xFF"))), ElementsAre(255));
}

TEST(Tensors, ReadableValuesAreReadToo) {
  v1::Tensor tensor;
  tensor.add_shape(1);
  tensor.add_floats(0.5);
  EXPECT_THAT(Value(ToFloats(tensor)), ElementsAre(0.5));
}

TEST(Tensors, ReadingChecksTheDtypeAndTheSize) {
  EXPECT_TRUE(IsInvalid(ToInts(F32Tensor({1}, {1})), "dtype is F32"));
  EXPECT_TRUE(IsInvalid(ToFloats(I32Tensor({1}, {1})), "dtype is I32"));
  EXPECT_TRUE(
      IsInvalid(ToFloats(F32Tensor({2, 2}, {1, 2, 3})), "3 values, but its shape is [2, 2]"));
  EXPECT_TRUE(IsInvalid(ToFloats(RawTensor(v1::DTYPE_F32, {1}, "12345")), "shape is [1]"));
}

TEST(Tensors, EveryDtypeHasANameAndASize) {
  for (int number = 1; number <= v1::Dtype_MAX; ++number) {
    const auto dtype = static_cast<v1::Dtype>(number);
    EXPECT_EQ(DtypeNamed(DtypeName(dtype)), dtype);
    EXPECT_GT(ElementSize(dtype), 0) << DtypeName(dtype);
  }
  EXPECT_EQ(DtypeNamed("C64"), v1::DTYPE_UNSPECIFIED);
}

}  // namespace
}  // namespace moed::client_tests
