#include "moed/client/cpp/tensors.h"
#include "moed/models/read_file.h"
#include "moed/tests/client/served_test.h"
#include "nlohmann/json.hpp"

namespace moed::client_tests {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr char kTopOne[] = R"(--options={"router": {"top_k": 1, "renormalize": true}})";

Tensors Logits() { return {{"logits", F32Tensor({2, 3}, {0, 1, 2, 2, 1, 0})}}; }

// Flags for a run that is right up to the point where it finds no server.
std::vector<std::string> RouteWithoutServer(const Scratch& scratch, const std::string& more) {
  return {"route", "--server=unix:" + scratch.Path("socket"),
          "--in=" + scratch.Save("in", Logits()), "--out=" + scratch.Write("out", "old"), more};
}

TEST(Moectl, HelpListsTheCommandsAndFlags) {
  const Outcome outcome = RunMoectl({"route", "--help"});
  EXPECT_TRUE(Succeeded(outcome));
  EXPECT_THAT(outcome.out, HasSubstr("sort-chunks"));
  EXPECT_THAT(outcome.out, HasSubstr("--layer"));
}

TEST(Moectl, PrintsItsVersion) {
  const Outcome outcome = RunMoectl({"--version"});
  EXPECT_TRUE(Succeeded(outcome));
  EXPECT_THAT(outcome.out, testing::MatchesRegex("moectl [0-9]+\\.[0-9]+\\.[0-9]+\n"));
}

TEST(Moectl, NamesWhatIsMissingFromTheCommandLine) {
  EXPECT_TRUE(FailedWith(RunMoectl({}), "no command"));
  EXPECT_TRUE(FailedWith(RunMoectl({"rout"}), "unknown command \"rout\"; did you mean route?"));
  EXPECT_TRUE(FailedWith(RunMoectl({"route", "--out=a"}), "route needs --in"));
  EXPECT_TRUE(FailedWith(RunMoectl({"route", "--in=a"}), "route needs --out"));
  EXPECT_TRUE(FailedWith(RunMoectl({"route", "--in", "--out=a"}), "--in needs a value"));
  EXPECT_TRUE(FailedWith(RunMoectl({"info", "--out=a"}), "info takes no"));
}

TEST(Moectl, AFailedRunNamesTheCauseAndLeavesOutAlone) {
  const Scratch scratch;
  const std::string whole = Value(ReadFile(scratch.Save("whole", Logits())));
  const std::string complex = SafetensorsBytes(
      R"({"logits": {"dtype": "C64", "shape": [1], "data_offsets": [0, 8]}})", "12345678");
  for (const auto& [flag, words] : std::map<std::string, std::string>{
           {kTopOne, "cannot reach a moed server at unix:"},
           {"--in=" + scratch.Path("missing"), "missing: No such file"},
           {"--in=" + scratch.Path(""), "Is a directory"},
           {"--in=" + scratch.Write("empty", ""), "empty: is empty"},
           {"--in=" + scratch.Write("cut", whole.substr(0, whole.size() - 1)), "cut: is cut short"},
           {"--in=" + scratch.Write("csv", "token,logit\n0,1\n"), "csv: is not a safetensors file"},
           {"--in=" + scratch.Write("complex", complex), "complex: logits: has dtype C64"},
           {"--model=" + scratch.Write("new", R"({"model_type": "x"})"), "new: model_type: \"x\""},
           {R"(--options={"router": {"k": 1}})", "--options: router.k: is not a field"},
           {R"(--options={"bias": {"shape": [1], "floats": [1]}})", "give it with --in"},
           {"--layer=1", "--layer needs --model"},
           {"--layer=one", "--layer: is one"},
           {"--timeout=0", "--timeout: is 0"},
           {"--connections=0", "--connections: is 0"},
           {"--json", "are for bench"},
           {"--insecure=", "--insecure needs a value"},
           {"--insecure=maybe", "--insecure"},
           {"--tiemout=1", "unknown flag --tiemout; did you mean --timeout?"},
           {"--token", "did you mean --token-file?"},
           {"--model=" + scratch.Write("blank", ""), "blank: "},
           {"--model=" + scratch.Write("half", R"({"model_type": "mix)"), "half: "},
           {"--model=" + scratch.Write("weights", std::string(65 << 20, 'w')),
            "weights: is larger than 64 MiB"},
           {"--token-file=" + scratch.Write("tokens", "\r\n"), "tokens: holds no token"},
           {"--tls-ca=" + scratch.Path("no.pem"), "no.pem: No such file"},
           {"--tls-ca=" + scratch.Write("cut.pem", "-----BEGIN CERTIFICATE-----\nMIIB"),
            "cut.pem: holds no whole PEM CERTIFICATE"},
           {"--tls-key=" + scratch.Path("lone.key"), "lone.key: a client certificate and its key"},
           {"--frobnicate", "unknown flag --frobnicate; see --help"},
           {"plan", "unexpected argument \"plan\""},
       }) {
    EXPECT_TRUE(FailedWith(RunMoectl(RouteWithoutServer(scratch, flag)), words)) << flag;
    EXPECT_EQ(Value(ReadFile(scratch.Path("out"))), "old") << flag;
  }
}

TEST_P(ServedTest, MoectlChainsOpsThroughFiles) {
  Tensors batch = Logits();
  batch["x"] = Bf16Tensor({2, 2}, {1, 2, 3, 4});
  Tensors rows = OutputsOf("dispatch", {kTopOne, "--in", scratch().Save("batch", batch)});
  EXPECT_THAT(Value(ToFloats(rows["y"])), ElementsAre(3, 4, 1, 2));
  // The same file is input and output.
  Tensors combined = OutputsOf("unpermute", {"--in", out_path(), "--timeout=30"});
  EXPECT_EQ(OneLine(combined["x"]), OneLine(batch["x"]));

  const Tensors chunks = {{"sizes", I32Tensor({2}, {1, 1})}, {"order", I32Tensor({2}, {1, 0})}};
  Tensors sorted =
      OutputsOf("sort-chunks", {"--in", out_path(), "--in", scratch().Save("chunks", chunks)});
  EXPECT_EQ(OneLine(sorted["y"]), OneLine(rows["y"]));
}

TEST_P(ServedTest, MoectlLetsTheLaterFileWinAndListsWhatItSkips) {
  const std::string extras = SafetensorsBytes(
      R"({"__metadata__": {"format": "pt"},
          "phase": {"dtype": "C64", "shape": [1], "data_offsets": [0, 8]},
          "router": {"dtype": "U16", "shape": [1], "data_offsets": [8, 10]}})",
      "0123456789");
  const Outcome outcome =
      RunOp("route", {kTopOne, "--in", scratch().Save("first", Logits()), "--in",
                      scratch().Save("second", {{"logits", F32Tensor({1, 3}, {0, 9, 0})}}), "--in",
                      scratch().Write("extras", extras)});
  EXPECT_TRUE(Succeeded(outcome));
  EXPECT_THAT(outcome.err, HasSubstr("extras: skipped, as route has no such input: phase, router"));
  EXPECT_THAT(Value(ToInts(LoadTensors(out_path())["ids"])), ElementsAre(1));
}

