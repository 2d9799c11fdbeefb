// Options and single values, between the API and the library.
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "google/protobuf/text_format.h"
#include "moed/kernels/kernels.h"
#include "moed/server/rpc/options.h"
#include "moed/server/rpc/values.h"
#include "moed/tests/reference/numbers.h"
#include "moed/v1/moe.pb.h"

namespace moed::server {
namespace {

using google::protobuf::Descriptor;

template <class Op, class Request>
typename Op::Options OptionsOf(const std::string& text) {
  Request request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  typename Op::Options options;
  const auto fields = MatchOptions<typename Op::Options>(*Request::descriptor());
  EXPECT_TRUE(fields.ok() && ReadOptions(*fields, request, options).ok()) << text;
  return options;
}

Dispatch::Options DispatchOptions(const std::string& text) {
  return OptionsOf<Dispatch, v1::DispatchRequest>(text);
}

template <class Options>
using Settings = std::vector<std::pair<std::string, Options>>;

// Each setting alone must give its options, and together they must name every field and enum value.
template <class Options>
void ExpectSettings(const Descriptor& message, const Settings<Options>& settings, auto read) {
  EXPECT_TRUE(read("") == Options{});
  std::set<std::string> words;
  for (const auto& [text, expected] : settings) {
    EXPECT_TRUE(read(text) == expected) << text;
    words.insert({text.substr(0, text.find(':')), text.substr(text.find(' ') + 1)});
  }
  for (int i = 0; i < message.field_count(); ++i) {
    EXPECT_TRUE(words.contains(std::string(message.field(i)->name()))) << message.field(i)->name();
    const auto* values = message.field(i)->enum_type();
    for (int j = 1; values != nullptr && j < values->value_count(); ++j) {
      EXPECT_TRUE(words.contains(std::string(values->value(j)->name())))
          << values->value(j)->name();
    }
  }
}

TEST(Options, EveryRouterFieldArrives) {
  const Settings<RouterOptions> settings = {
      {"top_k: 3", {.top_k = 3}},
      {"score: SCORE_SOFTMAX", {.score = Score::kSoftmax}},
      {"score: SCORE_SIGMOID", {.score = Score::kSigmoid}},
      {"score: SCORE_SQRT_SOFTPLUS", {.score = Score::kSqrtSoftplus}},
      {"score: SCORE_SPARSE_MIXER", {.score = Score::kSparseMixer}},
      {"groups: 3", {.groups = 3}},
      {"top_groups: 3", {.top_groups = 3}},
      {"group_terms: 0", {.group_terms = 0}},
      {"renormalize: true", {.renormalize = true}},
      {"scale: 0", {.scale = 0}},
      {"norm_order: 2.5", {.norm_order = 2.5}},
      {"norm_epsilon: 0.5", {.norm_epsilon = 0.5}},
      {"soft_cap: 0.5", {.soft_cap = 0.5}},
      {"jitter: 0.5", {.jitter = 0.5}},
      {"shared_experts: 3", {.shared_experts = 3}},
      {"shared_weight: 0.5", {.shared_weight = 0.5}},
      {"shared_logits: true", {.shared_logits = true}},
      {"zero_experts: 3", {.zero_experts = 3}},
      {"replica_rotation: 3", {.replica_rotation = 3}}};
  ExpectSettings(*v1::Router::descriptor(), settings, [](const std::string& text) {
    return DispatchOptions("router {" + text + "}").router;
  });
}

TEST(Options, EveryLayoutFieldArrives) {
  const Settings<LayoutOptions> settings = {{"num_experts: 3", {.num_experts = 3}},
                                            {"first_expert: 3", {.first_expert = 3}},
                                            {"local_experts: 3", {.local_experts = 3}},
                                            {"expert_stride: 3", {.expert_stride = 3}},
                                            {"align: 3", {.align = 3}},
                                            {"rows: 0", {.rows = 0}},
                                            {"truncate: true", {.truncate = true}},
                                            {"expert_capacity: 0", {.expert_capacity = 0}},
                                            {"drop: DROP_LAST", {.drop = Drop::kLast}},
                                            {"drop: DROP_LIGHTEST", {.drop = Drop::kLightest}},
                                            {"pad_to_capacity: true", {.pad_to_capacity = true}},
                                            {"merge_duplicates: true", {.merge_duplicates = true}},
                                            {"ranks: 3", {.ranks = 3}}};
  ExpectSettings(*v1::Layout::descriptor(), settings, [](const std::string& text) {
    return OptionsOf<Plan, v1::PlanRequest>("layout {" + text + "}").layout;
  });
}

TEST(Options, EveryQuantizationFieldArrives) {
  const Settings<QuantizationOptions> settings = {
      {"format: FORMAT_FP8_E4M3", {.format = Format::kFp8E4M3}},
      {"format: FORMAT_FP8_E5M2", {.format = Format::kFp8E5M2}},
      {"format: FORMAT_INT8", {.format = Format::kInt8}},
      {"format: FORMAT_MXFP8", {.format = Format::kMxfp8}},
      {"format: FORMAT_MXFP4", {.format = Format::kMxfp4}},
      {"format: FORMAT_NVFP4", {.format = Format::kNvfp4}},
      {"hadamard: 32", {.hadamard = 32}},
      {"hadamard_in_f32: true", {.hadamard_in_f32 = true}},
      {"scaling: SCALING_PER_GROUP", {.scaling = Scaling::kPerGroup}},
      {"scaling: SCALING_PER_ROW", {.scaling = Scaling::kPerRow}},
      {"scaling: SCALING_STATIC", {.scaling = Scaling::kStatic}},
      {"scaling: SCALING_PER_EXPERT", {.scaling = Scaling::kPerExpert}},
      {"group_size: 3", {.group_size = 3}},
      {"min_magnitude: 0.5", {.min_magnitude = 0.5}},
      {"rows_per_expert: 8", {.rows_per_expert = 8}},
      {"power_of_two: true", {.power_of_two = true}},
      {"scale_layout: SCALE_LAYOUT_ROW_MAJOR", {.scale_layout = ScaleLayout::kRowMajor}},
      {"scale_layout: SCALE_LAYOUT_TRANSPOSED", {.scale_layout = ScaleLayout::kTransposed}},
      {"scale_layout: SCALE_LAYOUT_TRANSPOSED_UE8M0",
       {.scale_layout = ScaleLayout::kTransposedUe8m0}},
      {"scale_layout: SCALE_LAYOUT_SWIZZLED", {.scale_layout = ScaleLayout::kSwizzled}},
      {"limit: 7", {.limit = 7}},
      {"alpha: 0", {.alpha = 0}},
      {"interleaved: true", {.interleaved = true}},
      {"activation: ACTIVATION_SWIGLU_OAI", {.activation = Activation::kSwigluOai}},
      {"activation: ACTIVATION_CAPPED_SILU", {.activation = Activation::kCappedSilu}},
      {"activation: ACTIVATION_GELU", {.activation = Activation::kGelu}},
      {"activation: ACTIVATION_GELU_TANH", {.activation = Activation::kGeluTanh}},
      {"activation: ACTIVATION_RELU_SQUARED", {.activation = Activation::kReluSquared}},
      {"activation: ACTIVATION_NONE", {.activation = Activation::kNone}},
      {"activation: ACTIVATION_SILU_MUL", {.activation = Activation::kSiluMul}}};
  ExpectSettings(*v1::Quantization::descriptor(), settings, [](const std::string& text) {
    return OptionsOf<Quantize, v1::QuantizeRequest>("quantization {" + text + "}").quantization;
  });
}

TEST(Options, EachRequestsOwnFieldsArrive) {
  const std::string routing = " router { top_k: 2 } layout { align: 4 } ids_dtype: DTYPE_I64";
  const Route::Options route{{.top_k = 2}, LayoutOptions{.align = 4}, DType::kI64};
  const std::string weighing = " weigh_input: true quantization { hadamard: 32 }";
  const RowOptions rows{.weigh_input = true, .quantization = QuantizationOptions{.hadamard = 32}};
  EXPECT_TRUE(DispatchOptions("") == Dispatch::Options{});
  EXPECT_TRUE((DispatchOptions(routing + weighing) == Dispatch::Options{route, rows}));
  EXPECT_TRUE((OptionsOf<Route, v1::RouteRequest>(routing) == route));
  EXPECT_TRUE((OptionsOf<Permute, v1::PermuteRequest>("layout { align: 4 }" + weighing) ==
               Permute::Options{rows, {.align = 4}}));
  EXPECT_TRUE(DispatchOptions("transpose_scales: true").transpose_scales);
  EXPECT_EQ((OptionsOf<Unpermute, v1::UnpermuteRequest>("x_dtype: DTYPE_F32").x_dtype),
            DType::kF32);
}

// A field that no option reads would be ignored in silence.
void ExpectEveryFieldIsRead(const Descriptor& message, const std::vector<OptionField>& options) {
  const std::set<std::string> others = {"want",  "into",        "timed",  "load_counter",
                                        "layer", "fingerprint", "holding"};
  for (int i = 0; i < message.field_count(); ++i) {
    const auto* field = message.field(i);
    if (field->message_type() == v1::Tensor::descriptor() ||
        others.contains(std::string(field->name())))
      continue;
    const auto found = std::ranges::find(options, field, &OptionField::field);
    ASSERT_NE(found, options.end()) << field->full_name();
    if (field->message_type() != nullptr)
      ExpectEveryFieldIsRead(*field->message_type(), found->members);
  }
}

template <class Op>
void ExpectEveryFieldIsRead(const Descriptor& request) {
  const auto options = MatchOptions<typename Op::Options>(request);
  ASSERT_TRUE(options.ok()) << options.status();
  ExpectEveryFieldIsRead(request, *options);
}

TEST(Options, EveryOpListsAllThatItsRequestHas) {
#define MOED_CHECK(Op, ...) ExpectEveryFieldIsRead<Op>(*v1::Op##Request::descriptor());
  MOED_FOR_EACH_SERVED_OP(MOED_CHECK)
#undef MOED_CHECK
}

template <class T, T kDefault = T{}>
struct OneOption {
  static inline const char* name = nullptr;
  T value = kDefault;

