#include "moed/models/model_options.h"

#include <set>

#include "absl/strings/str_replace.h"
#include "moed/models/read_file.h"
#include "moed/tests/models/support.h"
#include "nlohmann/json.hpp"

namespace moed::model_tests {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

// Without the type, so that a wrapper can equal its language model.
ModelOptions OptionsOf(const std::string& config, std::optional<int> layer = std::nullopt) {
  ModelOptions options = Value(ParseModelConfig(config, layer));
  options.model_type.clear();
  return options;
}

RouterOptions RouterOf(const std::string& config, std::optional<int> layer = std::nullopt) {
  return OptionsOf(config, layer).router;
}

TEST(ModelOptions, GivesDeepseekV3sRouter) {
  const ModelOptions model = Value(LoadModelConfig(SourcePath("tests/cases/routers/deepseek-v3")));
  EXPECT_EQ(model.model_type, "deepseek_v3");
  EXPECT_THAT(model.inputs, ElementsAre("bias"));
  EXPECT_EQ(model.num_experts, 256);
  const RouterOptions want = {.top_k = 8,
                              .score = Score::kSigmoid,
                              .groups = 8,
                              .top_groups = 4,
                              .renormalize = true,
                              .scale = 2.5};
  EXPECT_EQ(model.router, want);
}

// Where the defaults are no working model (no experts, or a dense variant), both configs are
// completed alike.
TEST(ModelOptions, AbsentKeysHaveTheDefaultsOfTransformers) {
  const json configs = json::parse(Value(ReadFile(SourcePath("tests/cases/default_configs.json"))));
  ASSERT_GE(configs.size(), 60);
  for (const json& defaults : configs) {
    json bare = {{"model_type", defaults.at("model_type")}};
    json full = defaults;
    json& settings = full.contains("text_config") ? full["text_config"] : full;
    for (const auto& [key, value] : std::map<std::string, json>{{"num_experts", 16},
                                                                {"n_routed_experts", 16},
                                                                {"num_experts_per_tok", 2},
                                                                {"top_k_experts", 2},
                                                                {"is_moe", true},
                                                                {"enable_moe_block", true}}) {
      if (settings.contains(key) && (settings[key].is_null() || settings[key] == false)) {
        settings[key] = bare[key] = value;
      }
    }
    EXPECT_EQ(OptionsOf(bare.dump()), OptionsOf(full.dump())) << full;
  }
}

TEST(ModelOptions, TheDocsListEveryType) {
  const std::string docs = Value(ReadFile(SourcePath("docs/models.md")));
  const std::vector<std::string> types = KnownModelTypes();
  EXPECT_EQ(std::set(types.begin(), types.end()).size(), types.size());
  for (const std::string& type : types) {
    EXPECT_NE(docs.find("`" + type + "`"), std::string::npos) << type;
  }
}

TEST(ModelOptions, ReadsTheKeysOfPublishedCheckpoints) {
  EXPECT_EQ(OptionsOf(R"({"model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1,
      "topk_group": 1, "routed_scaling_factor": 2.827, "scoring_func": "sigmoid",
      "topk_method": "noaux_tc"})"),
            OptionsOf(Value(ReadFile(SourcePath("tests/cases/routers/kimi-k2/config.json")))));
  EXPECT_EQ(OptionsOf(R"({"model_type": "qwen3_moe", "num_experts": 96})").num_experts, 96);
  EXPECT_EQ(RouterOf(R"({"model_type": "step3p5", "moe_num_experts": 8, "moe_top_k": 3})").top_k,
            3);
}

TEST(ModelOptions, FindsTheLanguageModelInAWrapper) {
  const ModelOptions mixtral = OptionsOf(R"({"model_type": "mixtral"})");
  EXPECT_EQ(OptionsOf(R"({"model_type": "llava", "text_config": {"model_type": "mixtral"}})"),
            mixtral);
  EXPECT_EQ(
      OptionsOf(R"({"model_type": "internvl_chat", "llm_config": {"model_type": "mixtral"}})"),
      mixtral);
  EXPECT_EQ(OptionsOf(R"({"model_type": "kimi_k25", "text_config": {"model_type": "mixtral"}})"),
            mixtral);
  EXPECT_EQ(
      RouterOf(R"({"model_type": "minimax_m3_vl", "text_config": {"model_type": "minimax_m2"}})")
          .scale,
      2);
  EXPECT_EQ(
      RouterOf(R"({"model_type": "glm4v_moe", "text_config": null, "num_experts_per_tok": 5})")
          .top_k,
      5);
}

