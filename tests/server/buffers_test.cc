// Server buffers: their bytes, their bounds, and how long they live.
#include <atomic>
#include <cstring>
#include <set>
#include <thread>

#include "moed/tests/reference/random.h"
#include "moed/tests/server/buffer_calls.h"
#include "moed/tests/server/fixture.h"
#include "moed/v1/ops.pb.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using reference::HostTensor;
using reference::Random;

// Copies `bytes` from one slice to another.
OpCase CopyCase(const std::string& from, const std::string& to, int bytes) {
  return {"SortChunks",
          R"(sizes { shape: 1 ints: 1 } order { shape: 1 ints: 0 } want: "y")" +
              InBuffer("x", "dtype: DTYPE_U8 shape: [1, " + std::to_string(bytes) + "]", from) +
              Into("y", to)};
}

using Buffers = ServerTest;

TEST_P(Buffers, StartAsZerosAndKeepWhatIsWritten) {
  for (const int size : {8, 70001, (9 << 20) + 3}) {
    EXPECT_OK(buffers().Delete(buffers().NewHandleWith(std::string(size, kForeignByte))));
    const std::string handle = buffers().NewHandle(size);
    const std::string data = Random(size).AnyBits(DType::kU8, {size - 5}).bytes();
    EXPECT_OK(buffers().Write(Slice(handle, 3), data));
    EXPECT_TRUE(buffers().Bytes(Slice(handle)) == std::string(3, 0) + data + std::string(2, 0));
    EXPECT_EQ(buffers().Bytes(Slice(handle, 4, 2)), data.substr(1, 2));
    EXPECT_EQ(buffers().Bytes(Slice(handle, size)), "");
  }
}

TEST_P(Buffers, HoldAnyInputAndOutputOfAnyOpAtOddOffsets) {
  const std::string handle = buffers().NewHandle(8 << 20);
  for (const auto& [tokens, width] : {std::pair(0, 8), {3, 1368}, {21, 46}, {300, 64}}) {
    for (const OpCase& call : EachOp(tokens, width, tokens)) {
      const reference::Tensors expected = Answer(call);
      if (tokens == 21) Soil(kForeignByte);
      EXPECT_OK(buffers().RunWithin(handle, call, expected)) << call.ToString();
    }
  }
  const OpCase call = EveryInputAndOutput(21);
  const reference::Tensors expected = Answer(call);
  for (int turn = 0; turn < 3; ++turn) {
    Soil(kForeignByte);
    EXPECT_OK(buffers().RunWithin(handle, call, expected)) << "turn " << turn;
  }
}

TEST_P(Buffers, KeepRowsAndPlanBetweenDispatchAndUnpermute) {
  const std::string y = Slice(buffers().NewHandle(1 << 20));
  const std::string plan = buffers().NewHandle(1024);
  OpCase unpermute{"Unpermute",
                   InBuffer("y", "shape: [128, 64] dtype: DTYPE_BF16", y) +
                       InBuffer("slot_rows", "shape: [16, 8] dtype: DTYPE_I32", Slice(plan)) +
                       InBuffer("weights", "shape: [16, 8] dtype: DTYPE_F32", Slice(plan, 512))};
  for (int seed = 0; seed < 4; ++seed) {
    OpCase dispatch = RouteCase(16, seed, R"(want: ["y", "slot_rows", "weights"])");
    dispatch.method = "Dispatch";
    dispatch.inputs["x"] = Random(seed).Normal(DType::kBF16, {16, 64});
    const OpCase sent_back{"Unpermute", "", Answer(dispatch)};
    dispatch.text +=
        Into("y", y) + Into("slot_rows", Slice(plan)) + Into("weights", Slice(plan, 512));
    ASSERT_OK(StatusOf(dispatch));
    EXPECT_OK(CheckAnswer(sent_back, Answer(unpermute))) << "seed " << seed;
  }
  EXPECT_EQ(Info().graphs().replays(), HasGraphs() ? 6 : 0);
}