TEST_P(ServedTest, MoectlPutsOptionsOverTheModelsLayer) {
  const std::string config = scratch().Write(
      "config.json", R"({"model_type": "hunyuan_v1_moe", "num_experts": 4, "moe_topk": [1, 2]})");
  const std::string in = scratch().Save("in", {{"logits", F32Tensor({1, 4}, {0, 0, 0, 0})}});
  EXPECT_TRUE(FailedWith(RunOp("route", {"--model", config, "--in", in}), "give a layer"));
  Tensors routed =
      OutputsOf("route", {R"(--options={"router": {"renormalize": false}})", "--model", config,
                          "--layer=1", "--in", in, R"(--options={"want": ["weights", "counts"]})"});
  EXPECT_EQ(routed.size(), 2);
  EXPECT_THAT(Value(ToFloats(routed["weights"])), testing::Each(testing::FloatNear(0.25, 1e-5)));
  EXPECT_THAT(Value(ToInts(routed["counts"])), ElementsAre(1, 1, 0, 0));
}

TEST_P(ServedTest, MoectlRoutesWithoutTheModelsBiasOnlyWhenToldTo) {
  const std::string config = scratch().Write(
      "config.json", R"({"model_type": "minimax_m2", "num_experts": 3, "num_experts_per_tok": 1})");
  std::vector<std::string> flags = {"--model", config, "--in", scratch().Save("in", Logits())};
  EXPECT_TRUE(FailedWith(RunOp("route", flags), "minimax_m2 routes with the tensor bias"));
  flags.emplace_back(R"(--options={"bias": null})");
  EXPECT_THAT(Value(ToInts(OutputsOf("route", flags)["ids"])), ElementsAre(2, 0));
}

