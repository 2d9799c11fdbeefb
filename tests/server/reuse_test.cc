// Graphs, pools and staging memory: nothing that is reused may change an answer.
#include <thread>
#include <vector>

#include "moed/server/runtime/memory/pool.h"
#include "moed/tests/reference/answer.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/server/fixture.h"

namespace moed::test {
namespace {

using reference::Compare;
using reference::HostTensor;
using reference::Tensors;

// Takes about `mebibytes` of device memory for the bound of its rows, and little time.
OpCase RoomyCase(int mebibytes) {
  return {"Permute",
          "layout { num_experts: 256 align: " + std::to_string(mebibytes) + " }",
          {{"x", reference::Random(mebibytes).Normal(DType::kF32, {32, 1024})},
           {"ids", HostTensor::Filled(DType::kI32, {32, 8}, 7)}}};
}

class Reuse : public ServerTest {
 protected:
  // Leaves a server that has graphs again.
  std::vector<Tensors> EagerAnswers(const std::vector<OpCase>& calls) {
    Restart({.lanes = 1, .max_graphs = 0});
    std::vector<Tensors> answers;
    answers.reserve(calls.size());
    for (const OpCase& call : calls) answers.push_back(Answer(call));
    EXPECT_EQ(Info().graphs().captures(), 0);
    Restart({.lanes = kStreams});
    return answers;
  }