TEST_P(Buffers, LoadIsCountedAndRowsAreTrimmedWhenTheirCountsGoToABuffer) {
  const std::string handle = buffers().NewHandle(4096);
  const OpCase call =
      RouteCase(5, 1,
                R"(load_counter: "a" layout { align: 8 } want: "row_tokens")" +
                    Into("expert_load", Slice(handle)) + Into("num_rows", Slice(handle, 2048)));
  const absl::StatusOr<MessagePointer> response = Respond(connection(), call);
  ASSERT_OK(response.status());
  const absl::StatusOr<reference::Tensors> got =
      TensorsOf(**response, buffers().Bytes(Slice(handle)));
  ASSERT_OK(got.status());
  EXPECT_EQ(got->at("row_tokens").size(), got->at("num_rows").Index(0));
  v1::GetLoadResponse load;
  ASSERT_OK(connection().Call("GetLoad", v1::GetLoadRequest(), load));
  const auto& counts = load.counters(0).counts();
  EXPECT_EQ(std::vector<double>(counts.begin(), counts.end()), got->at("expert_load").Values());
}

TEST_P(Buffers, LoadInABufferIsAddedToAndACounterGetsEachCallOnce) {
  const std::array<int64_t, 3> start = {100, 200, int64_t{1} << 40};
  const std::string bytes(reinterpret_cast<const char*>(start.data()), sizeof(start));
  const SharedObject shared(4096);
  for (const std::string& handle :
       {buffers().NewHandle(4096), buffers().ImportedHandle(shared.Region())}) {
    const std::string slice = Slice(handle, 8, bytes.size());
    ASSERT_OK(buffers().Write(slice, bytes));
    const OpCase call{"Route", R"(load_counter: "a" router { top_k: 2 }
                                  logits { shape: [2, 3] floats: [1, 0, 2, 0, 1, 2] })" +
                                   Into("expert_load", slice)};
    const auto client = [&] {
      for (int turn = 0; turn < 10; ++turn) EXPECT_OK(StatusOf(call));
    };
    std::array clients = {std::jthread(client), std::jthread(client)};
    for (std::jthread& each : clients) each.join();
    std::array<int64_t, 3> sums{};
    buffers().Bytes(slice).copy(reinterpret_cast<char*>(sums.data()), sizeof(sums));
    EXPECT_EQ(sums, (std::array{start[0] + 20, start[1] + 20, start[2] + 40}));
  }
  v1::GetLoadResponse load;
  ASSERT_OK(connection().Call("GetLoad", v1::GetLoadRequest(), load));
  EXPECT_EQ(OneLine(load.counters(0)), R"(name: "a" counts: 40 counts: 40 counts: 80 calls: 40)");
}

TEST_P(Buffers, EverySliceIsCheckedAndARefusedCallWritesNothing) {
  const std::string data(64, 'a');
  const std::string handle = buffers().NewHandleWith(data);
  const std::string other = Slice(buffers().NewHandle(64));
  for (const std::string& slice :
       {Slice(handle, 65), Slice(handle, 60, 5), Slice(handle, 8, UINT64_MAX - 3),
        Slice(handle, UINT64_MAX - 3, 8), Slice(handle, uint64_t{1} << 32, 8)}) {
    SCOPED_TRACE(slice);
    EXPECT_TRUE(Fails(buffers().Read(slice).status(), StatusCode::kInvalidArgument, "slice."));
    EXPECT_TRUE(Fails(buffers().Write(slice, "b"), StatusCode::kInvalidArgument, "slice."));
    EXPECT_TRUE(
        Fails(StatusOf(CopyCase(slice, other, 1)), StatusCode::kInvalidArgument, "x.buffer."));
    EXPECT_TRUE(
        Fails(StatusOf(CopyCase(other, slice, 1)), StatusCode::kInvalidArgument, "into[y]."));
  }
  const std::vector<std::pair<OpCase, std::string>> calls = {
      {CopyCase(Slice(handle, 60), other, 5), "x.buffer: has 4 bytes"},
      {CopyCase(other, Slice(handle, 0, 4), 5), "into[y]: has 4 bytes"},
      {CopyCase(Slice(handle), Slice(handle, 7), 8), "into[y]: overlaps x.buffer by 1"},
      {RouteCase(1, 1, Into("ids", Slice(handle)) + Into("weights", Slice(handle, 28))),
       "into[weights]: overlaps into[ids]"},
      {RouteCase(1, 1, Into("ids", Slice(handle, 2))), "into[ids].offset"},
      {RouteCase(1, 1, Into("counts", Slice(handle))), "into: \"counts\""},
      {RouteCase(1, 1,
                 Into("ids", Slice(handle)) + "load_counter: \"" + std::string(129, 'a') + "\""),
       "load_counter"},
      {{"Quantize", InBuffer("x", "shape: [1, 1]", other)}, "x.dtype"},
      {{"Plan", "layout { num_experts: 1 rows: 1 } ids { shape: [2, 1] ints: [0, 0] }" +
                    Into("slot_rows", Slice(handle))},
       "layout.rows"}};
  for (const auto& [call, field] : calls) {
    EXPECT_TRUE(Fails(StatusOf(call), StatusCode::kInvalidArgument, field));
  }
  EXPECT_TRUE(
      Fails(buffers().Write(Slice(handle, 60), "bbbbb"), StatusCode::kInvalidArgument, "slice"));
  EXPECT_EQ(buffers().Bytes(Slice(handle)), data);
  EXPECT_OK(StatusOf(CopyCase(Slice(handle), Slice(handle, 8), 8)));
}

