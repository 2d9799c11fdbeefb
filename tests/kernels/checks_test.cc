// Errors that the host finds before anything runs, so they are the same for every device.
#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

using enum DType;

testing::AssertionResult Names(const absl::Status& status, const std::string& field) {
  if (absl::IsInvalidArgument(status) && absl::StrCat(status.message()).starts_with(field + ": ")) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "want an error in " << field << ", got " << status;
}

// A valid call without memory, to be spoiled in one way at a time.
template <class Op>
struct Valid {
  typename Op::Options options;
  typename Op::Inputs in;

  absl::Status Check() const { return Op::Describe(options, in).status(); }
};

// Applies a change to a copy of `valid`, whose parts are there named `options` and `in`.
#define EXPECT_REFUSED(field, ...)                  \
  do {                                              \
    ASSERT_TRUE(Ok(valid.Check()));                 \
    auto spoiled = valid;                           \
    [[maybe_unused]] auto& [options, in] = spoiled; \
    __VA_ARGS__;                                    \
    EXPECT_TRUE(Names(spoiled.Check(), field));     \
  } while (false)

constexpr int64_t kTooManyTokens = int64_t{1} << 30;  // with two slots each

Valid<Route> ValidRoute() { return {{.router = {.top_k = 2}}, {.logits = {kBF16, {3, 8}}}}; }

Valid<Plan> ValidPlan() { return {{{.num_experts = 8}}, {.ids = {kI32, {3, 2}}}}; }

ExpertWeights ValidWeights(int64_t experts) {
  return {{.values = {kBF16, {experts, 320, 64}}}, {.values = {kBF16, {experts, 64, 160}}}};
}

TEST(ChecksTest, Experts) {
  const Valid<Experts> valid{{},
                             {{kBF16, {3, 64}}, {kI32, {3, 2}}, {kF32, {3, 2}}, ValidWeights(4)}};
  EXPECT_REFUSED("x", in.x.dtype = kF8E4M3);
  EXPECT_REFUSED("ids", in.ids.shape[0] = 4);
  EXPECT_REFUSED("weights", in.weights = {});
  EXPECT_REFUSED("x_dtype", options.x_dtype = kF16);
  EXPECT_REFUSED("activation", options.experts.activation = static_cast<ExpertActivation>(9));
  EXPECT_REFUSED("limit", options.experts.limit = -1);
  EXPECT_REFUSED("alpha", options.experts.alpha = NAN);
  EXPECT_REFUSED("first_expert", options.experts.first_expert = kMaxExperts - 3);
  EXPECT_REFUSED("interleaved", options.experts = {.activation = ExpertActivation::kReluSquared,
                                                   .interleaved = true});
  EXPECT_REFUSED("gate_up", options.experts.transposed = true);
  EXPECT_REFUSED("gate_up", in.experts.gate_up.values.shape[1] = 321);
  EXPECT_REFUSED("gate_up", in.experts.gate_up.values.dtype = kU8);
  EXPECT_REFUSED("down", options.experts.activation = ExpertActivation::kReluSquared);
  EXPECT_REFUSED("down", in.experts.down.values.shape[0] = 5);
  EXPECT_REFUSED("down_bias", in.experts.down.bias = {kF32, {4, 160}});
  EXPECT_REFUSED("down_scales", in.experts.down.scales = {kF32, {4, 1, 2}});
  EXPECT_REFUSED("down_scales", in.experts.down.values = {kU8, {4, 64, 5, 16}});
  EXPECT_REFUSED("gate_up_scales", in.experts.gate_up.values.dtype = kF8E4M3);
  EXPECT_REFUSED("gate_up_scales",
                 in.experts.gate_up = {{kF8E4M3, {4, 320, 64}}, {kF32, {4, 3, 1}}});
  EXPECT_REFUSED("down_row_scales", in.experts.down.row_scales = {kF32, {4, 160}});
  EXPECT_REFUSED("down_zero_points", in.experts.down.zero_points = {kU8, {4, 64, 5}});
  EXPECT_REFUSED("down", in.experts.down = {{kU8, {4, 64, 5, 16}}, {kF8E4M3, {4, 64, 5}}});
  const Tensor int4(kI32, {4, 64, 20});
  const Tensor scales(kF16, {4, 64, 5});
  EXPECT_REFUSED("down_scales", in.experts.down = {int4});
  EXPECT_REFUSED("down_scales", in.experts.down = {int4, {kF16, {4, 64, 2}}});
  EXPECT_REFUSED(
      "down_zero_points",
      in.experts.down = {.values = int4, .scales = scales, .zero_points = {kU8, {4, 64, 1}}});
  EXPECT_REFUSED("down_order", in.experts.down = {
                                   .values = int4, .scales = scales, .order = {kI32, {4, 2, 160}}});
}