TEST_P(ServedTest, MoectlTakesTheBiasFromACheckpoint) {
  const std::string model = SourcePath("tests/cases/layers/deepseek-v3-fp8/model");
  Tensors stored;
  for (const auto& file : std::filesystem::directory_iterator(model)) {
    if (file.path().extension() == ".safetensors") stored.merge(LoadTensors(file.path()));
  }
  const v1::Tensor bias = stored.at("model.layers.1.mlp.gate.e_score_correction_bias");
  // Equal logits leave the choice to the bias.
  const v1::Tensor logits = F32Tensor({1, bias.shape(0)}, std::vector<float>(bias.shape(0)));
  const auto ids = [&](const Tensors& inputs, const std::string& options) {
    return Value(ToInts(OutputsOf("route", {"--model", model, "--layer=1", "--options", options,
                                            "--in", scratch().Save("in", inputs)})["ids"]));
  };
  const std::vector<int64_t> chosen = ids({{"logits", logits}}, "{}");
  EXPECT_EQ(chosen, ids({{"logits", logits}, {"bias", bias}}, "{}"));
  EXPECT_NE(chosen, ids({{"logits", logits}}, R"({"bias": null})"));
}

TEST_P(ServedTest, MoectlTakesIdsInSixteenUnsignedBits) {
  const std::string in = scratch().Write(
      "in",
      SafetensorsBytes(R"({"ids": {"dtype": "U16", "shape": [1, 2], "data_offsets": [0, 4]}})",
                       {"\0\1\2\0", 4}));
  Tensors plan = OutputsOf("plan", {"--in", in, R"(--options={"layout": {"num_experts": 257}})"});
  EXPECT_THAT(Value(ToInts(plan["row_experts"])), ElementsAre(2, 256));
}

TEST_P(ServedTest, MoectlWeighsOnceWhereTheModelWeighsTheInput) {
  const std::string config =
      scratch().Write("config.json", R"({"model_type": "llama4_text", "num_local_experts": 2})");
  const std::string in =
      scratch().Save("in", {{"logits", F32Tensor({1, 2}, {0, -1})}, {"x", F32Tensor({1, 1}, {8})}});
  ASSERT_TRUE(Succeeded(RunOp("dispatch", {"--model", config, "--in", in})));
  EXPECT_THAT(Value(ToFloats(OutputsOf("unpermute", {"--in", out_path()})["x"])),
              ElementsAre(testing::FloatNear(4, 1e-4)));

  ASSERT_TRUE(
      Succeeded(RunOp("dispatch", {"--model", config, "--in", in,
                                   R"(--options={"want": ["y", "slot_rows", "weights"]})"})));
  const Outcome outcome = RunOp("unpermute", {"--model", config, "--in", out_path()});
  EXPECT_TRUE(Succeeded(outcome));
  EXPECT_THAT(outcome.err, HasSubstr("skipped weights, as llama4_text"));
  EXPECT_THAT(Value(ToFloats(LoadTensors(out_path())["x"])),
              ElementsAre(testing::FloatNear(4, 1e-4)));
}

