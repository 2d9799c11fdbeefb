// Says which CUDA kernel each kind of call takes. The calls reach every variant of the kernels, and
// each call is compared with the reference, so a new variant needs a line here.
#include <algorithm>

#include "moed/tests/kernels/harness/expert_cases.h"
#include "moed/tests/kernels/harness/fixture.h"
#include "moed/tests/kernels/harness/launches.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(PathsTest);

struct Path {
  std::string kernel;
  std::function<std::vector<std::string>()> launches;
  std::function<absl::Status(Device&)> verify;
};

struct FloatType {
  DType dtype;
  const char* name;
};
constexpr FloatType kFloatTypes[] = {
    {DType::kF32, "float"}, {DType::kBF16, "__nv_bfloat16"}, {DType::kF16, "__half"}};

// How many rows a warp handles for each token: one, up to eight, or any number.
constexpr char kOneRow[] = "(Fan)0";
constexpr char kFewRows[] = "(Fan)1";
constexpr char kManyRows[] = "(Fan)2";

class Paths {
 public:
  static const std::vector<Path>& All() {
    static const auto& paths = *new Paths();
    return paths.all_;
  }

 private:
  Paths() {
    AddCommonRouters();
    AddOtherRouters();
    AddPlans();
    AddCopies();
    for (const FloatType& type : kFloatTypes) {
      AddWeighedCopies(type);
      AddSums(type);
      AddQuantization(type);
      AddBlockFormats(type);
    }
  }

  template <class Op, class... Parts>
  void Takes(const Case<Op>& call, const Parts&... kernel) {
    all_.push_back(
        {absl::StrCat(kernel...), [call] { return LaunchRecorder::KernelsOf(call); },
         [call](Device& device) { return Verify(device, call, {.wanted = Wanted::kDefault}); }});
  }

  Case<Route> Routing(int experts, const RouterOptions& router, DType dtype = DType::kF32) {
    return ModelRoute(random_, {"", experts, 0, router.score == Score::kSigmoid, router}, 5, dtype);
  }

  Case<Plan> Planning(int slots, DType dtype, const LayoutOptions& layout = {.num_experts = 64}) {
    return {{layout}, {{"ids", random_.Ids(dtype, slots, 1, layout.num_experts, Load::kEven)}}};
  }

  Case<Permute> Permuting(DType dtype, int tokens, int top_k, int width,
                          const RowOptions& rows = {}) {
    return {{rows, {.num_experts = 64}},
            {{"x", random_.Normal(dtype, {tokens, width})},
             {"ids", random_.Ids(DType::kI32, tokens, top_k, 64, Load::kEven)},
             {"weights", random_.Uniform(DType::kF32, {tokens, top_k}, 0, 1)}}};
  }

  Case<Unpermute> Summing(DType dtype, int top_k, int width, DType weights = DType::kF32) {
    constexpr int kTokens = 3;
    const int rows = kTokens * top_k;
    return {{},
            {{"y", random_.Normal(dtype, {rows, width})},
             {"slot_rows", HostTensor::Of(DType::kI32, {kTokens, top_k},
                                          random_.Permutation(DType::kI32, rows).Values())},
             {"weights", random_.Uniform(weights, {kTokens, top_k}, 0, 1)}}};
  }

  Case<Quantize> Quantizing(DType dtype, int width, const QuantizationOptions& options) {
    return {{options}, {{"x", random_.Normal(dtype, {4, width})}}};
  }