TEST(ModelOptions, NeedsALayerOnlyWhereLayersDiffer) {
  EXPECT_EQ(
      RouterOf(R"({"model_type": "hunyuan_v1_moe", "num_experts": 8, "moe_topk": [2, 2]})").top_k,
      2);
  const std::string config =
      R"({"model_type": "hunyuan_v1_moe", "num_experts": [8, 16], "moe_topk": [1, 4]})";
  EXPECT_EQ(RouterOf(config, 0).top_k, 1);
  EXPECT_EQ(RouterOf(config, 1).top_k, 4);
  EXPECT_EQ(OptionsOf(config, 1).num_experts, 16);
  EXPECT_TRUE(
      IsInvalid(ParseModelConfig(config), "differs between layers; give a layer from 0 to 1"));
  EXPECT_TRUE(IsInvalid(ParseModelConfig(config, 2), "lists 2 layers, but layer is 2"));
  EXPECT_TRUE(IsInvalid(ParseModelConfig(config, -1), "layer: is -1"));
}

TEST(ModelOptions, RefusesALayerThatTheModelDoesNotHave) {
  const std::string granite = R"({"model_type": "granitemoe", "num_hidden_layers": 24})";
  EXPECT_TRUE(ParseModelConfig(granite, 23).ok());
  EXPECT_TRUE(
      IsInvalid(ParseModelConfig(granite, 24), "num_hidden_layers: is 24, but layer is 24"));
  const std::string deepseek =
      R"({"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_nextn_predict_layers": 1})";
  EXPECT_TRUE(ParseModelConfig(deepseek, 61).ok());
  EXPECT_TRUE(IsInvalid(ParseModelConfig(deepseek, 62), "but layer is 62"));
}

TEST(ModelOptions, ReadsLongcatAndErnieVlAsPublished) {
  const std::string longcat = R"({"architectures": ["LongcatFlashForCausalLM"], "num_layers": 28,
      "n_routed_experts": 512, "moe_topk": 12, "zero_expert_num": 256})";
  EXPECT_EQ(Value(ParseModelConfig(longcat, 27)),
            Value(ParseModelConfig(R"({"model_type": "longcat_flash"})")));
  EXPECT_TRUE(IsInvalid(ParseModelConfig(longcat, 28), "num_layers: is 28"));
  // The list is for text and images, and not for layers.
  const std::string ernie = R"({"model_type": "ernie4_5_moe_vl", "num_hidden_layers": 28,
      "moe_num_experts": [64, 32], "moe_k": 6})";
  for (const std::optional<int> layer : {std::optional<int>(), {1}, {27}}) {
    EXPECT_EQ(OptionsOf(ernie, layer), OptionsOf(R"({"model_type": "ernie4_5_moe"})"));
  }
}

TEST(ModelOptions, HashLayersNeedIdsInsteadOfABias) {
  for (const std::string& config :
       {Value(ReadFile(SourcePath("tests/cases/routers/deepseek-v4/config.json"))),
        std::string(R"({"model_type": "deepseek_v4", "num_hash_layers": 3})")}) {
    EXPECT_THAT(Value(ParseModelConfig(config, 2)).inputs, ElementsAre("forced_ids"));
    EXPECT_THAT(Value(ParseModelConfig(config, 3)).inputs, ElementsAre("bias"));
  }
}

TEST(ModelOptions, NullTurnsASettingOff) {
  EXPECT_EQ(RouterOf(R"({"model_type": "deepseek_v3", "n_group": null, "topk_group": null,
      "norm_topk_prob": null, "routed_scaling_factor": null, "scoring_func": null,
      "num_experts": null, "n_routed_experts": 16})"),
            (RouterOptions{.top_k = 8, .score = Score::kSigmoid}));
}

TEST(ModelOptions, ReadsFilesAsEditorsAndPythonSaveThem) {
  const std::string plain = "{\n\"model_type\": \"mixtral\",\n\"num_local_experts\": 12\n}\n";
  const auto with = [&](const std::string& members) {
    return "{" + members + "," + plain.substr(1);
  };
  const ModelOptions want = OptionsOf(plain);
  ASSERT_EQ(want.num_experts, 12);
  for (const std::string& variant : {
           "\xEF\xBB\xBF" + plain,
           absl::StrReplaceAll(plain, {{"\n", "\r\n"}}),
           absl::StrReplaceAll(plain, {{"12", "12.0"}}),
           with(R"("time_step_limit": [-Infinity, Infinity], "loss": NaN)"),
           with(R"("name": "a \"NaN\" in C:\\", "limit": Infinity)"),
           with("\"utf8\": \"Jos\xC3\xA9\", \"latin1\": \"Jos\xE9\""),
           with("\"deep\": " + std::string(100000, '[') + std::string(100000, ']')),
       }) {
    EXPECT_EQ(OptionsOf(variant), want) << variant.substr(0, 100);
  }
}