TEST(ChecksTest, Forward) {
  const Valid<Forward> valid{
      {.layer = {.router = {.top_k = 2}}},
      {.x = {kBF16, {3, 64}},
       .layer = {.gate = {kBF16, {4, 64}}, .experts = ValidWeights(4), .shared = ValidWeights(1)}}};
  EXPECT_REFUSED("gate_up", in.x.shape[1] = 65);
  EXPECT_REFUSED("gate", in.layer.gate.shape[0] = 5);
  EXPECT_REFUSED("gate_bias", in.layer.gate_bias = {kF32, {5}});
  EXPECT_REFUSED("score_bias", in.layer.score_bias = {kF32, {1, 4}});
  EXPECT_REFUSED("ids", in.layer.gate = {});
  EXPECT_REFUSED("ids", in.weights = {kF32, {3, 2}});
  EXPECT_REFUSED("weights", in.ids = {kI32, {3, 2}});
  EXPECT_REFUSED("first_expert", options.layer.experts.first_expert = 4);
  EXPECT_REFUSED("router.top_k", options.layer.router.top_k = 5);
  EXPECT_REFUSED("router.shared_experts", options.layer.router.shared_experts = 1);
  EXPECT_REFUSED("router.zero_experts", options.layer.router.zero_experts = 1);
  EXPECT_REFUSED("shared_gate_up", in.layer.shared = ValidWeights(2));
  EXPECT_REFUSED("shared_gate_up", in.layer.shared.gate_up = {});
  EXPECT_REFUSED("shared_gate", in.layer.shared_gate = {kF32, {64}});
}

TEST(ChecksTest, RouterOptions) {
  const Valid<Route> valid = ValidRoute();
  EXPECT_REFUSED("router.top_k", options.router.top_k = 0);
  EXPECT_REFUSED("router.top_k", options.router.top_k = 9);
  EXPECT_REFUSED("router.top_k", options.router.top_k = 65, in.logits.shape[1] = 100);
  EXPECT_REFUSED("router.top_k", options.router.shared_experts = 63);
  EXPECT_REFUSED("router.top_k", options.router = {.top_k = 3, .groups = 4, .top_groups = 1});
  EXPECT_REFUSED("router.score", options.router.score = static_cast<Score>(9));
  EXPECT_REFUSED("router.groups", options.router.groups = -1);
  EXPECT_REFUSED("router.groups", options.router.groups = options.router.top_groups = 3);
  EXPECT_REFUSED(
      "router.groups",
      options.router = {.top_k = 2, .score = Score::kSparseMixer, .groups = 2, .top_groups = 1});
  EXPECT_REFUSED("router.top_groups", options.router.groups = 2);
  EXPECT_REFUSED("router.top_groups", options.router.groups = 2, options.router.top_groups = 3);
  EXPECT_REFUSED("router.group_terms", options.router.group_terms = 0);
  EXPECT_REFUSED("router.scale", options.router.scale = NAN);
  EXPECT_REFUSED("router.norm_order", options.router.norm_order = 0.5);
  EXPECT_REFUSED("router.norm_epsilon", options.router.norm_epsilon = -1);
  EXPECT_REFUSED("router.soft_cap", options.router.soft_cap = INFINITY);
  EXPECT_REFUSED("router.jitter", options.router.jitter = -1);
  EXPECT_REFUSED("router.shared_experts", options.router.shared_experts = -1);
  EXPECT_REFUSED("router.shared_weight", options.router.shared_weight = NAN);
  EXPECT_REFUSED("router.shared_logits", options.router.shared_logits = true);
  EXPECT_REFUSED("router.zero_experts", options.router.zero_experts = 8);
  EXPECT_REFUSED("router.replica_rotation", options.router.replica_rotation = -1);
  EXPECT_REFUSED("ids_dtype", options.ids_dtype = kF32);
}

