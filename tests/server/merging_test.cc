// Forward calls that run as one batch. A stalled fake device decides which calls wait together.
#include <cmath>
#include <future>
#include <map>

#include "absl/strings/str_cat.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "moed/server/runtime/batches/layer_order.h"
#include "moed/server/runtime/batches/returning_callers.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/server/fixture.h"
#include "moed/tests/server/layer_cases.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using reference::HostTensor;
using reference::Random;
using reference::Tensors;

class Merging : public ServerTest {
 protected:
  using Pending = std::future<absl::StatusOr<Tensors>>;

  void ServeMade(const server::Limits& limits = {.lanes = kStreams}, int hidden = 32) {
    made_.hidden = hidden;
    Serve({made_.WriteTo(folder_.Path("model"))}, limits);
  }
  void TearDown() override { fake().Stall(false); }

  OpCase Call(int layer, int tokens, const std::string& more_text = "") {
    OpCase call = made_.Call(layer, tokens, ++seed_);
    call.text += " " + more_text;
    return call;
  }

  OpCase WithChoices(OpCase call, int slots, DType dtype = DType::kI32) {
    Random random(++seed_);
    const int tokens = static_cast<int>(call.inputs["x"].shape()[0]);
    call.inputs["ids"] = random.Ids(dtype, tokens, slots, 5, reference::Load::kEven);
    call.inputs["weights"] = random.Normal(DType::kF32, {tokens, slots});
    return call;
  }

  int CallsInServer() const {
    const v1::GetInfoResponse info = Info();
    return info.running_calls() + info.queued_calls();
  }

  // Returns once the server has the call.
  Pending StartCall(const OpCase& call) {
    const int before = CallsInServer();
    Pending pending =
        std::async(std::launch::async, [this, call] { return Send(connection(), call); });
    EXPECT_TRUE(Eventually([&] { return CallsInServer() > before; }));
    return pending;
  }

  // Keeps the device busy until it is no longer stalled.
  Pending Occupy() {
    fake().Stall(true);
    const int launches = fake().launches;
    Pending pending = StartCall(Call(0, 1));
    EXPECT_TRUE(Eventually([&] { return fake().launches > launches; }));
    return pending;
  }

  // Lets the calls wait together, expects the answer that each gets alone, and counts the batches.
  uint64_t BatchesFor(const std::vector<OpCase>& calls) {
    std::vector<Tensors> alone;
    alone.reserve(calls.size());
    for (const OpCase& call : calls) alone.push_back(Answer(call));
    const v1::MergeUse before = Info().merging();
    Pending first = Occupy();
    std::vector<Pending> pending;
    pending.reserve(calls.size());
    for (const OpCase& call : calls) pending.push_back(StartCall(call));
    fake().Stall(false);
    EXPECT_OK(first.get().status());
    for (size_t i = 0; i < calls.size(); ++i) {
      EXPECT_TRUE(pending[i].get().value() == alone[i]) << calls[i].ToString();
    }
    EXPECT_EQ(Info().merging().calls() - before.calls(), calls.size() + 1);
    return Info().merging().batches() - before.batches() - 1;
  }

 private:
  MadeModel made_{.layers = 4};
  const Folder folder_;
  uint64_t seed_ = 0;
};

TEST_P(Merging, SixtyFourWaitingCallsRunAsOneBatchAndKeepTheirBits) {
  ASSERT_NO_FATAL_FAILURE(ServeMade());
  std::vector<OpCase> calls;
  calls.reserve(64);
  for (int i = 0; i < 64; ++i) {
    calls.push_back(Call(1, 1 + i % 4, i % 5 == 1 ? R"(want: ["x", "weights"])" : ""));
  }
  calls[7].inputs["x"].Set(0, NAN);
  calls[8].inputs["x"].Set(0, INFINITY);
  EXPECT_EQ(BatchesFor(calls), 1);
}