TEST_P(Buffers, HandlesAreRandomAndDieWithTheirServer) {
  std::set<std::string> halves;
  std::string handle;
  for (int i = 0; i < 8; ++i) {
    handle = buffers().NewHandle(8);
    ASSERT_EQ(handle.size(), 32);
    halves.insert({handle.substr(0, 16), handle.substr(16)});
  }
  EXPECT_EQ(halves.size(), 16);
  Restart({.lanes = 1});
  const std::string live = Slice(buffers().NewHandle(8));
  const std::vector<std::pair<absl::Status, std::string>> results = {
      {buffers().Read(Slice(handle)).status(), "slice.handle"},
      {buffers().Write(Slice(handle), "a"), "slice.handle"},
      {buffers().Export(handle).status(), "handle"},
      {buffers().Delete(handle), "handle"},
      {StatusOf(CopyCase(Slice(handle), live, 1)), "x.buffer.handle"},
      {StatusOf(CopyCase(live, Slice(handle), 1)), "into[y].handle"}};
  for (const auto& [status, field] : results) {
    EXPECT_TRUE(Fails(status, StatusCode::kNotFound, field));
    EXPECT_FALSE(absl::StrContains(status.message(), handle)) << "the log would show it";
  }
}

TEST_P(Buffers, StayWithinTheirQuotas) {
  Restart(
      {.max_message_bytes = 1 << 20, .lanes = 1, .max_buffer_bytes = 8 << 20, .max_buffers = 2});
  const auto create = [&](const std::string& text) { return buffers().Create(text).status(); };
  const std::string first = buffers().NewHandle(6 << 20);
  EXPECT_TRUE(Fails(create("size: 2097153"), StatusCode::kResourceExhausted, "size: "));
  EXPECT_TRUE(
      Fails(create("size: 18446744073709551615"), StatusCode::kResourceExhausted, "size: "));
  EXPECT_TRUE(Fails(create("size: 0"), StatusCode::kInvalidArgument, "size: "));
  for (const std::string lease : {"0", "-1", "nan", "inf", "86401"}) {
    EXPECT_TRUE(Fails(create("size: 1 lease_seconds: " + lease), StatusCode::kInvalidArgument,
                      "lease_seconds: "));
  }
  EXPECT_TRUE(
      Fails(buffers().Read(Slice(first)).status(), StatusCode::kResourceExhausted, "slice: "));
  EXPECT_OK(create("size: 2097152"));
  EXPECT_TRUE(Fails(create("size: 1"), StatusCode::kResourceExhausted, "handle: "));
  EXPECT_EQ(OneLine(Info().buffers()), "buffers: 2 buffer_bytes: 8388608");
  EXPECT_OK(buffers().Delete(first));
  EXPECT_OK(create("size: 6291456"));
}

