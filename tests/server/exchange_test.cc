// The Exchange stream, and clients that send badly or do not read.
#include <list>
#include <thread>

#include "moed/tests/server/buffer_calls.h"
#include "moed/tests/server/fixture.h"
#include "moed/tests/server/frozen_client.h"
#include "moed/v1/moe.pb.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using google::protobuf::FieldDescriptor;

std::string Message(const std::string& text) {
  v1::ExchangeRequest request;
  EXPECT_OK(MergeText(text, request));
  return request.SerializeAsString();
}

std::string Message(uint64_t id, const OpCase& call) {
  const MessagePointer op = RequestOf(call).value();
  v1::ExchangeRequest request;
  request.set_id(id);
  for (int i = 0; i < request.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = request.GetDescriptor()->field(i);
    if (field->message_type() != op->GetDescriptor()) continue;
    request.GetReflection()->MutableMessage(&request, field)->CopyFrom(*op);
  }
  return request.SerializeAsString();
}

v1::ExchangeResponse Next(Exchange& stream) {
  v1::ExchangeResponse response;
  EXPECT_TRUE(stream.Receive(response));
  return response;
}

absl::Status ErrorOf(const v1::ExchangeResponse& response) {
  return {static_cast<StatusCode>(response.error().code()), response.error().message()};
}

absl::Status CheckResponse(const v1::ExchangeResponse& response, uint64_t id, const OpCase& call) {
  if (response.has_error()) return ErrorOf(response);
  const FieldDescriptor* field =
      response.GetDescriptor()->FindFieldByNumber(response.result_case());
  if (response.id() != id || field == nullptr) return absl::DataLossError("another's response");
  const absl::StatusOr<reference::Tensors> got =
      TensorsOf(response.GetReflection()->GetMessage(response, field));
  return got.ok() ? CheckAnswer(call, *got) : got.status();
}

using Streams = ServerTest;

TEST_P(Streams, RunEveryOpPipelinedAndInOrder) {
  std::vector<OpCase> calls;
  for (const int tokens : {300, 0, 3, 3, 3}) {
    for (OpCase& call : EachOp(tokens, 160, calls.size())) calls.push_back(std::move(call));
  }
  Exchange stream(unix_connection());
  std::jthread sender([&] {
    for (size_t i = 0; i < calls.size(); ++i) EXPECT_TRUE(stream.Send(Message(~i, calls[i])));
  });
  for (size_t i = 0; i < calls.size(); ++i) {
    EXPECT_OK(CheckResponse(Next(stream), ~i, calls[i])) << calls[i].ToString();
  }
  sender.join();
  EXPECT_OK(stream.Finish());
}

TEST_P(Streams, SpinningThreadsServeStreamsAndCallsTogether) {
  RestartWith({.limits = {.lanes = 2}, .spin_threads = 3});
  const OpCase call = PermuteCase(20, 2048, 1);
  const auto client = [&] {
    Exchange stream(unix_connection());
    for (int id = 0; id < 4; ++id) {
      stream.Send(Message(id, call));
      EXPECT_OK(CheckResponse(Next(stream), id, call));
      EXPECT_OK(Check(call));
    }
    EXPECT_OK(stream.Finish());
  };
  std::list<Exchange> crowd;  // brings in a second poller
  for (const size_t idle : {0, 16}) {
    while (crowd.size() < idle) {
      crowd.emplace_back(connection()).Send("");
      Next(crowd.back());
    }
    const std::array clients = {std::jthread(client), std::jthread(client), std::jthread(client)};
  }
}

TEST_P(Streams, AMessageSeesWhatEarlierOnesLeftInBuffers) {
  const std::string handle = BufferCalls(connection()).NewHandle(4);
  Exchange stream(connection());
  stream.Send(Message("id: 1 write_buffer { data: \"ab\" slice { " + Slice(handle) + " } }"));
  stream.Send(
      Message(2, {"SortChunks", "sizes { shape: 2 ints: [1, 1] } order { shape: 2 ints: [1, 0] }" +
                                    InBuffer("x", "shape: [2, 1] dtype: DTYPE_U8", Slice(handle)) +
                                    Into("y", Slice(handle, 2))}));
  stream.Send(Message("id: 3 read_buffer { slice { " + Slice(handle) + " } }"));
  stream.Send(Message("id: 4"));
  EXPECT_EQ(OneLine(Next(stream)), "id: 1 write_buffer { }");
  EXPECT_EQ(Next(stream).sort_chunks().y().buffer().offset(), 2);
  EXPECT_EQ(Next(stream).read_buffer().data(), "abba");
  EXPECT_EQ(OneLine(Next(stream)), "id: 4");
}

// Swaps two bytes of a buffer into another place. An `order` past 1 fails on the device.
OpCase Swap(const std::string& from, const std::string& to, const std::string& order = "[1, 0]") {
  return {"SortChunks", "sizes { shape: 2 ints: [1, 1] } order { shape: 2 ints: " + order + " }" +
                            InBuffer("x", "shape: [2, 1] dtype: DTYPE_U8", from) + Into("y", to)};
}