  // Eight renormalized choices, with the experts and groups of a well-known model.
  void AddCommonRouters() {
    struct Common {
      Score score;
      int experts;
      int groups;
    };
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      for (const auto [score, experts, groups] :
           {Common{Score::kSigmoid, 256, 8}, Common{Score::kSigmoid, 128, 1},
            Common{Score::kSigmoid, 256, 1}, Common{Score::kSigmoid, 384, 1},
            Common{Score::kSoftmax, 128, 1}, Common{Score::kSoftmax, 256, 1}}) {
        const RouterOptions router = {.top_k = 8,
                                      .score = score,
                                      .groups = groups,
                                      .top_groups = groups / 2,
                                      .renormalize = true};
        Takes(Routing(experts, router, dtype), "SelectInRegistersKernel<", experts / 32,
              ", 8, CommonRouter<(DType)", static_cast<int>(dtype), ", (Score)",
              static_cast<int>(score), ", ", experts, ", ", groups, ">>");
      }
    }
  }

  // The first number in a kernel's name is how many experts each of the 32 lanes holds. The second
  // is 8 for up to eight choices, and 0 for more.
  void AddOtherRouters() {
    const auto add = [&](const RouterOptions& router, std::initializer_list<int> sizes,
                         const std::string& preset) {
      for (const int per_lane : sizes) {
        Takes(Routing(32 * per_lane, router), "SelectInRegistersKernel<", per_lane, ", ",
              router.top_k <= 8 ? 8 : 0, ", ", preset, ">");
      }
    };
    for (const Score score : {Score::kSoftmax, Score::kSigmoid}) {
      const std::string plain = absl::StrCat("PlainRouter<(Score)", static_cast<int>(score), ">");
      add({.top_k = 4, .score = score}, {1, 2, 4, 5, 8, 12, 16, 24}, plain);
      add({.top_k = 9, .score = score}, {4, 8, 12, 16, 24}, plain);
    }
    add({.top_k = 8, .soft_cap = 30}, {4, 8, 12, 32}, "AnyCall");
    add({.top_k = 32, .soft_cap = 30}, {4, 12, 24, 32}, "AnyCall");
    Takes(Routing(769, {.top_k = 4}), "SelectInRegistersKernel<32, 8, AnyCall>");
    Takes(Routing(1025, {.top_k = 4}), "SelectInMemoryKernel");
    Takes(Routing(64, {.top_k = 33}), "SelectInMemoryKernel");
  }

  // A quick plan is made by one block, by blocks that each count all ids, or after a count.
  void AddPlans() {
    for (const DType dtype : {DType::kI32, DType::kI64}) {
      const char* preset = dtype == DType::kI32 ? "DefaultOutputs>" : "AnyCall>";
      Takes(Planning(128, dtype), "QuickPlanKernel<(Counts)0, ", preset);
      Takes(Planning(129, dtype), "QuickPlanKernel<(Counts)1, ", preset);
      Takes(Planning(16384, dtype), "QuickPlanKernel<(Counts)1, ", preset);
      Takes(Planning(16385, dtype), "QuickPlanKernel<(Counts)2, ", preset);
      Takes(Planning(16385, dtype), "CountPartsKernel<", preset);

      const char* plain = dtype == DType::kI32 ? "<true>" : "<false>";
      Takes(Planning(128, dtype, {.num_experts = 1025}), "PlanKernel", plain);
      Takes(Planning(128, dtype, {.num_experts = 64, .expert_capacity = 2}), "PlanKernel", plain);
      Takes(Planning(16385, dtype, {.num_experts = 1025}), "CountKernel", plain);
    }
  }

  void AddCopies() {
    const auto add = [&](int tokens, int top_k, int width, const char* segment, bool few_rows) {
      Takes(Permuting(DType::kBF16, tokens, top_k, width), "ScatterKernel<", segment, ", ",
            few_rows ? kFewRows : kManyRows, few_rows ? ", RowsAlone>" : ", AnyCall>");
    };
    add(3, 8, 64, "AlignedSegment<1>", true);
    add(3, 9, 64, "AlignedSegment<1>", false);
    add(3, 8, 63, "ShiftedSegment", false);
    // From 2 MiB of tokens on, a warp takes a longer segment if it writes each one only once.
    add(255, 1, 4096, "AlignedSegment<1>", true);
    add(256, 1, 4096, "AlignedSegment<4>", true);
    Case<Permute> mostly_remote = Permuting(DType::kBF16, 256, 9, 4096);
    mostly_remote.options.layout.local_experts = 1;
    mostly_remote.options.layout.rows = 256;
    Takes(mostly_remote, "ScatterKernel<AlignedSegment<4>, ", kManyRows, ", AnyCall>");
  }

  // `true` in these kernels' names is for rows that are a multiple of 16 bytes long.
  void AddWeighedCopies(const FloatType& type) {
    for (const int width : {64, 63}) {
      const char* aligned = width == 64 ? ", true>" : ", false>";
      Takes(Permuting(type.dtype, 3, 2, width, {.weigh_input = true}),
            "ScatterKernel<WeighedSegment<", type.name, aligned, ", ", kManyRows, ", AnyCall>");
      Case<UnpermuteGradient> gradient{{}, Summing(type.dtype, 2, width).in};
      gradient.in["grad_x"] = random_.Normal(type.dtype, {3, width});
      Takes(gradient, "DotKernel<", type.name, aligned);
    }
  }

  // The numbers are the rows that a warp loads at once, and the pieces that it takes of each.
  void AddSums(const FloatType& type) {
    const auto add = [&](const Case<Unpermute>& call, const char* loads, bool weighted_sum) {
      Takes(call, "CombineKernel<", type.name, ", ", loads, ", ",
            weighted_sum ? kFewRows : kManyRows, weighted_sum ? ", WeightedSum>" : ", AnyCall>");
    };
    add(Summing(type.dtype, 2, 64), "true, 2, 2", true);
    add(Summing(type.dtype, 2, 64, /*weights=*/DType::kBF16), "true, 2, 2", false);
    add(Summing(type.dtype, 3, 64), "true, 8, 1", true);
    add(Summing(type.dtype, 8, 64), "true, 8, 1", true);
    add(Summing(type.dtype, 9, 64), "true, 8, 1", false);
    add(Summing(type.dtype, 8, 63), "false, 4, 1", false);
  }

  // Only E4M3 from 16-bit values has kernels of its own.
  void AddQuantization(const FloatType& type) {
    const DType dtype = type.dtype;
    const auto add = [&](const auto& call, const char* fan, const std::string& preset) {
      const bool general = dtype == DType::kF32;
      Takes(call, "QuantizeKernel<", type.name, ", ", general && fan != kOneRow ? kManyRows : fan,
            ", ", general ? "AnyCall" : preset, ">");
    };
    enum Scales : uint8_t { kGiven, kOfGroups, kOfRows };
    const auto pass = [](Scales scales, bool permutes, bool unaligned, bool activates = false) {
      return absl::StrCat("CommonPass<(GroupScope)", int{scales}, permutes ? ", true" : ", false",
                          unaligned ? ", true" : ", false", ", (Activation)", activates, ">");
    };
    const auto unmasked = [](const std::string& preset) { return "Unmasked<" + preset + ">"; };

    add(Quantizing(dtype, 256, {.format = Format::kInt8}), kOneRow, "AnyCall");
    add(Quantizing(dtype, 256, {}), kOneRow, unmasked(pass(kOfGroups, false, false)));
    add(Quantizing(dtype, 250, {}), kOneRow, unmasked(pass(kOfGroups, false, true)));
    add(Quantizing(dtype, 256, {.activation = Activation::kSiluMul}), kOneRow,
        pass(kOfGroups, false, false, /*activates=*/true));
    add(Quantizing(dtype, 256, {.activation = Activation::kGelu}), kOneRow, "ActivatedPass");
    add(Quantizing(dtype, 1024, {.scaling = Scaling::kPerRow}), kOneRow,
        pass(kOfRows, false, false));

    Case<Quantize> given = Quantizing(dtype, 256, {.scaling = Scaling::kStatic});
    given.in["scales"] = F32({1}, {0.5});
    add(given, kOneRow, unmasked(pass(kGiven, false, false)));
    // Above 4096 slots, one warp writes all of a token's rows.
    given = {{{.scaling = Scaling::kPerExpert}},
             {{"x", random_.Normal(dtype, {1025, 16})},
              {"ids", random_.Ids(DType::kI32, 1025, 4, 4, Load::kEven)},
              {"scales", F32({4}, {0.5, 1, 2, 3})}}};
    add(given, kManyRows, unmasked(pass(kGiven, false, false)));

    const RowOptions fp8 = {.quantization = QuantizationOptions()};
    const RowOptions masked = {.quantization = QuantizationOptions{
                                   .scale_layout = ScaleLayout::kTransposed, .rows_per_expert = 4}};
    add(Permuting(dtype, 3, 8, 256, fp8), kFewRows, unmasked(pass(kOfGroups, true, false)));
    Case<Permute> to_capacity = Permuting(dtype, 3, 8, 256, masked);
    to_capacity.options.layout = {.num_experts = 64, .expert_capacity = 4, .pad_to_capacity = true};
    add(to_capacity, kFewRows, pass(kOfGroups, true, false));
    add(Permuting(dtype, 3, 8, 256, {.quantization = {{.format = Format::kInt8}}}), kManyRows,
        "AnyCall");
    add(Permuting(dtype, 3, 9, 256, fp8), kManyRows, pass(kOfGroups, true, false));
    add(Permuting(dtype, 3, 8, 250, fp8), kManyRows, pass(kOfGroups, true, true));

    if (dtype == DType::kF32) return;
    for (const Activation activation : {Activation::kNone, Activation::kSiluMul}) {
      Case<Quantize> counted = Quantizing(dtype, 256, {.activation = activation});
      counted.options.skip_padding = true;
      counted.in["counts"] = HostTensor::Of(DType::kI32, {2}, {2, 2});
      Takes(counted, "QuantizeCountedKernel<", type.name, ", ",
            pass(kOfGroups, false, false, activation != Activation::kNone), ">");
    }
  }

  void AddBlockFormats(const FloatType& type) {
    const DType dtype = type.dtype;
    const auto add = [&](const auto& call, const char* kernel, const std::string& preset) {
      const bool general = dtype == DType::kF32;
      Takes(call, general ? "BlockScatterKernel" : kernel, "<", type.name, ", ",
            general ? "AnyCall" : preset, ">");
    };
    for (const Format format : {Format::kMxfp8, Format::kMxfp4, Format::kNvfp4}) {
      const std::string named = absl::StrCat("<(Format)", static_cast<int>(format), ">");
      const QuantizationOptions rotated = {.format = format, .hadamard = 64};
      const QuantizationOptions activated = {.format = format, .activation = Activation::kGelu};
      add(Quantizing(dtype, 1600, rotated), "BlockQuantizeKernel", "PlainBlocks" + named);
      add(Quantizing(dtype, 1152, activated), "BlockQuantizeKernel", "ActivatedBlocks" + named);
      add(Permuting(dtype, 3, 8, 576, {.quantization = rotated}), "BlockScatterKernel",
          "MappedBlocks" + named);
      add(Permuting(dtype, 3, 8, 1152, {.quantization = activated}), "BlockScatterKernel",
          "AnyCall");
      Case<Quantize> counted = Quantizing(dtype, 1152, activated);
      counted.options.skip_padding = true;
      counted.in["counts"] = HostTensor::Of(DType::kI32, {2}, {2, 2});
      add(counted, "BlockQuantizeCountedKernel", "UnrotatedBlocks");
    }
    add(Quantizing(dtype, 1600, {.format = Format::kNvfp4, .scale_layout = ScaleLayout::kSwizzled}),
        "BlockQuantizeKernel", "SwizzledNvfp4Blocks");
  }

  Random random_{1};
  std::vector<Path> all_;
};

