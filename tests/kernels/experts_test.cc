#include <sys/mman.h>

#include <cmath>
#include <tuple>

#include "moed/tests/kernels/harness/expert_cases.h"
#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(ExpertsTest);

// Whether the call is large, and may round its inputs otherwise than a small one: to FP8 on a GPU,
// and not to integers with AMX.
bool RoundsOtherwise(const Case<Experts>& call, DeviceKind device) {
  const Experts::Inputs inputs = call.inputs();
  return inputs.x.dtype == DType::kBF16 && inputs.x.shape[0] > Experts::kMaxInvariantTokens &&
         inputs.experts.down.values.dtype ==
             (device == DeviceKind::kCpu ? DType::kU8 : DType::kF8E4M3);
}

// One expert of one value: g = gate * x, u = up * x, and the answer is the activation's.
Case<Experts> Scalar(const ExpertOptions& options, const HostTensor& x, const Values& gate_up) {
  const int64_t tokens = x.size();
  return {{options},
          {{"x", x},
           {"ids", HostTensor(DType::kI32, {tokens, 1})},
           {"weights", HostTensor::Filled(DType::kF32, {tokens, 1}, 1)},
           {"gate_up", F32({1, std::ssize(gate_up), 1}, gate_up)},
           {"down", F32({1, 1, 1}, {1})}}};
}

TEST_P(ExpertsTest, Matches) { VerifyRounds(400, RandomExpertsCall); }

// Worked out by hand, with g = x and u = -2 x.
TEST_P(ExpertsTest, EachActivationHasItsKnownValues) {
  using enum ExpertActivation;
  const auto holds = [&](ExpertActivation activation, float limit, const Values& want) {
    const Case<Experts> call = Scalar({activation, limit}, F32({2, 1}, {-1, 3}), {1, -2});
    return Holds(Get(call)["x"], want, 3e-4);
  };
  EXPECT_TRUE(holds(kSilu, 0, {-0.53788, -17.14633}));
  EXPECT_TRUE(holds(kSilu, 2, {-0.53788, -3.52319}));
  EXPECT_TRUE(holds(kSwigluOai, 2, {-0.46261, -1.93566}));
  EXPECT_TRUE(holds(kCappedSilu, 2, {-0.53788, -4}));
  EXPECT_TRUE(holds(kGelu, 0, {-0.31731, -17.97570}));
  EXPECT_TRUE(holds(kGeluTanh, 0, {-0.31762, -17.97818}));
  EXPECT_TRUE(Holds(Get(Scalar({kReluSquared}, F32({2, 1}, {-1, 3}), {-2}))["x"], {4, 0}));
}

TEST_P(ExpertsTest, AnInnerValueMayExceedF16) {
  Case<Experts> call = Scalar({}, HostTensor::Of(DType::kF16, {1, 1}, {512}), {1, 1});
  call.in["gate_up"] = HostTensor::Of(DType::kF16, {1, 2, 1}, {1, 1});
  call.in["down"] = HostTensor::Of(DType::kF16, {1, 1, 1}, {0x1p-10});
  EXPECT_TRUE(Holds(Get(call)["x"], {256}));
}

// Padding any of these to whole blocks would move the start of up, or its scales.
TEST_P(ExpertsTest, IsWithinItsToleranceWhereBlocksDoNotDivideTheInnerWidth) {
  Random random(1);
  for (const DType format : {DType::kBF16, DType::kF8E4M3, DType::kU8}) {
    for (const int inner : {320, 384, 640}) {
      Case<Experts> call = MakeExperts(random, format, DType::kBF16, {5, 2, 2, 288, inner});
      if (format == DType::kF8E4M3) {
        for (const char* name : {"gate_up_scales", "down_scales"}) {
          HostTensor& scales = call.in[name];
          for (int64_t i = 0; i < scales.size(); ++i)
            scales.Set(i, scales[i] * random.Real(0.1, 3));
        }
      }
      const HostTensor got = Get(call)["x"];
      call.options.x_dtype = DType::kF32;
      EXPECT_LT(RelativeError(got, reference::Compute(call.options, call.inputs())["x"]),
                format == DType::kU8 ? 2e-2 : 1e-2)
          << NameOf(format) << " " << inner;
    }
  }
}

