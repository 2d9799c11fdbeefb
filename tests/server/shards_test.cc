// Servers that hold a part of each layer, and the load that they count.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "moed/models/placement.h"
#include "moed/tests/server/fixture.h"
#include "moed/tests/server/layer_cases.h"
#include "moed/v1/forward.pb.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using reference::HostTensor;

constexpr const char* kWide = "x_dtype: DTYPE_F32";

class Shards : public ServerTest {
 protected:
  void ServeShard(const std::string& model, const server::Shard& shard) {
    Serve({.name = model, .shard = shard});
  }

  std::string ExpertsOfLayerOne() const {
    return absl::StrJoin(Info().model().layers().rbegin()->experts(), " ");
  }

  bool IsPartial(const OpCase& call) const {
    return static_cast<v1::ForwardResponse&>(*Respond(connection(), call).value()).partial();
  }

  std::string LoadOfLayerOne(const std::string& more_text = "") const {
    v1::GetLoadRequest request;
    v1::GetLoadResponse response;
    EXPECT_OK(MergeText(R"(name: "layer/1" )" + more_text, request));
    EXPECT_OK(connection().Call("GetLoad", request, response));
    const v1::LoadCounter& counter = response.counters().at(0);
    return absl::StrCat(absl::StrJoin(counter.counts(), " "), " in ", counter.calls());
  }
};

void AddTo(HostTensor& sum, const HostTensor& part) {
  ASSERT_EQ(part.shape(), sum.shape());
  for (int64_t i = 0; i < sum.size(); ++i) sum.Set(i, sum[i] + part[i]);
}

TEST_P(Shards, ThePartsOfEachCheckpointAddUpToTheWholeLayer) {
  for (const LayerCase& layer : kLayerCases) {
    SCOPED_TRACE(layer.name);
    ASSERT_NO_FATAL_FAILURE(Serve({layer.model()}));
    const HostTensor whole = Answer(layer.Call(kWide))["x"];
    const OpCase gate = layer.Call(R"(want: ["ids", "weights"])");
    const reference::Tensors chosen = Answer(gate);
    const v1::Model all = Info().model();
    EXPECT_FALSE(IsPartial(gate));

    HostTensor sum(DType::kF32, whole.shape());
    int experts = 0;
    for (int index = 0; index < 3; ++index) {
      ASSERT_NO_FATAL_FAILURE(ServeShard(layer.model(), {index, 3}));
      const v1::Model model = Info().model();
      EXPECT_EQ(model.fingerprint(), all.fingerprint());
      EXPECT_LT(model.weight_bytes(), all.weight_bytes() * 0.6);
      EXPECT_EQ(model.layers(0).adds_shared(), index == 0);
      EXPECT_EQ(model.layers(0).num_experts(), all.layers(0).num_experts());
      EXPECT_EQ(model.layers(0).expert_bytes(), all.layers(0).expert_bytes());
      for (const int expert : model.layers(0).experts()) EXPECT_EQ(expert, experts++);
      EXPECT_TRUE(IsPartial(gate));
      EXPECT_TRUE(Answer(gate) == chosen);
      OpCase call = layer.Call(kWide);
      const HostTensor part = Answer(call)["x"];
      call.inputs.insert(chosen.begin(), chosen.end());
      EXPECT_TRUE(Answer(call)["x"] == part);
      AddTo(sum, part);
    }
    EXPECT_EQ(experts, all.layers(0).num_experts());
    EXPECT_LT(RelativeError(sum, whole), 1e-6);
  }
}

TEST_P(Shards, WithMoreShardsThanExpertsTheLastHoldNoneAndAnswerZeros) {
  const Folder folder;
  const MadeModel made;
  const std::string path = made.WriteTo(folder.Path("model"));
  ASSERT_NO_FATAL_FAILURE(ServeShard(path, {3, 6}));
  EXPECT_EQ(ExpertsOfLayerOne(), "3");
  ASSERT_NO_FATAL_FAILURE(ServeShard(path, {4, 6}));
  EXPECT_EQ(ExpertsOfLayerOne(), "");
  Soil('\x7F');
  for (const int tokens : {1, 5, 300}) {
    EXPECT_EQ(Answer(made.Call(1, tokens, 1))["x"].Values(),
              HostTensor(DType::kBF16, {tokens, made.hidden}).Values());
  }
}