TEST(Paths, EachCallTakesItsKernel) {
  if (!BuiltWithCuda()) GTEST_SKIP() << "skipped: this build has no CUDA kernels";
  for (const Path& path : Paths::All()) {
    const std::vector<std::string> launched = path.launches();
    EXPECT_EQ(std::ranges::count(launched, path.kernel), 1)
        << path.kernel << " in " << testing::PrintToString(launched);
  }
}

TEST(Paths, EachVariantOfAKernelHasACall) {
  if (!BuiltWithCuda()) GTEST_SKIP() << "skipped: this build has no CUDA kernels";
  const auto family = [](const std::string& name) { return name.substr(0, name.find('<')); };
  std::set<std::string> families;
  std::set<std::string> taken;
  for (const Path& path : Paths::All()) {
    families.insert(family(path.kernel));
    taken.insert(path.kernel);
  }
  std::set<std::string> variants = AllKernels();
  std::erase_if(variants,
                [&](const std::string& name) { return !families.contains(family(name)); });
  for (const std::string& variant : variants) EXPECT_TRUE(taken.contains(variant)) << variant;
  EXPECT_EQ(variants.size(), taken.size());
}

TEST_P(PathsTest, EachCallMatchesTheReference) {
  for (const Path& path : Paths::All()) EXPECT_TRUE(Ok(path.verify(device()))) << path.kernel;
}