TEST_P(ServedTest, MoectlRefusesALayoutThatAnEarlierPlanOverrules) {
  const std::string plan =
      scratch().Save("plan", OutputsOf("route", {kTopOne, R"(--options={"layout": {}})", "--in",
                                                 scratch().Save("in", Logits())}));
  const std::string x = scratch().Save("x", {{"x", F32Tensor({2, 1}, {1, 2})}});
  std::vector<std::string> flags = {"--in", plan, "--in", x,
                                    R"(--options={"layout": {"num_experts": 3}})"};
  EXPECT_TRUE(Succeeded(RunOp("permute", flags)));

  flags.emplace_back(R"(--options={"layout": {"align": 2}})");
  EXPECT_TRUE(FailedWith(RunOp("permute", flags), "layout"));

  flags.emplace_back(R"(--options={"slot_rows": null, "row_tokens": null, "num_rows": null})");
  EXPECT_TRUE(Succeeded(RunOp("permute", flags)));
  EXPECT_THAT(Value(ToFloats(LoadTensors(out_path())["y"])), ElementsAre(2, 0, 1, 0));
}

TEST_P(ServedTest, MoectlReportsTheServersErrorAndAnUnwritableOut) {
  const std::string in = scratch().Save("in", Logits());
  scratch().Write("out.safetensors", "old");
  EXPECT_TRUE(FailedWith(RunOp("route", {"--in", in}), "top_k"));
  EXPECT_EQ(Value(ReadFile(out_path())), "old");
  EXPECT_TRUE(FailedWith(RunOp("route", {kTopOne, "--in", in, "--out", scratch().Path("no/out")}),
                         "no/out: cannot write"));
}

TEST_P(ServedTest, MoectlPrintsInfoTimingAndLoad) {
  const std::string server = "--server=" + address();
  EXPECT_THAT(RunMoectl({"info", server}).out, HasSubstr("\"name\": \"" + GetParam()));
  const Outcome routed = RunOp("route", {kTopOne, "--in", scratch().Save("in", Logits()),
                                         R"(--options={"load_counter": "layer7", "timed": true})"});
  EXPECT_THAT(routed.out, HasSubstr("compute_us"));
  const std::vector<std::string> load = {"load", server,
                                         R"(--options={"name": "layer7", "reset": true})"};
  EXPECT_THAT(RunMoectl(load).out, HasSubstr(R"("calls": "1")"));
  EXPECT_THAT(RunMoectl(load).out, HasSubstr(R"("calls": "0")"));
}

TEST_P(ServedTest, MoectlHealthNeedsEveryServerToServe) {
  const Outcome healthy = RunMoectl({"health", "--server=" + address() + "," + unix_address()});
  EXPECT_TRUE(Succeeded(healthy));
  EXPECT_EQ(healthy.out, "SERVING\n");
  const std::string missing = "unix:" + scratch().Path("socket");
  EXPECT_TRUE(FailedWith(RunMoectl({"health", "--server=" + address() + "," + missing}), missing));
}

TEST_P(ServedTest, MoectlBenchPrintsEachChosenCaseBesideItsEcho) {
  const Outcome outcome = RunMoectl(
      {"bench", "--server=" + address() + "," + unix_address(), "--json", "--seconds=8ms",
       "--spin=100us", "--filter=empty/stream$,unary/T:16$,stream/T:16/open,/T:128$,pipelined"});
  ASSERT_TRUE(Succeeded(outcome));
  EXPECT_THAT(outcome.err, HasSubstr("skipped layer/shared/T:128: "));  // over TCP
  std::vector<std::string> names;
  for (const nlohmann::json& row : nlohmann::json::parse(outcome.out)) {
    names.push_back(row.at("name"));
    EXPECT_GE(row.at("p99_us").get<double>(), row.at("p50_us").get<double>()) << row;
    EXPECT_GT(row.at("echo_p50_us").get<double>(), 0) << row;
    EXPECT_EQ(row.contains("pinned_gb_per_s"),
              on_gpu() && names.back().starts_with("layer/shared"));
  }
  EXPECT_THAT(names, testing::IsSupersetOf(
                         {"empty/stream", "route/unary/T:16", "route/stream/T:16/open",
                          "layer/striped/T:128", "dispatch/buffers/T:128/unix",
                          "layer/shared/T:128/pipelined/unix", "layer/copied/T:128/unix"}));
  EXPECT_THAT(names, testing::Not(testing::Contains("route/stream/T:16")));
  EXPECT_TRUE(FailedWith(RunMoectl({"bench", "--server=" + address(), "--filter=no"}), "--filter"));
}

}  // namespace
}  // namespace moed::client_tests