TEST(ChecksTest, RouteInputs) {
  const Valid<Route> valid = ValidRoute();
  EXPECT_REFUSED("logits", in.logits = {});
  EXPECT_REFUSED("logits", in.logits.dtype = kI32);
  EXPECT_REFUSED("logits", in.logits.shape = {3, 8, 1});
  EXPECT_REFUSED("logits", in.logits.shape[0] = -1);
  EXPECT_REFUSED("logits", in.logits.shape[0] = kTooManyTokens);
  EXPECT_REFUSED("logits", in.logits.shape[1] = kMaxExperts + 1);
  EXPECT_REFUSED("bias", in.bias = {kF32, {8}}, options.router.score = Score::kSparseMixer);
  EXPECT_REFUSED("forced_ids", in.forced_ids = {kI32, {3, 3}});
  EXPECT_REFUSED("active_tokens", in.active_tokens = {kF32, {1}});
  EXPECT_REFUSED("expert_scales", in.expert_scales = {kF32, {9}});
  EXPECT_REFUSED("replicas", in.replicas = {kI32, {7, 2}});
  EXPECT_REFUSED("replicas", in.replicas = {kI32, {8, 0}});
  EXPECT_REFUSED("expert_map", in.expert_map = {kI32, {8}});
  EXPECT_REFUSED("layout.num_experts", options.layout = LayoutOptions{.num_experts = 7});
  EXPECT_REFUSED("layout.num_experts", options.layout.emplace(), in.replicas = {kI32, {8, 2}});
}

TEST(ChecksTest, AMessageHasTheValueAndWhatWasExpected) {
  Valid<Route> call = ValidRoute();
  call.in.bias = {kF32, {7}};
  EXPECT_EQ(call.Check().message(), "bias: has 7 values, but logits has 8 experts");
}

TEST(ChecksTest, LayoutOptions) {
  const Valid<Plan> valid = ValidPlan();
  EXPECT_REFUSED("layout.num_experts", options.layout.num_experts = 0);
  EXPECT_REFUSED("layout.num_experts", options.layout.num_experts = kMaxExperts + 1);
  EXPECT_REFUSED("layout.first_expert", options.layout.first_expert = 8);
  EXPECT_REFUSED("layout.expert_stride", options.layout.expert_stride = 0);
  EXPECT_REFUSED("layout.local_experts", options.layout.local_experts = 5,
                 options.layout.expert_stride = 2);
  EXPECT_REFUSED("layout.align", options.layout.align = 0);
  EXPECT_REFUSED("layout.align", options.layout.align = 1 << 30);
  EXPECT_REFUSED("layout.rows", options.layout.rows = -1);
  EXPECT_REFUSED("layout.rows", options.layout.rows = 6, options.layout.align = 4);
  EXPECT_REFUSED("layout.expert_capacity", options.layout.expert_capacity = -1);
  EXPECT_REFUSED("layout.expert_capacity",
                 options.layout = {
                     .num_experts = 8, .align = 4, .expert_capacity = 6, .pad_to_capacity = true});
  EXPECT_REFUSED("layout.pad_to_capacity", options.layout.pad_to_capacity = true);
  EXPECT_REFUSED("layout.drop", options.layout.drop = static_cast<Drop>(9));
  EXPECT_REFUSED("layout.ranks", options.layout.ranks = 9);
  EXPECT_REFUSED("layout.max_choices", options.layout.max_choices = -1);
}