TEST_P(Merging, OnlyCallsOfOneKindAndLayerShareABatch) {
  ASSERT_NO_FATAL_FAILURE(ServeMade());
  std::vector<OpCase> calls;
  for (const int tokens : {2, 3}) {
    OpCase wide = Call(1, tokens);
    wide.inputs["x"] = Random(tokens).Normal(DType::kF16, {tokens, 32});
    calls.insert(calls.end(),
                 {Call(1, tokens), Call(2, tokens), wide, Call(1, tokens, "x_dtype: DTYPE_F32"),
                  WithChoices(Call(1, tokens), 2), WithChoices(Call(1, tokens), 3),
                  WithChoices(Call(1, tokens), 1, DType::kI64)});
  }
  EXPECT_EQ(BatchesFor(calls), 7);
}

TEST_P(Merging, ABatchHasNoMoreTokensThanTheLimit) {
  ASSERT_NO_FATAL_FAILURE(ServeMade());
  EXPECT_EQ(BatchesFor({Call(1, 200), Call(1, 56)}), 1);
  EXPECT_EQ(BatchesFor({Call(1, 200), Call(1, 57), Call(1, 1)}), 2);
  ASSERT_NO_FATAL_FAILURE(ServeMade({.lanes = 1, .max_merged_tokens = 4}));
  EXPECT_EQ(BatchesFor({Call(1, 2), Call(1, 2), Call(1, 1), Call(1, 5)}), 3);
  ASSERT_NO_FATAL_FAILURE(ServeMade({.lanes = 1, .max_merged_tokens = 0}));
  EXPECT_EQ(BatchesFor({Call(1, 1), Call(1, 1), Call(1, 1)}), 3);
}

TEST_P(Merging, ACallInSharedMemoryJoinsToo) {
  ASSERT_NO_FATAL_FAILURE(ServeMade());
  const SharedObject shared(1 << 20);
  const std::string handle = buffers().ImportedHandle(shared.Region());
  const OpCase call = Call(1, 3, R"(want: ["x", "ids"])");
  const Tensors alone = Answer(call);
  Pending first = Occupy();
  Pending other = StartCall(Call(1, 2));
  auto placed =
      std::async(std::launch::async, [&] { return buffers().RunWithin(handle, call, alone); });
  EXPECT_TRUE(Eventually([&] { return Info().queued_calls() == 2; }));
  fake().Stall(false);
  EXPECT_OK(placed.get());
  EXPECT_OK(first.get().status());
  EXPECT_OK(other.get().status());
  EXPECT_EQ(OneLine(Info().merging()), "batches: 3 calls: 4");
}

TEST_P(Merging, ABadCancelledOrExpiredCallHarmsNoOther) {
  ASSERT_NO_FATAL_FAILURE(ServeMade());
  const OpCase good = Call(1, 2);
  const Tensors alone = Answer(good);
  Pending first = Occupy();
  Pending before = StartCall(good);
  EXPECT_TRUE(Fails(StatusOf(Call(1, 2, R"(want: "y")")), StatusCode::kInvalidArgument, "want: "));
  {
    Exchange cancelled(connection(), "/moed.v1.Moe/Forward");
    ASSERT_TRUE(cancelled.Send(RequestOf(good).value()->SerializeAsString()));
    EXPECT_TRUE(Eventually([&] { return Info().queued_calls() == 2; }));
  }
  EXPECT_TRUE(Eventually([&] { return Info().queued_calls() == 1; }));
  Pending after = StartCall(good);
  EXPECT_EQ(Respond(connection(), good, std::chrono::milliseconds(100)).status().code(),
            StatusCode::kDeadlineExceeded);
  EXPECT_TRUE(Eventually([&] { return Info().queued_calls() == 2; }));
  fake().Stall(false);
  EXPECT_TRUE(before.get().value() == alone);
  EXPECT_TRUE(after.get().value() == alone);
  EXPECT_OK(first.get().status());
}

TEST_P(Merging, ABatchThatHasNoRoomRunsItsCallsOneByOne) {
  ASSERT_NO_FATAL_FAILURE(ServeMade({.max_device_bytes = 32 << 20, .lanes = 2}, /*hidden=*/4096));
  // Each token takes half a MiB of scratch, and a lane has 16.
  const auto heavy = [&](int tokens) {
    OpCase call = WithChoices(Call(1, tokens), 64);
    call.inputs["ids"] = HostTensor::Filled(DType::kI32, {tokens, 64}, -1);
    call.inputs["ids"].SetBits(0, 1);
    return call;
  };
  EXPECT_EQ(BatchesFor({heavy(14), heavy(20)}), 2);

  Pending first = Occupy();
  Pending large = StartCall(heavy(40));
  Pending small = StartCall(heavy(1));
  fake().Stall(false);
  EXPECT_TRUE(Fails(large.get().status(), StatusCode::kResourceExhausted, "memory: "));
  EXPECT_OK(small.get().status());
  EXPECT_OK(first.get().status());
}