TEST_P(Buffers, AnExportKeepsTheMemoryOfADeletedHandle) {
  const std::string handle = buffers().NewHandleWith("rows");
  const absl::StatusOr<v1::ExportBufferResponse> exported = buffers().Export(handle);
  ASSERT_OK(exported.status());
  EXPECT_EQ(exported->region().has_cuda_ipc(), HasGraphs());
  EXPECT_OK(buffers().Delete(handle));
  EXPECT_TRUE(Fails(buffers().Delete(handle), StatusCode::kNotFound, "handle"));
  EXPECT_EQ(buffers().Bytes(Slice(exported->buffer().handle())), "rows");
  EXPECT_OK(buffers().Delete(exported->buffer().handle()));
  EXPECT_EQ(OneLine(Info().buffers()), "");
}

TEST_P(Buffers, GraphsDieWithABufferDeletedStraightAfterACall) {
  for (const std::string data : {"first", "again"}) {
    const std::string from = buffers().NewHandleWith(data);
    const std::string to = buffers().NewHandle(5);
    for (int turn = 0; turn < 3; ++turn) EXPECT_OK(StatusOf(CopyCase(Slice(from), Slice(to), 5)));
    EXPECT_OK(buffers().Delete(from));
    EXPECT_EQ(Info().graphs().cached(), 0);
    EXPECT_EQ(fake().graphs_at_last_free, 0);
    EXPECT_EQ(buffers().Bytes(Slice(to)), data);
  }
  EXPECT_EQ(Info().graphs().replays(), HasGraphs() ? 2 : 0);
}

TEST_P(Buffers, DeletingWhileClientsCallGivesEachTheAnswerOrNotFound) {
  const HostTensor x = Random(1).Normal(DType::kF32, {64, 1024});
  const reference::Tensors expected = Answer({"Quantize", "", {{"x", x}}});
  for (int round = 0; round < 6; ++round) {
    const std::string handle = buffers().NewHandleWith(x.bytes());
    const OpCase call{"Quantize",
                      InBuffer("x", "shape: [64, 1024] dtype: DTYPE_F32", Slice(handle))};
    std::atomic<int> calls = 0;
    const auto call_until_gone = [&] {
      absl::StatusOr<reference::Tensors> got;
      for (; (got = Send(connection(), call)).ok(); ++calls) EXPECT_TRUE(*got == expected);
      EXPECT_TRUE(Fails(got.status(), StatusCode::kNotFound, "x.buffer.handle"));
    };
    const std::array clients = {std::jthread(call_until_gone), std::jthread(call_until_gone),
                                std::jthread(call_until_gone)};
    EXPECT_TRUE(Eventually([&] { return calls > 2 * round; }));
    EXPECT_OK(buffers().Delete(handle));
  }
  EXPECT_EQ(OneLine(Info().buffers()), "");
  EXPECT_EQ(Info().graphs().cached(), 0);
}

TEST_P(Buffers, AnUnusedHandleExpiresAndItsMemoryComesBack) {
  const absl::StatusOr<v1::Buffer> brief = buffers().Create("size: 8 lease_seconds: 0.05");
  ASSERT_OK(brief.status());
  EXPECT_EQ(brief->lease_seconds(), 0.05);
  EXPECT_EQ(brief->server_id(), Info().server_id());
  EXPECT_TRUE(Eventually([&] { return OneLine(Info().buffers()) == "expired_handles: 1"; }));
  EXPECT_TRUE(
      Fails(buffers().Read(Slice(brief->handle())).status(), StatusCode::kNotFound, "slice"));
}

MOED_TEST_ON(Buffers, "cpu", "fake", "cuda");

using BufferLifetime = Buffers;

TEST_P(BufferLifetime, UseRenewsTheLease) {
  Restart({.lanes = 1, .lease_seconds = 2});
  const std::string used = buffers().NewHandle(8);
  buffers().NewHandle(8);
  EXPECT_TRUE(Eventually([&] {
    return !buffers().Read(Slice(used, 0, 0)).ok() || Info().buffers().expired_handles() > 0;
  }));
  EXPECT_OK(buffers().Read(Slice(used)).status());
}