TEST(ChecksTest, PlanInputs) {
  const Valid<Plan> valid = ValidPlan();
  EXPECT_REFUSED("ids", in.ids = {});
  EXPECT_REFUSED("ids", in.ids.dtype = kF32);
  EXPECT_REFUSED("ids", in.ids.shape[0] = kTooManyTokens);
  EXPECT_REFUSED("packed", in.packed = in.ids);
  EXPECT_REFUSED("packed", in = {.packed = {kI64, {3, 2}}});
  EXPECT_REFUSED("mask", in = {.mask = {kBool, {3, 7}}});
  EXPECT_REFUSED("layout.rows", in = {.mask = {kBool, {3, 8}}});
  EXPECT_REFUSED("weights", in.weights = {kF32, {3, 1}});
  EXPECT_REFUSED("weights", options.layout.expert_capacity = 1,
                 options.layout.drop = Drop::kLightest);
  EXPECT_REFUSED("expert_map", in.expert_map = {kI32, {8}});
  EXPECT_REFUSED("expert_map", in.expert_map = {kI32, {7}}, options.layout.local_experts = 2);
}

TEST(ChecksTest, Losses) {
  Valid<Route> valid = ValidRoute();
  valid.options.losses.emplace();
  EXPECT_REFUSED("losses.sequences", options.losses = {.sequences = 0});
  EXPECT_REFUSED("losses.sequences", options.losses = {.sequences = 2});
  EXPECT_REFUSED("padding_mask", in.padding_mask = {kI32, {3}});
  EXPECT_REFUSED("padding_mask", in.padding_mask = {kBool, {4}});
  EXPECT_REFUSED("total_counts", in.total_counts = {kI32, {3, 8}});
  EXPECT_REFUSED("total_counts", in.total_counts = {kI32, {1, 8}}, options.losses.reset());
}

TEST(ChecksTest, Permute) {
  const Valid<Permute> valid = {{{}, ValidPlan().options.layout},
                                {{{kBF16, {3, 4}}}, ValidPlan().in}};
  const Tensor slot_rows(kI32, {3, 2});
  EXPECT_REFUSED("x", in.x.shape[0] = 4);
  EXPECT_REFUSED("x", in.x.shape[1] = 0);
  EXPECT_REFUSED("x", in.x.dtype = kI8, options.weigh_input = true, in.weights = {kF32, {3, 2}});
  EXPECT_REFUSED("weights", options.weigh_input = true);
  EXPECT_REFUSED("x_scales", in.x_scales = {kBF16, {3, 1}});
  EXPECT_REFUSED("x_scales", in.x_scales = {kF32, {3, 1}}, options.quantization.emplace());
  EXPECT_REFUSED("scales", in.scales = {kF32, {1}});
  EXPECT_REFUSED("scales", in.scales = {kF32, {7}},
                 options.quantization.emplace().scaling = Scaling::kPerExpert);
  EXPECT_REFUSED("transpose_scales", options.transpose_scales = true);
  EXPECT_REFUSED("quantization.rows_per_expert", options.layout.align = 4,
                 options.quantization.emplace().rows_per_expert = 4,
                 options.quantization->scale_layout = ScaleLayout::kTransposed);
  EXPECT_REFUSED("quantization.scale_layout", in.x.shape[1] = 32, options.layout.align = 64,
                 options.quantization.emplace().format = Format::kMxfp8,
                 options.quantization->scale_layout = ScaleLayout::kSwizzled);
  EXPECT_REFUSED("scales", in.x.shape[1] = 32, in.scales = {kF32, {7}},
                 options.quantization.emplace().format = Format::kNvfp4);
  EXPECT_REFUSED("unused_rows", options.unused_rows = static_cast<UnusedRows>(9));
  EXPECT_REFUSED("slot_rows", in.row_tokens = {kI32, {6}});
  EXPECT_REFUSED("transpose_scales", options.transpose_scales = true, in.x_scales = {kU8, {3, 4}});
  EXPECT_REFUSED("layout", in.slot_rows = slot_rows, options.layout = {.align = 2, .rows = 6});
  EXPECT_REFUSED("layout", in.slot_rows = slot_rows,
                 options.layout = {.rows = 6, .expert_capacity = 1});
  EXPECT_REFUSED("expert_map", in.slot_rows = slot_rows, options.layout.rows = 6,
                 in.expert_map = {kI32, {8}});
  EXPECT_REFUSED("row_tokens", in.slot_rows = slot_rows);
  EXPECT_REFUSED("row_tokens", in.slot_rows = slot_rows, in.row_tokens = {kI32, {6}},
                 options.layout.rows = 7);
  EXPECT_REFUSED("num_rows", in.slot_rows = slot_rows, in.num_rows = {kI32, {2}},
                 options.layout.rows = 7);
}