TEST_P(Merging, ALostDeviceFailsEveryWaitingCall) {
  ASSERT_NO_FATAL_FAILURE(ServeMade());
  std::array pending = {Occupy(), StartCall(Call(1, 1)), StartCall(Call(1, 1)),
                        StartCall(Call(2, 1))};
  fake().lost = true;
  fake().Stall(false);
  for (Pending& call : pending) EXPECT_EQ(call.get().status().code(), StatusCode::kUnavailable);
}

TEST_P(Merging, OverloadIsRefusedAtOnce) {
  ASSERT_NO_FATAL_FAILURE(ServeMade({.lanes = 1, .max_queue = 2}));
  std::array pending = {Occupy(), StartCall(Call(1, 1)), StartCall(Call(2, 1))};
  EXPECT_EQ(Info().running_calls(), 1);
  EXPECT_TRUE(Fails(StatusOf(Call(1, 1)), StatusCode::kResourceExhausted, "queue: 2 calls wait"));
  fake().Stall(false);
  for (Pending& call : pending) EXPECT_OK(call.get().status());
  EXPECT_OK(StatusOf(Call(1, 1)));
}

TEST_P(Merging, DecodingDoesNotWaitBehindLongCalls) {
  ASSERT_NO_FATAL_FAILURE(ServeMade({.lanes = 2, .max_queue = 1}));
  fake().Stall(true);
  std::array pending = {StartCall(WithChoices(Call(1, 2), 65)), StartCall(Call(1, 300)),
                        StartCall(Call(1, 1))};
  EXPECT_EQ(Info().queued_calls(), 1);
  EXPECT_TRUE(Eventually([&] { return fake().launches == 2; }));
  fake().Stall(false);
  for (Pending& call : pending) EXPECT_OK(call.get().status());
}

MOED_TEST_ON(Merging, "fake");

using ManyWorkers = ServerTest;

TEST_P(ManyWorkers, WorkersThatWalkTheLayersGetTheBitsOfALoneOne) {
  constexpr int kWorkers = 24;
  for (const LayerCase& layer : kLayerCases) {
    ASSERT_NO_FATAL_FAILURE(Serve({layer.model()}));
    const v1::Model model = Info().model();
    const HostTensor x = layer.x();
    const auto walk = [&](int worker) {
      std::vector<Tensors> answers;
      for (int step = worker; step < worker + 4; ++step) {
        const int index = model.layers(step % model.layers_size()).index();
        answers.push_back(Answer({"Forward",
                                  absl::StrCat("layer: ", index),
                                  {{"x", x.Rows(step % 16, 1 + worker % 3)}}}));
      }
      return answers;
    };
    std::array<std::future<std::vector<Tensors>>, kWorkers> crowd;
    for (int i = 0; i < kWorkers; ++i) crowd[i] = std::async(std::launch::async, walk, i);
    for (const auto& worker : crowd) worker.wait();
    for (int i = 0; i < kWorkers; ++i) EXPECT_TRUE(crowd[i].get() == walk(i)) << layer.name;
    EXPECT_EQ(Info().merging().calls(), 2 * 4 * kWorkers);
  }
}

MOED_TEST_ON(ManyWorkers, "cpu", "fake", "cuda");