// Their choice depends on the GPU. The numbers are a tile's most rows, and its slabs of weights.
TEST_P(PathsTest, ExpertsTakeEachOfHoppersKernels) {
  if (GetParam() != DeviceKind::kCuda || !HasHopperGpu()) GTEST_SKIP() << "skipped: no Hopper GPU";
  constexpr LayerSizes kFew = {16, 8, 64, 128, 128};
  constexpr LayerSizes kSome = {256, 8, 32, 128, 192};
  constexpr LayerSizes kMany = {512, 8, 32, 128, 256};
  Random random(2);
  std::set<std::string> untaken = AllKernels();
  const auto takes = [&](DType format, const LayerSizes& sizes, const std::string& shape,
                         const ExpertOptions& options = {}) {
    const Case<Experts> call = MakeExperts(random, format, DType::kBF16, sizes, options);
    const std::string kernel = "hopper::ProjectKernel<hopper::TileShape<" + shape + ">>";
    const std::vector<std::string> launched = LaunchRecorder::KernelsOf(call);
    EXPECT_GT(std::ranges::count(launched, kernel), 0) << testing::PrintToString(launched);
    untaken.erase(kernel);
    return call;
  };
  EXPECT_TRUE(Matches(takes(DType::kBF16, kFew, "Bf16Weights, 32, 1")));
  EXPECT_TRUE(Matches(takes(DType::kBF16, kSome, "Bf16Weights, 192, 1")));
  EXPECT_TRUE(Matches(takes(DType::kBF16, kMany, "Bf16Weights, 192, 2")));
  EXPECT_TRUE(Matches(
      takes(DType::kBF16, kFew, "hopper::TransposedBf16Weights, 192, 1", {.transposed = true})));
  EXPECT_TRUE(Matches(takes(DType::kF8E4M3, kFew, "Fp8Weights, 32, 1")));
  EXPECT_TRUE(Matches(takes(DType::kF8E4M3, kSome, "Fp8Weights, 128, 1")));
  // These have a tolerance of their own, which ExpertsTest checks.
  takes(DType::kF8E4M3, {300, 2, 32, 128, 256}, "hopper::Fp8WeightsAndInputs, 192, 1");
  takes(DType::kF8E4M3, kMany, "hopper::Fp8WeightsAndInputs, 128, 2");
  for (const std::string& name : untaken)
    EXPECT_FALSE(name.starts_with("hopper::ProjectKernel")) << name;
}