  static void Visit(auto& self, auto&& visit) { visit(name, self.value); }
};

template <class Options>
std::string MismatchWithRouter(const char* name) {
  Options::name = name;
  return std::string(MatchOptions<Options>(*v1::Router::descriptor()).status().message());
}

TEST(Options, AFieldThatCannotCarryItsOptionIsFoundAtStartUp) {
  EXPECT_EQ(MismatchWithRouter<OneOption<int>>("top_k"), "");
  EXPECT_TRUE(MismatchWithRouter<OneOption<int>>("top_p").ends_with("top_p is missing"));
  EXPECT_TRUE(MismatchWithRouter<OneOption<bool>>("top_k").ends_with("has another type"));
  EXPECT_TRUE((MismatchWithRouter<OneOption<int, 1>>("top_k").ends_with("must be optional")));
  EXPECT_TRUE(MismatchWithRouter<OneOption<Drop>>("score").ends_with("2 values after UNSPECIFIED"));
  EXPECT_TRUE(MismatchWithRouter<OneOption<Scaling>>("score").ends_with("ends in _per_group"));
}

TEST(Values, DtypesHaveTheSameNumbersAndNamesOnBothSides) {
  for (const DTypeInfo& info : kOpDTypes) {
    EXPECT_EQ(&InfoOf(info.dtype), &info);
    EXPECT_EQ(v1::Dtype_Name(static_cast<v1::Dtype>(info.dtype)),
              "DTYPE_" + std::string(info.name));
  }
}

// The bits, or -1 when the value does not fit.
int64_t Stored(double value, DType dtype) {
  int64_t bits = 0;
  return StoreValue(value, dtype, reinterpret_cast<char*>(&bits)) ? bits : -1;
}

TEST(Values, SmallFloatsAgreeWithTheReferenceOnEveryPatternAndTie) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF8E4M3, DType::kF8E5M2}) {
    for (int64_t bits = 0; bits < 1 << (8 * SizeOf(dtype)); ++bits) {
      const double value = reference::Decode(dtype, bits);
      const double loaded = LoadValue(dtype, reinterpret_cast<const char*>(&bits));
      ASSERT_TRUE(std::isnan(value) ? std::isnan(loaded) : loaded == value) << bits;
      if (std::isnan(value)) continue;
      ASSERT_EQ(Stored(value, dtype), bits) << value;
      const double tie = (value + reference::Decode(dtype, bits + 1)) / 2;
      if (std::isfinite(tie)) {
        ASSERT_EQ(Stored(tie, dtype), bits + bits % 2) << tie;
      }
    }
    EXPECT_TRUE(std::isnan(reference::Decode(dtype, Stored(NAN, dtype))));
  }
}