TEST_P(Shards, ACallForAnotherHoldingIsRefused) {
  const auto holding = [&](const server::ModelChoice& choice) {
    Serve(choice);
    return Info().model().holding();
  };
  const std::string first = holding({.name = kQwen.model(), .shard = {0, 2}});
  EXPECT_EQ(holding({.name = kQwen.model(), .shard = {0, 2}}), first);
  const OpCase call = kQwen.Call(absl::StrCat("holding: \"", first, "\""));
  EXPECT_OK(StatusOf(call));
  EXPECT_NE(holding({kQwen.model()}), first);
  EXPECT_NE(holding({.name = kQwen.model(), .first_layer = 1, .shard = {0, 2}}), first);
  EXPECT_NE(holding({.name = kQwen.model(), .shard = {1, 2}}), first);
  EXPECT_TRUE(
      Fails(StatusOf(call), StatusCode::kFailedPrecondition,
            "holding: is \"" + first + "\", but this server holds shard 1/2 of layers 0-1"));
}

TEST_P(Shards, APlacementGivesAnySetOfExpertsWithCopies) {
  const Folder folder;
  const MadeModel made;
  const std::string path = made.WriteTo(folder.Path("model"));
  ASSERT_NO_FATAL_FAILURE(Serve({path}));
  const auto only = [&](int expert) {
    OpCase call = made.Call(1, 2, 1);
    call.inputs["ids"] = HostTensor::Filled(DType::kI64, {2, 1}, expert);
    call.inputs["weights"] = HostTensor::Filled(DType::kF32, {2, 1}, 1);
    return Answer(call)["x"].Values();
  };
  const std::array wholes = {only(0), only(1), only(2), only(3)};
  const ExpertPlacement placement{Info().model().fingerprint(),
                                  {{0, 4, {{}, {0, 1, 2, 3}}}, {1, 4, {{0, 2, 3}, {1, 3}}}}};
  ASSERT_NO_FATAL_FAILURE(ServeShard(path, {1, 2, folder.Write("file", placement.ToJson())}));
  EXPECT_EQ(ExpertsOfLayerOne(), "1 3");
  EXPECT_TRUE(IsPartial(made.Call(0, 1, 1)));  // since it is not the shard that adds the rest
  for (const int expert : {1, 3}) EXPECT_EQ(only(expert), wholes[expert]);
  for (const int expert : {-1, 0, 2, 4}) EXPECT_EQ(only(expert), std::vector<double>(64)) << expert;
}

TEST_P(Shards, EachCountsTheChoicesThatItRanWhereverTheIdsAre) {
  const Folder folder;
  const MadeModel made;
  ASSERT_NO_FATAL_FAILURE(Serve({.name = made.WriteTo(folder.Path("model")), .shard = {0, 2}},
                                {.lanes = kStreams, .max_load_counters = 1}));
  EXPECT_EQ(LoadOfLayerOne(), "0 0 0 0 in 0");
  const SharedObject shared(1 << 20);
  const std::array handles = {buffers().NewHandle(1 << 20),
                              buffers().ImportedHandle(shared.Region())};
  for (const int tokens : {5, 300}) {
    OpCase call = made.Call(1, tokens, 1);
    OpCase gate = call;
    gate.text += R"( want: ["ids", "weights"])";
    const reference::Tensors chosen = Answer(gate);
    const std::vector<double> ids = chosen.at("ids").Values();
    OpCase both = gate;
    both.text += R"( want: "x")";
    OpCase given = call;
    given.inputs.insert(chosen.begin(), chosen.end());
    for (const OpCase& each : {call, both, given}) {
      const reference::Tensors answer = Answer(each);
      for (const std::string& handle : handles) {
        EXPECT_OK(buffers().RunWithin(handle, each, answer));
      }
    }
    EXPECT_EQ(LoadOfLayerOne("remove: true"),
              absl::StrCat(9 * std::ranges::count(ids, 0), " ", 9 * std::ranges::count(ids, 1),
                           " 0 0 in 9"));
  }
  EXPECT_EQ(LoadOfLayerOne(), "0 0 0 0 in 0");
  EXPECT_OK(StatusOf(RouteCase(1, 1, R"(load_counter: "own")")));
  EXPECT_TRUE(Fails(StatusOf(RouteCase(1, 1, R"(load_counter: "layer/1")")),
                    StatusCode::kInvalidArgument, R"(load_counter: "layer/1" is where Forward)"));
}