TEST(ChecksTest, Quantize) {
  const Valid<Quantize> valid = {{}, {.x = {kF16, {3, 33}}}};
  EXPECT_REFUSED("x", in.x.dtype = kF8E4M3);
  EXPECT_REFUSED("quantization.format", options.quantization.format = static_cast<Format>(9));
  EXPECT_REFUSED("quantization.hadamard", options.quantization.hadamard = 3);
  EXPECT_REFUSED("quantization.hadamard", options.quantization.hadamard = 32);
  EXPECT_REFUSED("quantization.scaling", options.quantization.scaling = static_cast<Scaling>(9));
  EXPECT_REFUSED("quantization.group_size", options.quantization.group_size = 0);
  EXPECT_REFUSED("quantization.min_magnitude", options.quantization.min_magnitude = 0);
  EXPECT_REFUSED("quantization.scale_layout",
                 options.quantization.scale_layout = ScaleLayout::kTransposedUe8m0);
  EXPECT_REFUSED("quantization.activation", options.quantization.activation = Activation::kSiluMul);
  EXPECT_REFUSED("quantization.rows_per_expert", in.x.shape[0] = 12,
                 options.quantization.rows_per_expert = 4);
  for (const int run : {-4, 6, 8}) {
    EXPECT_REFUSED("quantization.rows_per_expert", in.x.shape[0] = 12,
                   options.quantization.rows_per_expert = run,
                   options.quantization.scale_layout = ScaleLayout::kTransposed);
  }
  EXPECT_REFUSED("counts", in.x.shape[0] = 12, in.counts = {kI32, {5}});
  EXPECT_REFUSED("counts", in.x.shape[0] = 12, in.counts = {kI32, {2}},
                 options.quantization.rows_per_expert = 4);
  EXPECT_REFUSED("scales", in.scales = {kF32, {1}});
  EXPECT_REFUSED("scales", options.quantization.scaling = Scaling::kStatic);
  EXPECT_REFUSED("ids", options.quantization.scaling = Scaling::kPerExpert,
                 in.scales = {kF32, {4}});
}