  // The counts are those of a device with graphs.
  void ExpectGraphs(uint64_t captures, uint64_t replays) {
    const v1::GraphUse graphs = Info().graphs();
    EXPECT_EQ(graphs.captures(), HasGraphs() ? captures : 0);
    EXPECT_EQ(graphs.replays(), HasGraphs() ? replays : 0);
    EXPECT_EQ(graphs.failed_captures(), 0);
  }
};

// Each op at each size, `rounds` times with new data.
std::vector<OpCase> MixedCalls(std::initializer_list<int> sizes, int rounds) {
  std::vector<OpCase> calls;
  for (int round = 0; round < rounds; ++round) {
    for (const int tokens : sizes) {
      for (OpCase& call : EachOp(tokens, 96, round)) calls.push_back(std::move(call));
    }
  }
  return calls;
}

TEST_P(Reuse, ReplaysWithNewDataEqualEagerRuns) {
  const std::vector<OpCase> calls = MixedCalls({0, 2, 16, 400}, 4);
  const std::vector<Tensors> eager = EagerAnswers(calls);
  for (size_t i = 0; i < calls.size(); ++i) {
    EXPECT_OK(Compare(eager[i], Answer(calls[i]))) << "call " << i << ": " << calls[i].ToString();
  }
  ExpectGraphs(calls.size() / 4, calls.size() / 2);
}

TEST_P(Reuse, SixteenClientsOnMixedShapesGetTheEagerAnswers) {
  std::vector<OpCase> calls = MixedCalls({1, 16, 200}, 2);
  for (const int mebibytes : {20, 30, 45}) calls.push_back(RoomyCase(mebibytes));
  const std::vector<Tensors> eager = EagerAnswers(calls);
  const auto run_client = [&](int client) {
    const Connection own(address());
    reference::Random random(client);
    for (int turn = 0; turn < 40; ++turn) {
      const int i = random.Int(0, static_cast<int>(calls.size()) - 1);
      const absl::StatusOr<Tensors> got = Send(own, calls[i]);
      EXPECT_OK(got.ok() ? Compare(eager[i], *got) : got.status()) << calls[i].ToString();
    }
  };
  std::vector<std::jthread> clients(16);
  for (int client = 0; client < 16; ++client) clients[client] = std::jthread(run_client, client);
  clients.clear();
  const v1::GraphUse graphs = Info().graphs();
  EXPECT_EQ(graphs.replays() > 0, HasGraphs());
  EXPECT_EQ(graphs.failed_captures(), 0);
}

TEST_P(Reuse, CallsThatDifferOnlyInAnOptionDtypeOrFieldDoNotShareAGraph) {
  const HostTensor logits = reference::Random(1).Normal(DType::kBF16, {4, 8});
  HostTensor as_f16(DType::kF16, {4, 8});
  as_f16.bytes() = logits.bytes();
  const HostTensor eight = reference::Random(2).Uniform(DType::kF32, {8}, 1, 2);
  const std::vector<OpCase> calls = {
      {"Route", "router { top_k: 2 }", {{"logits", logits}}},
      {"Route", "router { top_k: 2 scale: 3 }", {{"logits", logits}}},
      {"Route", "router { top_k: 2 }", {{"logits", as_f16}}},
      {"Route", "router { top_k: 2 }", {{"logits", logits}, {"bias", eight}}},
      {"Route", "router { top_k: 2 }", {{"logits", logits}, {"expert_scales", eight}}},
      PermuteCase(2, 8, 1, R"(want: "row_tokens")"),
      PermuteCase(2, 8, 1, R"(want: "row_experts")")};
  for (const OpCase& call : calls) {
    for (int turn = 0; turn < 3; ++turn) EXPECT_OK(Check(call)) << "turn " << turn;
  }
  ExpectGraphs(calls.size(), calls.size());
}

TEST_P(Reuse, MasksWithAboutAsManyChoicesShareAGraph) {
  HostTensor mask(DType::kBool, {64, 8});
  for (int i = 0; i < 130; ++i) mask.Set(int64_t{3} * i, 1);
  for (const int more : {1, 4, 7}) {
    mask.Set(more, 1);
    EXPECT_OK(Check({"Plan", "layout { num_experts: 8 }", {{"mask", mask}}}));
  }
  ExpectGraphs(1, 1);
}

TEST_P(Reuse, AGraphOutlivesCallsThatNeedMoreMemory) {
  const OpCase small = PermuteCase(8, 64, 1);
  const Tensors first = Answer(small);
  for (const int mebibytes : {20, 40, 80}) {
    EXPECT_OK(Check(RoomyCase(mebibytes)));
    EXPECT_OK(Compare(first, Answer(small))) << "after " << mebibytes << " MiB";
  }
  ExpectGraphs(1, 2);
}

TEST_P(Reuse, AGraphDiesWithThePooledBlockThatItNames) {
  for (int turn = 0; turn < 3; ++turn) EXPECT_OK(Check(RoomyCase(20)));
  EXPECT_EQ(Info().graphs().cached(), HasGraphs() ? 1 : 0);
  EXPECT_OK(Check(RoomyCase(40)));
  EXPECT_EQ(Info().device_pool().frees(), 1);
  EXPECT_EQ(Info().graphs().cached(), 0);
  EXPECT_EQ(fake().graphs_at_last_free, 0);
  for (int turn = 0; turn < 3; ++turn) EXPECT_OK(Check(RoomyCase(20)));
  ExpectGraphs(2, 2);
}

TEST_P(Reuse, TheLeastRecentlyUsedGraphGoesFirst) {
  Restart({.lanes = 1, .max_graphs = 2});
  // Sizes seen only once push nothing out. Then 3 pushes out 2, since 1 was used after it.
  for (const int tokens : {1, 1, 2, 2, 5, 6, 7, 1, 3, 3, 1, 2}) {
    EXPECT_OK(Check(RouteCase(tokens, tokens)));
  }
  ExpectGraphs(3, 2);
  EXPECT_EQ(Info().graphs().cached(), HasGraphs() ? 2 : 0);
}

TEST_P(Reuse, NothingIsAllocatedAfterWarmUp) {
  std::vector<OpCase> calls = MixedCalls({1, 300}, 1);
  for (const int mebibytes : {20, 70, 35}) calls.push_back(RoomyCase(mebibytes));
  for (const OpCase& call : calls) ASSERT_OK(StatusOf(call));
  const v1::GetInfoResponse warm = Info();
  const int allocations = fake().allocations;
  EXPECT_GT(warm.device_pool().allocations(), kStreams);
  for (int round = 0; round < 3; ++round) {
    for (const OpCase& call : calls) ASSERT_OK(StatusOf(call));
  }
  EXPECT_EQ(OneLine(Info().device_pool()), OneLine(warm.device_pool()));
  EXPECT_EQ(Info().pinned_pool().allocations(), warm.pinned_pool().allocations());
  EXPECT_EQ(fake().allocations, allocations);
}

TEST_P(Reuse, CountersAndPaddingAreRightOnDirtyMemory) {
  for (const int tokens : {1, 21, 300}) {
    OpCase call = RouteCase(tokens, 1, R"(
        layout { align: 3 ranks: 8 } quantization { scale_layout: SCALE_LAYOUT_TRANSPOSED }
        want: ["ids", "weights", "expert_load", "rank_counts", "counts", "num_dropped", "y",
               "row_weights", "row_scales", "row_tokens"])");
    call.method = "Dispatch";
    call.inputs["x"] = reference::Random(1).Normal(DType::kBF16, {tokens, 200});
    for (int turn = 0; turn < 3; ++turn) {
      Soil('\xFF');
      EXPECT_OK(Check(call)) << "turn " << turn;
    }
  }
}

MOED_TEST_ON(Reuse, "cpu", "fake", "cuda");

TEST(Pools, ASmallCallLeavesAHugeBlockToTheCallsThatNeedIt) {
  const std::unique_ptr<server::Device> device = server::OpenCpuDevice(1);
  server::Pool pool(*device, server::MemoryKind::kDevice, 100 << 20, [](auto /*freed*/) {});
  ASSERT_OK(pool.Acquire(80 << 20).status());
  for (int turn = 0; turn < 3; ++turn) {
    const absl::StatusOr<server::Pool::Block> small = pool.Acquire(2 << 20);
    EXPECT_OK(small.status());
    EXPECT_OK(pool.Acquire(80 << 20).status());
  }
  EXPECT_EQ(pool.use().allocations, 2);
}

using Traffic = ServerTest;

TEST_P(Traffic, ASmallCallMakesNoCopy) {
  EXPECT_OK(Check(RouteCase(16, 1, "layout {}")));
  EXPECT_EQ(fake().copies, 0);
}

TEST_P(Traffic, KernelsMoveTensorsThatAreTooSmallForTheCopyEngine) {
  EXPECT_OK(Check(RouteCase(200, 1, R"(layout {} load_counter: "layer")")));
  EXPECT_EQ(fake().copies, 0);
}

TEST_P(Traffic, OnlyTheRowsInUseComeBack) {
  const Tensors got = Answer(RoomyCase(100));
  ASSERT_EQ(got.at("y").shape(), Shape({300, 1024}));
  EXPECT_LT(fake().downloaded_bytes, got.at("y").bytes().size() + 16384);
}

MOED_TEST_ON(Traffic, "fake");

}  // namespace
}  // namespace moed::test