TEST_P(Streams, AMessageDoesNotReadWhatAFailedOneLeftUnwritten) {
  const std::string handle = buffers().NewHandleWith("abcdefgh");
  const auto pair = [&](int index) { return Slice(handle, index * uint64_t{2}, 2); };
  // One fails before it has opened its output, and the other while it runs.
  for (const std::string bad_order : {"[0]", "[0, 7]"}) {
    Exchange stream(connection());
    const auto call = [&](const OpCase& op) {
      stream.Send(Message(1, op));
      return ErrorOf(Next(stream));
    };
    EXPECT_TRUE(
        Fails(call(Swap(pair(0), pair(1), bad_order)), StatusCode::kInvalidArgument, "order"));
    for (const std::string& stale : {pair(1), Slice(handle, 3, 2), pair(3)}) {
      EXPECT_TRUE(Fails(call(Swap(stale, stale == pair(3) ? pair(2) : pair(3))),
                        StatusCode::kFailedPrecondition, "x.buffer: is stale"));
    }
    stream.Send(Message("read_buffer { slice { " + pair(2) + " } }"));
    EXPECT_TRUE(Fails(ErrorOf(Next(stream)), StatusCode::kFailedPrecondition, "slice: is stale"));
    EXPECT_OK(buffers().Read(pair(1)).status());  // not on that stream

    // A write from the stream or from elsewhere makes its own bytes fresh.
    EXPECT_OK(call(Swap(pair(0), pair(3))));
    EXPECT_OK(buffers().Write(Slice(handle, 2), "x"));
    EXPECT_FALSE(call(Swap(pair(1), pair(2))).ok());
    EXPECT_OK(buffers().Write(Slice(handle, 3), "y"));
    EXPECT_OK(call(Swap(pair(1), pair(2))));
    stream.Send(Message("read_buffer { slice { " + Slice(handle) + " } }"));
    EXPECT_EQ(Next(stream).read_buffer().data(), "abxyyxba");
  }
}

TEST_P(Streams, AFailedWriteOrAnUnreadableMessageAlsoLeavesBuffersStale) {
  Restart({.lanes = 1, .max_host_bytes = 8 << 10});
  const std::string handle = buffers().NewHandle(16 << 10);
  Exchange stream(connection());
  const auto call = [&](const std::string& message) {
    stream.Send(message);
    return ErrorOf(Next(stream));
  };
  const auto read = [&](uint64_t offset) {
    return call(Message("read_buffer { slice { " + Slice(handle, offset, 1) + " } }"));
  };
  const std::string write = Message("write_buffer { data: \"" + std::string(8100, 'a') +
                                    "\" slice { " + Slice(handle) + " } }");
  EXPECT_TRUE(Fails(call(write), StatusCode::kResourceExhausted, "request"));
  EXPECT_TRUE(Fails(read(8099), StatusCode::kFailedPrecondition, "slice: is stale"));
  EXPECT_OK(read(8100));
  EXPECT_TRUE(Fails(call("\xFF\xFF"), StatusCode::kInvalidArgument, "request"));
  EXPECT_TRUE(Fails(read(8100), StatusCode::kFailedPrecondition, "slice: may be stale"));
}

TEST_P(Streams, ABadMessageGetsItsOwnErrorAndTheStreamGoesOn) {
  Restart({.lanes = 1, .max_host_bytes = 1 << 20});
  const OpCase good = RouteCase(4, 1);
  std::string accents;
  for (int i = 0; i < 1000; ++i) accents += "é";
  const std::vector<std::tuple<std::string, StatusCode, std::string>> messages = {
      {Message(7, {"Route", ""}), StatusCode::kInvalidArgument, "logits"},
      {Message(7, RouteCase(1, 1, "want: \"a" + accents + "\"")), StatusCode::kInvalidArgument,
       "want"},
      {Message(7,
               {"Unpermute", "y { shape: [1, 1] floats: 1 } slot_rows { shape: [1, 1] ints: 1 }"}),
       StatusCode::kInvalidArgument, "slot_rows"},
      {Message("id: 7") + std::string("\x72\0", 2), StatusCode::kInvalidArgument, "op"},
      {Message("id: 7 read_buffer {}"), StatusCode::kNotFound, "slice.handle"},
      {Message(7, good).substr(0, 100), StatusCode::kInvalidArgument, "request"},
      {Message("id: 7") + "\xFF\xFF", StatusCode::kInvalidArgument, "request"},
      {Message(7, RouteCase(1, 1, "want: \"" + std::string(40000, 'a') + "\"")),
       StatusCode::kResourceExhausted, "request"}};
  Exchange stream(connection());
  for (const auto& [message, code, field] : messages) {
    stream.Send(message);
    stream.Send(Message(8, good));
    const v1::ExchangeResponse response = Next(stream);
    EXPECT_TRUE(Fails(ErrorOf(response), code, field));
    EXPECT_EQ(response.id(), 7) << field;
    EXPECT_OK(CheckResponse(Next(stream), 8, good));
  }
  EXPECT_OK(stream.Finish());
}