TEST_P(ExpertsTest, MatchesWhereRowsJustPassATile) {
  Random random(2);
  for (const int tokens : {8, 9, 16, 17, 33, 65, 128, 129, 257}) {
    for (const DType dtype : {DType::kBF16, DType::kF32}) {
      EXPECT_TRUE(Matches(MakeExperts(random, DType::kBF16, dtype, {tokens, 1, 1, 40, 72})));
    }
  }
}

TEST_P(ExpertsTest, AnExpertMayHaveMoreRowsThanThereAreTokens) {
  Random random(3);
  Case<Experts> call = MakeExperts(random, DType::kBF16, DType::kBF16, {50, 6, 20, 64, 32});
  call.in["ids"] = HostTensor::Filled(DType::kI32, {50, 6}, 19);
  EXPECT_TRUE(Matches(call));
}

// On a GPU these batches take tilings of several sizes in turn, from the largest.
TEST_P(ExpertsTest, ATokenDoesNotDependOnItsBatch) {
  Random random(4);
  for (const DType format : kWeightFormats) {
    for (const DType dtype : {DType::kBF16, DType::kF32}) {
      const int tokens = dtype == DType::kBF16 ? 1100 : 550;
      Case<Experts> call =
          MakeExperts(random, format, dtype, {tokens, 8, 64, 160, 96}, {}, Load::kSkewed);
      if (RoundsOtherwise(call, GetParam())) KeepTokens(call.in, 0, Experts::kMaxInvariantTokens);
      HostTensor earlier = Get(call)["x"];
      for (const int fewer : {tokens / 5, tokens / 10, tokens / 20, 1}) {
        KeepTokens(call.in, 1, fewer);
        const HostTensor got = Get(call)["x"];
        EXPECT_TRUE(got == earlier.Rows(1, fewer)) << NameOf(format) << " " << fewer;
        earlier = got;
      }
      EXPECT_TRUE(Matches(call));
    }
  }
}

// On Hopper, tensors that are not aligned to 16 bytes take the kernel that other GPUs use.
TEST_P(ExpertsTest, TheBitsDoNotDependOnWhereTheTensorsLie) {
  ForRounds(100, [&](Random& random) {
    Case<Experts> call = RandomExpertsCall(random);
    if (RoundsOtherwise(call, GetParam())) KeepTokens(call.in, 0, Experts::kMaxInvariantTokens);
    return reference::Compare(Get(call).out,
                              Get(call, {.misaligned = true, .seed = random.Bits()}).out);
  });
}

// Hopper's ring of stages goes round several times in a tile, a block takes several tiles, and each
// projection has two slabs in one of the shapes.
TEST_P(ExpertsTest, LargeLayersGiveEachTokenWhatItGetsAlone) {
  Random random(9);
  const int tokens = GetParam() == DeviceKind::kCpu ? 150 : 2500;
  const ExpertOptions interleaved{.activation = ExpertActivation::kSwigluOai, .interleaved = true};
  const ExpertOptions uncommon{.activation = ExpertActivation::kGelu, .weigh_input = true};
  for (const DType format : {DType::kBF16, DType::kF8E4M3, DType::kU8}) {
    for (const auto& [hidden, inner, options] :
         {std::tuple(1696, 96, ExpertOptions()), std::tuple(160, 864, ExpertOptions()),
          std::tuple(96, 864, interleaved), std::tuple(96, 864, uncommon)}) {
      SCOPED_TRACE(testing::Message() << NameOf(format) << " " << hidden << " " << inner);
      const LayerSizes sizes{tokens, 2, 12, hidden, inner};
      Case<Experts> call = MakeExperts(random, format, DType::kBF16, sizes, options, Load::kSkewed);
      if (options.interleaved) {
        call.in["gate_up_bias"] = random.Normal(DType::kBF16, {12, int64_t{2} * inner});
      }
      const HostTensor whole = Get(call)["x"];
      const bool exact = !RoundsOtherwise(call, GetParam());
      const auto same = [&](const HostTensor& a, const HostTensor& b) {
        return exact ? a == b : RelativeError(a, b) < 7e-2;
      };
      EXPECT_TRUE(same(whole, Get(call, {.misaligned = true, .seed = 1})["x"]));
      KeepTokens(call.in, tokens - 9, 9);
      EXPECT_TRUE(Matches(call));
      EXPECT_TRUE(same(whole.Rows(tokens - 9, 9), Get(call)["x"]));
    }
  }
}