TEST(Bench, WorkersWalkThroughAModelsLayers) {
  Moed moed({"--device=cpu", kAnyPort, "--model=" + kQwen.model()});
  ASSERT_TRUE(moed.Says("loaded layers"));
  ASSERT_TRUE(Eventually([&] { return Health(Connection(moed.Address())) == "SERVING"; }));
  Process bench({ProgramPath("moectl"), "bench", "--server=" + moed.Address(), "--json",
                 "--seconds=8ms", "--filter=forward/T:16,workers:16"});
  ASSERT_EQ(bench.Wait(), 0) << bench.err();
  google::protobuf::ListValue rows;
  ASSERT_TRUE(google::protobuf::util::JsonStringToMessage(bench.out(), &rows).ok());
  const auto figure = [&](int row, const char* name) {
    return rows.values().at(row).struct_value().fields().at(name).number_value();
  };
  EXPECT_GT(figure(0, "device_p50_us"), 0);
  EXPECT_DOUBLE_EQ(figure(1, "tokens_per_s") * 2, figure(1, "calls_per_s"));
  EXPECT_GE(figure(1, "calls_per_batch"), 1);
  EXPECT_LE(figure(1, "calls_per_batch"), 16);
}

// Workers that a device serves in turns. Those of one turn are back for the turn after the next.
class Turns {
 public:
  struct Worker {
    int position = 0;
    int stride = 1;  // 0 for one that calls the same layer again and again
    int64_t back = 0;
  };

  Turns(int layers, std::vector<Worker> workers) : layers_(layers), workers_(std::move(workers)) {}

  // Returns how many workers it served.
  int Next() {
    std::map<int, int64_t> waited;
    for (const Worker& worker : workers_) {
      if (worker.back > turn_) continue;
      waited[worker.position] = std::max(waited[worker.position], turn_ - worker.back);
      longest_wait_ = std::max(longest_wait_, turn_ - worker.back);
    }
    std::vector<server::WaitingLayer> waiting;
    waiting.reserve(waited.size());
    for (const auto& [position, turns] : waited) waiting.push_back({position, turns});
    const int position = waiting.empty() ? -1 : server::NextLayer(waiting, layers_);
    int served = 0;
    for (Worker& worker : workers_) {
      if (worker.back > turn_ || worker.position != position) continue;
      worker = {(position + worker.stride) % layers_, worker.stride, turn_ + 2};
      ++served;
    }
    ++turn_;
    return served;
  }

  int64_t longest_wait() const { return longest_wait_; }

 private:
  const int layers_;
  std::vector<Worker> workers_;
  int64_t turn_ = 0;
  int64_t longest_wait_ = 0;
};

TEST(LayerOrder, ScatteredWorkersEndUpInTwoGroups) {
  Random random(1);
  for (const int layers : {2, 12, 58, 100}) {
    std::vector<Turns::Worker> workers(64);
    for (Turns::Worker& worker : workers) worker.position = random.Int(0, layers - 1);
    Turns turns(layers, workers);
    for (int turn = 0; turn < 4 * layers; ++turn) turns.Next();
    EXPECT_EQ(turns.Next() + turns.Next(), 64) << layers;
  }
}

TEST(LayerOrder, CallersThatStayBehindStarveNobody) {
  Turns turns(48, {{0, 0}, {1, 0}, {2, 0}, {9, 0}, {5, 1}});
  for (int turn = 0; turn < 500; ++turn) turns.Next();
  EXPECT_LE(turns.longest_wait(), server::Patience(5) + 5);
}

TEST(ReturningCallers, AreAwaitedBrieflyAndOnlyWhileTheyComeBackSoon) {
  using std::chrono::milliseconds;
  server::ReturningCallers callers;
  server::Clock::time_point now;
  // Says whether the first caller to come back waits for the last, who comes after `turnaround`.
  const auto turn = [&](int calls, milliseconds turnaround) {
    callers.BatchEnded(calls, milliseconds(8), now += milliseconds(8));
    callers.CallCame(now);
    const bool waits = callers.WorthWaiting(now);
    EXPECT_FALSE(callers.WorthWaiting(now + milliseconds(2)));
    now += turnaround;
    for (int call = 1; call < calls; ++call) callers.CallCame(now);
    EXPECT_FALSE(callers.WorthWaiting(now));
    return waits;
  };
  EXPECT_FALSE(turn(4, milliseconds(1)));
  EXPECT_TRUE(turn(4, milliseconds(1)));
  EXPECT_FALSE(turn(1, milliseconds(1)));
  EXPECT_TRUE(turn(4, milliseconds(3)));
  EXPECT_TRUE(turn(4, milliseconds(3)));
  EXPECT_FALSE(turn(4, milliseconds(3)));
}

}  // namespace
}  // namespace moed::test