TEST_P(Streams, TheirNumberIsLimitedAndACancelledOneMakesRoom) {
  Restart({.lanes = 1, .max_exchanges = 1});
  {
    Exchange first(connection());
    first.Send(Message("id: 1"));
    EXPECT_EQ(Next(first).id(), 1);
    EXPECT_TRUE(
        Fails(Exchange(connection()).Finish(), StatusCode::kResourceExhausted, "exchange: "));
  }
  EXPECT_TRUE(Eventually([&] { return Info().open_exchanges() == 0; }));
  EXPECT_OK(Exchange(connection()).Finish());
}

TEST_P(Streams, AClientThatStopsReadingHoldsUpNobody) {
  Restart({.lanes = 1, .max_host_bytes = 12 << 20});
  const Connection slow(address(), {.fixed_window = true});
  const OpCase large = FixedRows(8 << 10);
  {
    Exchange stream(slow);
    for (int id = 0; id < 4; ++id) stream.Send(Message(id, large));
    EXPECT_TRUE(Eventually([&] { return Info().host_bytes() > 0 && Info().running_calls() == 0; }));
    for (const Connection* other : {&connection(), &slow}) {
      EXPECT_OK(SendAndCheck(*other, PermuteCase(40, 64, 1)));
    }
    // It holds one response, which counts against the limit.
    EXPECT_TRUE(Fails(StatusOf(large), StatusCode::kResourceExhausted, "response: "));
    EXPECT_LT(Info().host_bytes(), 9 << 20);
  }
  EXPECT_TRUE(Eventually([&] { return Info().host_bytes() == 0 && Info().open_exchanges() == 0; }));
  EXPECT_OK(StatusOf(large));
}

MOED_TEST_ON(Streams, "cpu", "fake", "cuda");

using SlowStreams = ServerTest;

TEST_P(SlowStreams, OneThatIsNotReadIsEnded) {
  Restart({.lanes = 1, .send_timeout_seconds = 1});
  const Connection slow(address(), {.fixed_window = true});
  Exchange stream(slow);
  stream.Send(Message(1, FixedRows(900)));
  EXPECT_TRUE(Eventually([&] { return Info().host_bytes() > 0; }));
  EXPECT_TRUE(Eventually([&] { return Info().open_exchanges() == 0; }));
  EXPECT_EQ(Info().host_bytes(), 0);
  EXPECT_FALSE(stream.Finish().ok());
}

TEST_P(SlowStreams, AnUnreadAnswerGivesWayToCallsThatLackMemory) {
  Restart({.lanes = 1, .max_host_bytes = 12 << 20, .send_timeout_seconds = 20});
  const Connection slow(address(), {.fixed_window = true});
  const OpCase large = FixedRows(8 << 10);
  Exchange stream(slow);
  stream.Send(Message(1, large));
  ASSERT_TRUE(Eventually([&] { return Info().host_bytes() > 0 && Info().running_calls() == 0; }));
  // Its own time, of 28 seconds, would not be up after this many tries.
  int tries = 0;
  for (; tries < 60 && !StatusOf(large).ok(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }
  EXPECT_GT(tries, 0);
  EXPECT_LT(tries, 60);
}

TEST_P(SlowStreams, AFrozenClientWithAFullSocketIsCutOff) {
  for (const bool over_tcp : {false, true}) {
    Restart({.lanes = 1, .send_timeout_seconds = 1});
    const std::string slice = Slice(BufferCalls(connection()).NewHandle(900 << 10));
    v1::ReadBufferRequest read;
    ASSERT_OK(MergeText("slice { " + slice + " }", read));
    const FrozenClient client(over_tcp ? address() : server().addresses().back(),
                              "/moed.v1.Moe/ReadBuffer", read.SerializeAsString(), /*calls=*/16);
    EXPECT_TRUE(Eventually([&] { return Info().host_bytes() > 4 << 20; }));
    EXPECT_TRUE(Eventually([&] { return Info().host_bytes() == 0; }));
  }
}

TEST_P(SlowStreams, QueuedMessagesOfACancelledOneNeverReachTheDevice) {
  Restart({.lanes = 1});
  fake().Stall(true);
  std::jthread running([&] { EXPECT_OK(Check(RouteCase(1, 1))); });
  EXPECT_TRUE(Eventually([&] { return Info().running_calls() == 1; }));
  {
    Exchange stream(connection());
    for (int id = 0; id < 4; ++id) stream.Send(Message(id, RouteCase(1, 1)));
    EXPECT_TRUE(Eventually([&] { return Info().queued_calls() == 1; }));
  }
  EXPECT_TRUE(Eventually([&] { return Info().open_exchanges() == 0; }));
  fake().Stall(false);
  running.join();
  EXPECT_EQ(fake().launches, 1);
}

MOED_TEST_ON(SlowStreams, "fake");

}  // namespace
}  // namespace moed::test
