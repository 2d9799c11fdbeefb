// Rows past 2^31 elements. The tokens repeat a small block, and only some rows are read back.
#include <algorithm>
#include <set>

#include "moed/kernels/core/status_macros.h"
#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

constexpr int64_t kWideTokens = 37450;
constexpr int64_t kWideTopK = 8;
constexpr int64_t kWideRows = kWideTokens * kWideTopK;
constexpr int64_t kWideHidden = 7168;
constexpr int64_t kPeriod = 101;
constexpr int kWideExperts = 256;
constexpr size_t kArenaBytes = size_t{10} << 30;
static_assert(kWideRows * kWideHidden > int64_t{1} << 31);

// Those around each multiple of 2^30 elements, the last of which is near the end, and a spread.
std::set<int64_t> RowsToCheck() {
  std::set<int64_t> rows;
  for (int64_t row = 0; row < kWideRows; row += 4999) rows.insert(row);
  for (const int64_t elements : {int64_t{1} << 30, int64_t{1} << 31}) {
    for (int64_t step = -2; step < 8; ++step) {
      rows.insert(std::min(elements / kWideHidden + step, kWideRows - 1));
    }
  }
  return rows;
}

class WideOffsetsTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    next_ = device().Arena(kArenaBytes);
    if (next_ == nullptr) GTEST_SKIP() << "the device has less than 10 GiB free";
  }

  Tensor Place(Tensor tensor) {
    tensor.data = next_;
    next_ += RoundUp(tensor.bytes(), 256);
    return tensor;
  }

  Tensor Upload(const HostTensor& host) { return Repeat(host, host.shape()); }

  // A tensor of `shape` that holds `block` over and over.
  Tensor Repeat(const HostTensor& block, const Shape& shape) {
    const Tensor tensor = Place({block.dtype(), shape});
    int64_t done = block.view().bytes();
    EXPECT_TRUE(Ok(device().Copy(tensor.data, block.bytes().data(), done)));
    for (; done < tensor.bytes(); done *= 2) {
      const int64_t bytes = std::min(done, tensor.bytes() - done);
      EXPECT_TRUE(Ok(device().Copy(tensor.as<char>() + done, tensor.data, bytes)));
    }
    return tensor;
  }

  HostTensor Row(const Tensor& tensor, int64_t row) {
    HostTensor host(tensor.dtype, {1, tensor.shape[1]});
    const size_t bytes = host.bytes().size();
    EXPECT_TRUE(Ok(device().Copy(host.bytes().data(), tensor.as<char>() + row * bytes, bytes)));
    return host;
  }

  // Runs the op into new tensors, which `outputs` then holds.
  template <class Op>
  absl::Status Launch(const typename Op::Options& options, const typename Op::Inputs& inputs,
                      typename Op::Outputs& outputs) {
    MOED_ASSIGN_OR_RETURN(outputs, Op::Describe(options, inputs));
    MOED_RETURN_IF_ERROR(KeepOutputs(outputs));
    Op::Outputs::Visit(outputs, [&](auto, Tensor& tensor, Role) { tensor = Place(tensor); });
    MOED_ASSIGN_OR_RETURN(const int64_t bytes, WorkspaceBytes<Op>(options, inputs, outputs));
    return device().Execute(Mode::kIndirect, [&](Context context) {
      context.workspace = Place({DType::kU8, {bytes}}).data;
      context.workspace_bytes = bytes;
      return moed::Run<Op>(options, inputs, outputs, context);
    });
  }

 private:
  char* next_ = nullptr;
};
INSTANTIATE_TEST_SUITE_P(, WideOffsetsTest, testing::Values(DeviceKind::kCuda), DeviceName);

TEST_P(WideOffsetsTest, LargeRowsArePermutedUnpermutedAndQuantized) {
  Random random(1);
  const HostTensor block = random.Normal(DType::kBF16, {kPeriod, kWideHidden});
  const HostTensor ids = random.Ids(DType::kI32, kWideTokens, kWideTopK, kWideExperts, Load::kEven);
  const HostTensor weights = random.Uniform(DType::kF32, {kWideTokens, kWideTopK}, 0, 1);

  Permute::Options options{{}, {.num_experts = kWideExperts}};
  const Permute::Inputs inputs{{.x = Repeat(block, {kWideTokens, kWideHidden})},
                               {.ids = Upload(ids)}};
  Permute::Outputs permuted;
  ASSERT_TRUE(Ok(Launch<Permute>(options, inputs, permuted)));
  Unpermute::Outputs summed;
  ASSERT_TRUE(Ok(Launch<Unpermute>({}, {permuted.y, permuted.slot_rows, Upload(weights)}, summed)));
  Quantize::Outputs quantized;
  ASSERT_TRUE(Ok(Launch<Quantize>({}, {permuted.y}, quantized)));
  options.quantization = QuantizationOptions();
  Permute::Outputs fused;
  ASSERT_TRUE(Ok(Launch<Permute>(options, inputs, fused)));

  const Answer plan = reference::Compute(Plan::Options{options.layout}, {.ids = ids.view()});
  const HostTensor only_row(DType::kI32, {1, kWideTopK});
  for (const int64_t row : RowsToCheck()) {
    SCOPED_TRACE("row " + std::to_string(row));
    const int64_t token = plan["row_tokens"].Index(row);
    const HostTensor x = block.Rows(token % kPeriod, 1);
    ASSERT_TRUE(Ok(reference::Compare(Tensors{{"y", x}}, {{"y", Row(permuted.y, row)}})));

    const HostTensor its_weights = weights.Rows(token, 1);
    const Answer sum =
        reference::Compute(Unpermute::Options(), {x.view(), only_row.view(), its_weights.view()});
    ASSERT_TRUE(Ok(Compare(sum, {{"x", Row(summed.x, token)}})));

    const Answer narrow = reference::Compute(Quantize::Options(), {x.view()});
    ASSERT_TRUE(Ok(
        Compare(narrow, {{"y", Row(quantized.y, row)}, {"scales", Row(quantized.scales, row)}})));
    ASSERT_TRUE(
        Ok(Compare(narrow, {{"y", Row(fused.y, row)}, {"scales", Row(fused.row_scales, row)}})));
  }
}

}  // namespace
}  // namespace moed::test