TEST(ChecksTest, BlockFormats) {
  const Valid<Quantize> valid = {{{.format = Format::kNvfp4}}, {.x = {kF16, {12, 2048}}}};
  EXPECT_REFUSED("quantization.format", in.x.shape[1] = 24);
  EXPECT_REFUSED("quantization.group_size", options.quantization.group_size = 32);
  EXPECT_REFUSED("quantization.scaling", options.quantization.scaling = Scaling::kPerRow);
  EXPECT_REFUSED("quantization.min_magnitude", options.quantization.min_magnitude = 1);
  EXPECT_REFUSED("quantization.power_of_two", options.quantization.power_of_two = true);
  EXPECT_REFUSED("quantization.scale_layout",
                 options.quantization.scale_layout = ScaleLayout::kTransposed);
  EXPECT_REFUSED("quantization.scale_layout",
                 options.quantization = {.scale_layout = ScaleLayout::kSwizzled});
  EXPECT_REFUSED("quantization.scale_layout", in.counts = {kI32, {2}},
                 options.quantization.scale_layout = ScaleLayout::kSwizzled);
  EXPECT_REFUSED("scales", in.scales = {kF32, {1}}, options.quantization.format = Format::kMxfp4);
  EXPECT_REFUSED("scales", in.scales = {kI32, {1}});
  EXPECT_REFUSED("ids", in.scales = {kF32, {4}});
  for (const int size : {8, 48, 1024}) {
    EXPECT_REFUSED("quantization.hadamard", options.quantization.hadamard = size);
  }
  EXPECT_REFUSED("quantization.limit", options.quantization.limit = 7);
  EXPECT_REFUSED("quantization.alpha", options.quantization.alpha = NAN);
  EXPECT_REFUSED("quantization.interleaved", options.quantization.interleaved = true);
}

TEST(ChecksTest, Unpermute) {
  const Valid<Unpermute> valid = {{}, {.y = {kBF16, {6, 4}}, .slot_rows = {kI32, {3, 2}}}};
  EXPECT_REFUSED("y", in.y.dtype = kI8);
  EXPECT_REFUSED("slot_rows", in.slot_rows.shape = {6});
  EXPECT_REFUSED("weights", in.weights = {kF32, {2, 3}});
  EXPECT_REFUSED("residual", in.residual = {kF32, {3, 5}});
  EXPECT_REFUSED("residual_weights", in.residual = {kF32, {3, 4}},
                 in.residual_weights = {kF32, {4}});
  EXPECT_REFUSED("residual", in.residual_weights = {kF32, {3}});
  EXPECT_REFUSED("x_dtype", options.x_dtype = kF16);
}

TEST(ChecksTest, Dispatch) {
  const Valid<Dispatch> valid = {{ValidRoute().options, {}}, {ValidRoute().in, {{kBF16, {3, 4}}}}};
  EXPECT_REFUSED("x", in.x.shape[0] = 2);
  EXPECT_REFUSED("router.top_k", options.router.top_k = 0);
  EXPECT_REFUSED("layout.align", options.layout.emplace().align = 0);
  EXPECT_REFUSED("quantization.hadamard", options.quantization.emplace().hadamard = 32);
}

TEST(ChecksTest, SortChunks) {
  const Valid<SortChunks> valid = {{}, {{kF64, {3, 4}}, {kI32, {2}}, {kI64, {2}}}};
  EXPECT_REFUSED("x", in.x = {});
  EXPECT_REFUSED("sizes", in.sizes.shape[0] = kMaxChunks + 1);
  EXPECT_REFUSED("order", in.order.shape[0] = 3);
  EXPECT_REFUSED("weights", in.weights = {kF32, {2}});
}

TEST(ChecksTest, RouteGradient) {
  const Valid<RouteGradient> valid = {{{.top_k = 2}},
                                      {{kF32, {3, 8}}, {}, {kI32, {3, 2}}, {kF32, {3, 2}}}};
  EXPECT_REFUSED("ids", options.router.shared_experts = 1);
  EXPECT_REFUSED("grad_weights", in.grad_weights.shape[0] = 4);
}

TEST(ChecksTest, PermuteGradient) {
  const Valid<PermuteGradient> valid = {{},
                                        {.grad_y = {kF32, {6, 4}}, .slot_rows = {kI32, {3, 2}}}};
  EXPECT_REFUSED("grad_row_weights", in.grad_row_weights = {kF32, {5}});
  EXPECT_REFUSED("x", options.weigh_input = true, in.x = {kBF16, {3, 4}});
  EXPECT_REFUSED("weights", options.weigh_input = true, in.x = {kF32, {3, 4}});
}