// A CPU may round each 16 inputs to integers, which large values among small ones make coarse.
TEST_P(ExpertsTest, Mxfp4IsWithinItsToleranceForEachToken) {
  Random random(11);
  constexpr int kTokens = 12;
  constexpr int kHidden = 1056;
  Case<Experts> call = MakeExperts(random, DType::kU8, DType::kF32, {kTokens, 2, 3, kHidden, 544});
  HostTensor narrow(DType::kBF16, {kTokens, kHidden});
  for (int64_t i = 0; i < narrow.size(); ++i) {
    narrow.Set(i, call.in["x"][i] * (i % 500 == 7 ? 8 : 1));
    call.in["x"].Set(i, narrow[i]);
  }
  EXPECT_TRUE(Matches(call));
  const HostTensor want = Get(call)["x"];
  call.in["x"] = narrow;
  const HostTensor got = Get(call)["x"];
  for (int token = 0; token < kTokens; ++token) {
    EXPECT_LT(RelativeError(got.Rows(token, 1), want.Rows(token, 1)), 2e-2) << token;
  }
}

// Scales that are all alike would hide one that is taken from the wrong token or block.
TEST_P(ExpertsTest, LargeFp8BatchesAreWithinTheirToleranceForEachToken) {
  Random random(10);
  constexpr int kTokens = 700;
  constexpr int kHidden = 336;
  Case<Experts> call =
      MakeExperts(random, DType::kF8E4M3, DType::kBF16, {kTokens, 2, 5, kHidden, 272});
  HostTensor& x = call.in["x"];
  double factor = 1;
  for (int64_t i = 0; i < x.size(); ++i) {
    if (i % kHidden % 128 == 0) factor = random.Real(0.1, 3);
    x.Set(i, x[i] * factor);
  }
  for (const char* name : {"gate_up_scales", "down_scales"}) {
    HostTensor& scales = call.in[name];
    for (int64_t i = 0; i < scales.size(); ++i) scales.Set(i, scales[i] * random.Real(0.1, 3));
  }
  const HostTensor want = reference::Compute(call.options, call.inputs())["x"];
  x.Set(5, INFINITY);
  const HostTensor got = Get(call)["x"];
  EXPECT_FALSE(std::isfinite(got[0]));
  EXPECT_LT(RelativeError(got.Rows(1, kTokens - 1), want.Rows(1, kTokens - 1)), 7e-2);
  for (int token = 1; token < kTokens; ++token) {
    ASSERT_LT(RelativeError(got.Rows(token, 1), want.Rows(token, 1)), 0.15) << token;
  }
}

TEST_P(ExpertsTest, ATokenThatIsNotFiniteSpoilsOnlyItself) {
  Random random(5);
  for (const DType format : kWeightFormats) {
    const int hidden = format == DType::kU8 ? 96 : 77;
    for (const DType dtype : {DType::kBF16, DType::kF16}) {
      Case<Experts> call = MakeExperts(random, format, dtype, {4, 2, 2, hidden, 32}, {.limit = 7});
      const HostTensor clean = Get(call)["x"];
      call.in["x"].Set(hidden, NAN);
      call.in["x"].Set(3 * hidden - 1, INFINITY);
      const HostTensor got = Get(call)["x"];
      EXPECT_TRUE(got.Rows(0, 1) == clean.Rows(0, 1) && got.Rows(3, 1) == clean.Rows(3, 1));
      EXPECT_TRUE(std::isnan(got[hidden + 5])) << NameOf(format);
    }
  }
}