TEST_P(BufferLifetime, OneDeletedDuringACallLastsUntilItsEnd) {
  const std::string from = buffers().NewHandleWith("rows");
  const std::string to = buffers().NewHandle(4);
  fake().Stall(true);
  std::jthread client([&] { EXPECT_OK(StatusOf(CopyCase(Slice(from), Slice(to), 4))); });
  EXPECT_TRUE(Eventually([&] { return Info().running_calls() == 1; }));
  EXPECT_OK(buffers().Delete(from));
  EXPECT_EQ(OneLine(Info().buffers()), "buffers: 1 buffer_bytes: 8");
  fake().Stall(false);
  client.join();
  EXPECT_EQ(OneLine(Info().buffers()), "buffers: 1 buffer_bytes: 4");
  EXPECT_EQ(buffers().Bytes(Slice(to)), "rows");
}

TEST_P(BufferLifetime, AFullDeviceFailsOneAndALostDeviceEndsHealth) {
  fake().largest_allocation = 100;
  EXPECT_TRUE(
      Fails(buffers().Create("size: 101").status(), StatusCode::kResourceExhausted, "memory: "));
  EXPECT_EQ(OneLine(Info().buffers()), "");
  EXPECT_OK(buffers().Create("size: 100").status());
  fake().lost = true;
  EXPECT_TRUE(
      Fails(buffers().Create("size: 1").status(), StatusCode::kUnavailable, "the device is lost"));
  EXPECT_EQ(Health(connection()), "NOT_SERVING");
}

TEST_P(BufferLifetime, AnImportOnALostDeviceDoesNotBlameTheClient) {
  fake().lost = true;
  EXPECT_TRUE(Fails(buffers().Import("region { cuda_ipc { size: 1 } }").status(),
                    StatusCode::kUnavailable, "the device is lost"));
  EXPECT_EQ(Health(connection()), "NOT_SERVING");
}

MOED_TEST_ON(BufferLifetime, "fake");

using FullBatchInBuffers = Buffers;

// The rows have more than 2^31 elements and 2^32 bytes, and the plan lies behind them.
TEST_P(FullBatchInBuffers, LargeOffsetsPassThirtyTwoBits) {
  constexpr int kTokens = 37450;
  constexpr uint64_t kBytes = uint64_t{kTokens} * 7168 * 2;
  Restart({.lanes = 1, .max_buffer_bytes = uint64_t{6} << 30});
  std::string x(kBytes, 0);
  // Each token has 1 in two columns that name it, and 0 elsewhere.
  const auto one_at = [&](int token, int column) {
    x.replace((token * 7168L + column) * 2, 2, "\x80\x3F");
  };
  for (int token = 0; token < kTokens; ++token) {
    one_at(token, token % 4096);
    one_at(token, 7167 - token / 4096);
  }
  const std::string tokens = Slice(buffers().NewHandleWith(x));
  const std::string rows = buffers().NewHandle(8 * kBytes + (2 << 20));
  ASSERT_OK(
      StatusOf({"Permute",
                R"(layout { num_experts: 256 } want: "y")" +
                    InBuffer("x", "shape: [37450, 7168] dtype: DTYPE_BF16", tokens) +
                    Into("y", Slice(rows)) + Into("slot_rows", Slice(rows, 8 * kBytes)),
                {{"ids", Random(1).Ids(DType::kI32, kTokens, 8, 256, reference::Load::kEven)}}}));
  const std::string sums = Slice(buffers().NewHandle(kBytes));
  ASSERT_OK(StatusOf(
      {"Unpermute",
       InBuffer("y", "shape: [299600, 7168] dtype: DTYPE_BF16", Slice(rows)) +
           InBuffer("slot_rows", "shape: [37450, 8] dtype: DTYPE_I32", Slice(rows, 8 * kBytes)) +
           Into("x", sums),
       {{"weights", HostTensor::Filled(DType::kF32, {kTokens, 8}, 0.125)}}}));
  EXPECT_TRUE(buffers().Bytes(sums) == x);
}

MOED_TEST_ON(FullBatchInBuffers, "cpu", "cuda");

}  // namespace
}  // namespace moed::test