TEST(Values, ThoseThatDoNotFitAreRefused) {
  const std::vector<std::tuple<DType, double, double>> fits_and_not = {
      {DType::kF16, 65519, 65520},
      {DType::kF8E4M3, 464, 465},
      {DType::kF8E4M3, NAN, INFINITY},
      {DType::kBF16, 3e38, 3.4e38},
      {DType::kBool, 1, 2},
      {DType::kBool, 0, -1},
      {DType::kI8, -128, 128},
      {DType::kU8, 255, 256},
      {DType::kI16, 32767, -32769},
      {DType::kI32, -0x1p31, 0x1p31},
      {DType::kI32, 1, NAN},
      {DType::kI32, 2, 2.5},
      {DType::kI64, -0x1p63, 0x1p63},
      {DType::kF32, INFINITY, 1e39},
      {DType::kF8E8M0, 0x1p-127, 0x1p-128},
      {DType::kF8E8M0, NAN, 3}};
  for (const auto& [dtype, fits, does_not] : fits_and_not) {
    EXPECT_NE(Stored(fits, dtype), -1) << NameOf(dtype) << " " << fits;
    EXPECT_EQ(Stored(does_not, dtype), -1) << NameOf(dtype) << " " << does_not;
  }
}

}  // namespace
}  // namespace moed::server