TEST_P(ExpertsTest, LargeBatchesNeedScratchOnlyForTheirSlots) {
  Random random(6);
  const Case<Experts> call = MakeExperts(random, DType::kBF16, DType::kBF16, {32000, 2, 384, 8, 8});
  EXPECT_TRUE(Matches(call));
  const Experts::Outputs outputs = *Experts::Describe(call.options, call.inputs());
  EXPECT_LT(*WorkspaceBytes<Experts>(call.options, call.inputs(), outputs), 32000 * 384 / 4);
}

TEST_P(ExpertsTest, LargeBatchesHaveMoreTilesThanAGridHasRows) {
  if (GetParam() == DeviceKind::kCpu) GTEST_SKIP() << "only a GPU has a grid";
  constexpr int kTokens = 540'000;  // of 8 slots, where a tile has up to 64 F32 rows
  Random random(7);
  Case<Experts> call = MakeExperts(random, DType::kBF16, DType::kF32, {kTokens, 8, 16, 8, 8});
  const HostTensor whole = Get(call)["x"];
  KeepTokens(call.in, kTokens - 100, 100);
  EXPECT_TRUE(Matches(call));
  EXPECT_TRUE(Get(call)["x"] == whole.Rows(kTokens - 100, 100));
}

// Only the last expert's weights are written, so the CPU touches few pages.
TEST_P(ExpertsTest, LargeStacksReachTheirLastExpert) {
  constexpr int kExperts = 4096;
  constexpr size_t kBytes = size_t{13} << 30;
  const bool on_cpu = GetParam() == DeviceKind::kCpu;
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  const std::shared_ptr<void> mapping(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, kFlags, -1, 0),
                                      [](void* start) { munmap(start, kBytes); });
  ASSERT_NE(mapping.get(), MAP_FAILED);
  Random random(8);
  for (const DType format : {DType::kBF16, DType::kF8E4M3, DType::kU8}) {
    Case<Experts> call = MakeExperts(random, format, DType::kBF16, {2, 1, 1, 1056, 512});
    HostTensor want = Get(call)["x"];
    char* next = on_cpu ? static_cast<char*>(mapping.get()) : device().Arena(kBytes);
    if (next == nullptr) GTEST_SKIP() << "the device has less than 13 GiB free";
    const auto take = [&](int64_t bytes) {
      return std::exchange(next, next + RoundUp(bytes, 256));
    };
    call.in["ids"] = HostTensor::Filled(DType::kI32, {2, 1}, kExperts - 1);
    Experts::Inputs inputs = call.inputs();
    Experts::Inputs::Visit(inputs, [&](auto, Tensor& tensor, Role role) {
      if (!tensor) return;
      const Tensor host = tensor;
      if (Has(role, Role::kResident)) tensor.shape[0] = kExperts;
      tensor.data = take(tensor.bytes());
      char* last = tensor.as<char>() + tensor.bytes() - host.bytes();
      EXPECT_TRUE(Ok(device().Copy(last, host.data, host.bytes())));
    });
    const Experts::Outputs outputs{{take(want.view().bytes()), want.dtype(), want.shape()}};
    ASSERT_TRUE(Ok(device().Execute(Mode::kIndirect, [&](Context context) {
      context.workspace_bytes = *WorkspaceBytes<Experts>(call.options, inputs, outputs);
      context.workspace = next;
      return moed::Run<Experts>(call.options, inputs, outputs, context);
    })));
    HostTensor got(want.dtype(), want.shape());
    ASSERT_TRUE(Ok(device().Copy(got.bytes().data(), outputs.x.data, outputs.x.bytes())));
    EXPECT_TRUE(got == want) << NameOf(format);
  }
}

}  // namespace
}  // namespace moed::test