MOED_TEST_ON(Shards, "cpu", "fake", "cuda");

using ShardMemory = ServerTest;

TEST_P(ShardMemory, AShardFitsWhereTheModelDoesNotAndReadsOnlyItsOwnBytes) {
  const Folder folder;
  const MadeModel made{.layers = 2, .hidden = 512, .inner = 1024, .hollow = true};
  const std::string path = made.WriteTo(folder.Path("model"));
  constexpr uint64_t kExpertOfEachLayer = 6 << 20;
  fake().free_bytes = (256 << 20) + kStreams * (16 << 20) + 2 * kExpertOfEachLayer;
  EXPECT_TRUE(
      Fails(server::Server::Start({.limits = {.lanes = kStreams}, .model = {path}},
                                  OpenFakeDevice(fake()), server::Log(server::LogLevel::kWarning))
                .status(),
            StatusCode::kResourceExhausted, "--model: does not fit"));
  fake().uploaded_bytes = 0;
  ASSERT_NO_FATAL_FAILURE(Serve({.name = path, .shard = {2, 4}}));
  EXPECT_GE(fake().uploaded_bytes, kExpertOfEachLayer);
  EXPECT_LT(fake().uploaded_bytes, kExpertOfEachLayer * 1.01);
}

MOED_TEST_ON(ShardMemory, "fake");

TEST(ShardFlags, ABadShardOrAPlacementForSomethingElseIsRefused) {
  const std::string model = "--model=" + LayerCase{"granite"}.model();
  const auto start = [&](const Words& flags, const std::string& saying) {
    Words all = {"--device=cpu", kAnyPort, model};
    all.insert(all.end(), flags.begin(), flags.end());
    return Moed(all).Exits(1, saying);
  };
  for (const char* shard : {"2/2", "-1/2", "1", "0/0", "1/2/3", "0/5000"}) {
    EXPECT_TRUE(start({absl::StrCat("--shard=", shard)}, "--shard: is ")) << shard;
  }
  const std::string good = SourcePath("tests/cases/placements/granite-v1.json");
  EXPECT_TRUE(start({"--placement=" + good}, "--shard"));
  EXPECT_TRUE(start({"--shard=0/2", "--placement="}, "--placement"));
  EXPECT_TRUE(start({"--shard=0/2", "--placement=" + good + "x"}, "No such file"));
  EXPECT_TRUE(start({"--shard=0/3", "--placement=" + good},
                    "--placement: " + good + ": was made for 2 shards, not for 3"));

  const Folder folder;
  const auto refuses = [&](const std::string& text, const std::string& saying) {
    return start({"--shard=0/2", "--placement=" + folder.Write("file", text)}, saying);
  };
  ExpertPlacement placement = ExpertPlacement::Read(good).value();
  EXPECT_TRUE(
      refuses(absl::StrReplaceAll(placement.ToJson(), {{R"("version": 1)", R"("version": 2)"}}),
              "version"));
  placement.layers.pop_back();
  EXPECT_TRUE(refuses(placement.ToJson(), "does not place layer 1"));
  placement.fingerprint = "0123456789abcdef";
  EXPECT_TRUE(refuses(placement.ToJson(), "was made for another model"));
}

}  // namespace
}  // namespace moed::test