TEST(ChecksTest, UnpermuteGradient) {
  const Valid<UnpermuteGradient> valid = {{}, {{{kF32, {6, 4}}, {kI32, {3, 2}}}, {kF32, {3, 4}}}};
  EXPECT_REFUSED("grad_x", in.grad_x.dtype = kBF16);
  EXPECT_REFUSED("residual", in.residual = {kBF16, {3, 4}});
  EXPECT_REFUSED("row_tokens", in.row_tokens = {kI32, {5}});
}

TEST(ChecksTest, KeepsTheDefaultOutputsOrThoseWanted) {
  const Valid<Plan> call = ValidPlan();
  const auto kept = [&](const std::vector<std::string_view>& want) {
    Plan::Outputs outputs = *Plan::Describe(call.options, call.in);
    std::string names(KeepOutputs(outputs, want).message());
    if (!names.empty()) return names;
    Plan::Outputs::Visit(outputs, [&](const char* name, const Tensor& tensor, Role) {
      if (tensor) names.append(name).append(" ");
    });
    return names;
  };
  EXPECT_EQ(kept({}), "counts offsets num_rows num_dropped slot_rows row_tokens row_experts ");
  EXPECT_EQ(kept({"ends", "counts"}), "counts ends ");
  EXPECT_TRUE(kept({"rank_counts"}).starts_with("want: \"rank_counts\""));
}

TEST(ChecksTest, RunChecksPointersOutputsAndTheWorkspace) {
  alignas(kWorkspaceAlignment) int32_t memory[2048] = {};
  const Plan::Options options{{.num_experts = 2}};
  const Plan::Inputs in{.ids = {memory, kI32, {1, 1}}};
  const Plan::Outputs out{.counts = {&memory[1], kI32, {2}}};
  const size_t needed = *WorkspaceBytes<Plan>(options, in, out);
  ASSERT_LT(needed, sizeof(memory) / 2);
  const Context context{.workspace = &memory[4], .workspace_bytes = needed};
  const auto run = [&](const Plan::Inputs& inputs, const Plan::Outputs& outputs,
                       const Context& on) { return moed::Run<Plan>(options, inputs, outputs, on); };
  const char* odd = reinterpret_cast<char*>(memory) + 1;
  EXPECT_TRUE(Ok(run(in, out, context)));
  EXPECT_TRUE(Names(run({.ids = {kI32, {1, 1}}}, out, context), "ids"));
  EXPECT_TRUE(Names(run({.ids = {odd, kI32, {1, 1}}}, out, context), "ids"));
  EXPECT_TRUE(Names(run(in, {.counts = {memory, kI32, {3}}}, context), "counts"));
  EXPECT_TRUE(Names(run(in, {.counts = {memory, kI64, {2}}}, context), "counts"));
  EXPECT_TRUE(Names(run(in, {.counts = {memory, kI32, {2}}}, context), "counts"));
  EXPECT_TRUE(Names(run(in, {.counts = out.counts, .num_rows = {&memory[2], kI32, {1}}}, context),
                    "counts"));
  EXPECT_TRUE(Names(run(in, {.counts = {&memory[3], kI32, {2}}}, context), "workspace"));
  EXPECT_TRUE(Names(run(in, {.rank_counts = {memory, kI32, {1}}}, context), "rank_counts"));
  EXPECT_TRUE(
      Names(run(in, out, {.workspace = &memory[4], .workspace_bytes = needed - 1}), "workspace"));
  EXPECT_TRUE(
      Names(run(in, out, {.workspace = &memory[5], .workspace_bytes = needed}), "workspace"));
}

}  // namespace
}  // namespace moed::test