TEST(ModelOptions, NamesWhatIsMalformed) {
  for (const auto& [config, words] : std::map<std::string, std::string>{
           {"", "not JSON"},
           {std::string("\xFF\xFE{\0}\0", 6), "not JSON in UTF-8"},
           {"```json\n{}\n```", "line 1, column 1"},
           {"// a comment\n{}", "line 1, column 1"},
           {"{\"model_type\": \"mixtral\",\n}", "line 2"},
           {R"({"model_type": "mix)", "not JSON"},
           {"[1]", "expected a JSON object"},
           {R"({"model_type": 3})", "model_type: is 3, expected a string"},
           {R"({"model_type": "llama4", "text_config": {"num_local_experts": "16"}})",
            R"(text_config.num_local_experts: is "16", expected a whole number)"},
           {R"({"model_type": "llama4", "text_config": 1})", "text_config: is 1"},
           {R"({"model_type": "mixtral", "num_experts_per_tok": 1.5})", "is 1.5"},
           {R"({"model_type": "mixtral", "num_experts_per_tok": -1})", "is -1"},
           {R"({"model_type": "mixtral", "num_experts_per_tok": 9})", "there are 8 experts"},
           {R"({"model_type": "mixtral", "num_experts": 4294967304})", "is 4294967304"},
           {R"({"model_type": "mixtral", "num_experts": 4, "num_local_experts": 8})", "remove one"},
           {R"({"model_type": "olmoe", "norm_topk_prob": "false"})", "expected true or false"},
           {R"({"model_type": "afmoe", "route_scale": NaN})", "expected a finite number"},
           {R"({"model_type": "deepseek_v3", "n_group": 7})", "does not divide 256"},
           {R"({"model_type": "deepseek_v3", "topk_group": 9})", "topk_group: is 9"},
           {R"({"model_type": "gemma4"})", "enable_moe_block: is not true"},
           {R"({"model_type": "vitpose_backbone"})", "has no router"},
       }) {
    EXPECT_TRUE(IsInvalid(ParseModelConfig(config), words)) << config;
  }
}

TEST(ModelOptions, NeverGuessesAndSaysWhichOptionsToGive) {
  for (const auto& [config, words] : std::map<std::string, std::string>{
           {R"({"num_experts": 8})", "model_type: is missing"},
           {R"({"model_type": "new_moe", "num_experts": 8, "num_experts_per_tok": 2})", "new_moe"},
           {R"({"model_type": "llava", "text_config": {"model_type": "llama"}})", "\"llama\""},
           {R"({"model_type": "deepseek_v2"})", "num_experts_per_tok"},
           {R"({"model_type": "granitemoehybrid", "num_local_experts": 0})", "routed experts"},
           {R"({"model_type": "deepseek_v3", "scoring_func": "softmax"})", "scoring_func"},
           {R"({"model_type": "deepseek_v3", "topk_method": "greedy"})", "topk_method"},
           {R"({"model_type": "deepseek_v2", "num_experts_per_tok": 2, "topk_method": "noaux_tc"})",
            "topk_method"},
           {R"({"model_type": "deepseek_v4", "scoring_func": "relu"})", "scoring_func"},
           {R"({"model_type": "cohere2_moe", "expert_selection_fn": "tanh"})", "tanh"},
           {R"({"model_type": "dbrx", "ffn_config": {"moe_normalize_expert_weights": 0.5}})",
            "ffn_config.moe_normalize_expert_weights"},
           {R"({"model_type": "ernie4_5_moe", "moe_norm_min": 0.1})", "moe_norm_min"},
           {R"({"model_type": "laguna", "moe_apply_router_weight_on_input": true})", "on_input"},
           {R"({"model_type": "nllb-moe", "second_expert_policy": "random"})", "random"},
           {R"({"model_type": "nllb-moe", "moe_eval_capacity_token_fraction": 0.5})", "fraction"},
           {R"({"model_type": "phimoe", "num_experts_per_tok": 4})", "picks 2"},
           {R"({"model_type": "mixtral", "per_layer_config": {"1": {"num_experts": 4}}})",
            "per_layer_config"},
       }) {
    const absl::Status status = ParseModelConfig(config).status();
    EXPECT_TRUE(IsInvalid(status, words)) << config;
    EXPECT_THAT(status.ToString(), HasSubstr("router.top_k")) << config;
  }
}

TEST(ModelOptions, AnErrorNamesTheFile) {
  const Folder scratch;
  const std::string path = scratch.Path("config.json");
  EXPECT_TRUE(HasError(LoadModelConfig(path).status(), absl::StatusCode::kNotFound, path));
  EXPECT_TRUE(IsInvalid(LoadModelConfig(scratch.Write("config.json", "{")), path + ": not JSON"));
}

}  // namespace
}  // namespace moed::model_tests