// The flag says whether the shape is wide, which only Hopper's is.
TEST_P(PathsTest, FourBitExpertsTakeEachDecoderInEachShape) {
  if (GetParam() != DeviceKind::kCuda || !HasHopperGpu()) GTEST_SKIP() << "skipped: no Hopper GPU";
  Random random(3);
  std::set<std::string> untaken = AllKernels();
  const auto takes = [&](DType format, DType dtype, const std::string& decoder) {
    for (const bool wide : {false, true}) {
      Case<Experts> call = MakeExperts(random, format, dtype, {wide ? 300 : 9, 2, 4, 128, 256});
      if (format == kInt4) MakeSymmetric(call.in);
      if (decoder == "Int4<1>") {
        call.in["down_zero_points"] =
            HostTensor::Filled(DType::kU8, call.in["down_scales"].shape(), 7);
      }
      const std::string kernel = "nibbles::ProjectKernel<nibbles::TileShape<nibbles::" + decoder +
                                 (wide ? ", true>>" : ", false>>");
      const std::vector<std::string> launched = LaunchRecorder::KernelsOf(call);
      EXPECT_GT(std::ranges::count(launched, kernel), 0) << testing::PrintToString(launched);
      EXPECT_TRUE(Matches(call)) << kernel;
      untaken.erase(kernel);
    }
  };
  takes(DType::kU8, DType::kBF16, "Mxfp4");
  takes(kNvfp4, DType::kBF16, "Nvfp4");
  takes(kInt4, DType::kBF16, "SymmetricInt4");
  takes(kInt4, DType::kBF16, "Int4<1>");
  takes(kInt4, DType::kF32, "Int4<2>");
  for (const std::string& name : untaken)
    EXPECT_FALSE(name.starts_with("nibbles::ProjectKernel")) << name;
}

}  // namespace
}  // namespace moed::test
