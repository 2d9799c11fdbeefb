// The ways that tensors travel: in messages, on a stream, through staging and in buffers.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/transport/cuda_driver.h"
#include "moed/tests/client/requests.h"
#include "moed/tests/client/served_test.h"
#include "moed/v1/buffers.pb.h"

namespace moed::client_tests {
namespace {

using absl::StatusCode;
using transport::CallCuda;

constexpr size_t kManyPieces = (5 << 20) + 2;  // also past gRPC's default limit on a message

v1::BufferUse BuffersAt(const Client& client) { return Value(client.GetInfo()).buffers(); }

// Between host memory and a buffer's data(), as its owner would copy.
void CopyMapped(const Buffer& buffer, void* to, const void* from, size_t size) {
  const std::optional<int> device = buffer.cuda_device();
  if (!device.has_value()) {
    std::memcpy(to, from, size);
    return;
  }
  const std::shared_ptr<void> current = Value(transport::UseCudaDevice(*device));
  EXPECT_EQ(CallCuda("cuMemcpy", to, from, size), absl::OkStatus());
  EXPECT_EQ(CallCuda("cuCtxSynchronize"), absl::OkStatus());
}

std::string MappedContent(const Buffer& buffer) {
  std::string content(buffer.size(), '\0');
  CopyMapped(buffer, content.data(), buffer.data(), content.size());
  return content;
}

std::string ReadContent(const Buffer& buffer) {
  std::string content(buffer.size(), '\0');
  EXPECT_EQ(buffer.Read(RoomIn(content)), absl::OkStatus());
  return content;
}

absl::Status SwapBetween(const Client& client, const Buffer& from, const Buffer& to) {
  v1::SortChunksRequest request = SwapOfSize(from.size());
  *request.mutable_x() = from.Tensor(v1::DTYPE_U8, request.x().shape());
  (*request.mutable_into())["y"] = to.Slice();
  return client.SortChunks(request).status();
}

// Through the request's own `data` and through the caller's memory, unary and on a stream.
void ExpectSwaps(const Client& client, const std::string& x) {
  Stream stream(client);
  for (const bool streamed : {false, true}) {
    v1::SortChunksResponse response;
    const auto call = [&](const v1::SortChunksRequest& request, const CallOptions& options) {
      return streamed ? stream.Call(request, response, options)
                      : client.Call(request, response, options);
    };
    ASSERT_EQ(call(Swap(x), {}), absl::OkStatus());
    EXPECT_TRUE(response.y().data() == Swapped(x));
    EXPECT_TRUE(response.has_slot_rows());

    std::string y = x + "spare";
    ASSERT_EQ(
        call(SwapOfSize(x.size()), {.inputs = {{"x", BytesIn(x)}}, .outputs = {{"y", RoomIn(y)}}}),
        absl::OkStatus());
    EXPECT_TRUE(y == Swapped(x) + "spare");
    EXPECT_EQ(OneLine(response),
              absl::StrCat("y { shape: 2 shape: ", x.size() / 2, " dtype: DTYPE_U8 }"));
  }
}

TEST_P(ServedTest, EveryPathGivesTheSameAnswer) {
  for (const size_t size : {size_t{2}, size_t{65534}, size_t{65538}, kManyPieces}) {
    const std::string x = Noise(size);
    SCOPED_TRACE(size);
    ExpectSwaps(Client(address()), x);
    ExpectSwaps(Client(unix_address()), x);
    ExpectSwaps(Client(address(), {.always_inline = true}), x);
    ExpectSwaps(Client(address(), {.connections = 3, .spin = absl::Milliseconds(5)}), x);
  }
}

TEST_P(ServedTest, SeveralTensorsOfACallShareItsStaging) {
  constexpr int kTokens = 300'001;
  const std::string x = Noise(size_t{kTokens} * 6);
  std::vector<float> weights(kTokens);
  std::iota(weights.begin(), weights.end(), 0.0F);
  v1::SortChunksRequest request = Swap(x);
  *request.mutable_x() = RawTensor(v1::DTYPE_U8, {kTokens, 6}, x);
  *request.mutable_weights() = F32Tensor({kTokens}, weights);
  *request.mutable_sizes() = I32Tensor({2}, {1, kTokens - 1});
  std::ranges::rotate(weights, weights.begin() + 1);
  for (const std::string& server : {address(), unix_address()}) {
    std::string y(x.size(), '\0');
    std::vector<float> row_weights(kTokens);
    Value(Client(server).SortChunks(
        request, {.outputs = {{"y", RoomIn(y)},
                              {"row_weights", std::as_writable_bytes(std::span(row_weights))}}}));
    EXPECT_TRUE(y == x.substr(6) + x.substr(0, 6));
    EXPECT_TRUE(row_weights == weights);
  }
}

TEST_P(ServedTest, TheClientPicksThePathAndReusesItsStaging) {
  struct Way {
    std::string address;
    size_t size;
    int buffers;
    int regions;
  };
  for (const Way& way : {Way{address(), 1 << 18, 0, 0}, Way{address(), 1 << 20, 1, 0},
                         Way{unix_address(), 1 << 10, 0, 0}, Way{unix_address(), 1 << 18, 0, 1},
                         Way{"dns:///" + address(), 1 << 20, 0, 0}}) {
    const Client client(way.address);
    for (int call = 0; call < 3; ++call) Value(client.SortChunks(Swap(Noise(way.size))));
    EXPECT_EQ(BuffersAt(client).buffers(), way.buffers) << way.address << " " << way.size;
    EXPECT_EQ(BuffersAt(client).regions(), way.regions) << way.address << " " << way.size;
  }
}

TEST_P(ServedTest, StagingChangesNoErrorAndNoEncoding) {
  const Client client(unix_address());
  const std::string x = Noise(1 << 18);
  v1::SortChunksRequest request = Swap(x);
  request.mutable_x()->set_shape(1, 5);
  EXPECT_TRUE(IsInvalid(client.SortChunks(request), "x"));

  request = Swap(x);
  *request.mutable_order() = WithOptions<v1::Tensor>(R"({"shape": [2], "ints": [1, 0]})");
  EXPECT_TRUE(Value(client.SortChunks(request)).y().data() == Swapped(x));
}

TEST_P(ServedTest, MisplacedCallerMemoryIsNamed) {
  const Client client(address());
  std::string bytes = "abcd";
  std::string short_room = "123";
  EXPECT_TRUE(IsInvalid(client.SortChunks(Swap(bytes), {.inputs = {{"x", BytesIn(bytes)}}}),
                        "x: has elements both"));
  EXPECT_TRUE(IsInvalid(client.SortChunks(Swap(bytes), {.inputs = {{"want", BytesIn(bytes)}}}),
                        "want: is not a tensor of SortChunksRequest"));
  EXPECT_TRUE(IsInvalid(client.SortChunks(Swap(bytes), {.outputs = {{"x", RoomIn(bytes)}}}),
                        "x: is not a tensor of SortChunksResponse"));
  EXPECT_TRUE(IsInvalid(client.SortChunks(Swap(bytes), {.outputs = {{"y", RoomIn(short_room)}}}),
                        "y: needs 4 bytes"));
  EXPECT_EQ(short_room, "123");
}

TEST(Staging, ALargeTensorGoesInlineWhenTheServerHasNoRoomForIt) {
  const Scratch scratch;
  const auto server = Value(ServerProcess::Start(
      scratch.Path("socket"), {"--max-buffer-bytes=1MiB", "--max-region-bytes=1MiB"}));
  ASSERT_NE(server, nullptr);
  ExpectSwaps(Client(server->tcp_address()), Noise(2 << 20));
  ExpectSwaps(Client(server->unix_address()), Noise(2 << 20));
}

TEST_P(ServedTest, AStreamAnswersInOrderAndOutlivesABadCall) {
  Stream stream{Client(address())};
  v1::SortChunksResponse swapped;
  v1::RouteResponse routed;
  EXPECT_TRUE(HasError(stream.Receive(swapped), StatusCode::kFailedPrecondition, "no call"));
  EXPECT_TRUE(IsInvalid(stream.Send(v1::GetInfoRequest()), "cannot carry"));
  EXPECT_EQ(stream.Send(Swap("abcd")), absl::OkStatus());
  EXPECT_EQ(stream.Send(v1::RouteRequest()), absl::OkStatus());
  EXPECT_EQ(stream.Send(TwoTokens<v1::RouteRequest>()), absl::OkStatus());
  EXPECT_TRUE(HasError(stream.Ping(), StatusCode::kFailedPrecondition, "3 pending"));

  EXPECT_TRUE(IsInvalid(stream.Receive(routed), "the next answer is a moed.v1.SortChunksResponse"));
  EXPECT_EQ(stream.Receive(swapped), absl::OkStatus());
  EXPECT_EQ(swapped.y().data(), "cdab");
  EXPECT_TRUE(IsInvalid(stream.Receive(routed), "logits"));
  EXPECT_EQ(stream.Receive(routed), absl::OkStatus());
  EXPECT_THAT(Value(ToInts(routed.ids())), testing::ElementsAre(2, 0));
  EXPECT_EQ(stream.Ping(), absl::OkStatus());
}

TEST_P(ServedTest, AStreamTakesMoreThanItsWindowsHoldAndLetsGoOfEachInput) {
  constexpr int kCalls = 24;
  const std::string noise = Noise((2 << 20) + kCalls);
  const auto input = [&](int call) { return noise.substr(call, 2 << 20); };
  for (const bool always_inline : {true, false}) {
    Stream stream{Client(unix_address(), {.always_inline = always_inline})};
    std::string x;
    for (int call = 0; call < kCalls; ++call) {
      x = input(call);
      ASSERT_EQ(stream.Send(SwapOfSize(x.size()), {.inputs = {{"x", BytesIn(x)}}}),
                absl::OkStatus());
      std::ranges::fill(x, 'x');
    }
    for (int call = 0; call < kCalls; ++call) {
      v1::SortChunksResponse response;
      ASSERT_EQ(stream.Receive(response), absl::OkStatus());
      EXPECT_TRUE(response.y().data() == Swapped(input(call))) << call;
    }
  }
}

TEST(Stream, ATimeoutEndsItAndTheNextCallOpensAnother) {
  const Scratch scratch;
  const auto server = Value(ServerProcess::Start(scratch.Path("socket")));
  ASSERT_NE(server, nullptr);
  Stream stream{Client(server->unix_address(), {.spin = absl::Hours(1)})};  // which it cuts short
  ASSERT_EQ(stream.Ping(), absl::OkStatus());
  server->Pause();
  EXPECT_EQ(stream.Send(Swap("ab"), {.timeout = absl::Milliseconds(200)}), absl::OkStatus());
  EXPECT_EQ(stream.Send(Swap("cd")), absl::OkStatus());
  v1::SortChunksResponse response;
  EXPECT_TRUE(HasError(stream.Receive(response), StatusCode::kDeadlineExceeded, "200ms"));
  EXPECT_TRUE(HasError(stream.Receive(response), StatusCode::kUnavailable, "ended the stream"));
  server->Resume();
  EXPECT_EQ(stream.Call(Swap("ef"), response), absl::OkStatus());
  EXPECT_EQ(response.y().data(), "fe");
}

TEST(Stream, EndsWithoutAnErrorOnTheServer) {
  const Scratch scratch;
  const auto server = Value(ServerProcess::Start(scratch.Path("socket")));
  ASSERT_NE(server, nullptr);
  EXPECT_EQ(Stream(Client(server->tcp_address())).Ping(), absl::OkStatus());
  EXPECT_EQ(server->Stop(SIGTERM), 0);
  EXPECT_THAT(server->err(), testing::Not(testing::HasSubstr("method=Exchange")));
}

TEST(Staging, KeepsTheDeadlineWhenTheServerHangs) {
  const Scratch scratch;
  const auto server = Value(ServerProcess::Start(scratch.Path("socket")));
  ASSERT_NE(server, nullptr);
  const std::string x = Noise(1 << 20);
  for (const std::string& address : {server->tcp_address(), server->unix_address()}) {
    const Client client(address);
    Value(client.SortChunks(Swap(x)));
    server->Pause();
    EXPECT_EQ(
        client.SortChunks(Swap(Swapped(x)), {.timeout = absl::Milliseconds(100)}).status().code(),
        StatusCode::kDeadlineExceeded);
    server->Resume();
    // The abandoned call may run now, but not in this one's memory.
    EXPECT_TRUE(Value(client.SortChunks(Swap(x))).y().data() == Swapped(x));
  }
}

TEST_P(ServedTest, ABufferIsWrittenUsedReadAndFreed) {
  const Client client(address());
  const std::string x = Noise(kManyPieces);
  {
    const Buffer in = Value(client.CreateBuffer(x.size()));
    const Buffer out = Value(client.CreateBuffer(x.size()));
    EXPECT_EQ(in.data(), nullptr);
    EXPECT_EQ(in.Write(BytesIn(x).subspan(3), 3), absl::OkStatus());
    EXPECT_EQ(in.Write(BytesIn(x).first(3)), absl::OkStatus());
    EXPECT_TRUE(IsInvalid(in.Write(BytesIn(Swapped(x)), 1), "pass the buffer's"));
    EXPECT_EQ(SwapBetween(client, in, out), absl::OkStatus());
    EXPECT_TRUE(ReadContent(out) == Swapped(x));
    EXPECT_EQ(BuffersAt(client).buffers(), 2);
  }
  EXPECT_EQ(BuffersAt(client).buffers(), 0);
}

TEST(Buffer, RenewsItsLease) {
  const Scratch scratch;
  const auto server = Value(ServerProcess::Start(scratch.Path("socket")));
  ASSERT_NE(server, nullptr);
  const Client client(server->tcp_address());
  const Buffer kept = Value(client.CreateBuffer(4, {.lease = absl::Seconds(1)}));
  // Younger, with a longer lease, and renewed by nobody.
  v1::CreateBufferResponse orphan;
  ASSERT_EQ(
      client.Call(WithOptions<v1::CreateBufferRequest>(R"({"size": 4, "lease_seconds": 1.2})"),
                  orphan),
      absl::OkStatus());
  EXPECT_TRUE(Eventually([&] { return BuffersAt(client).expired_handles() > 0; }));
  EXPECT_EQ(ReadContent(kept), std::string(4, '\0'));
}

TEST_P(ServedTest, AMappedBufferIsSharedAndOutlivesItsMaker) {
  const Client worker(unix_address());
  const std::string x = Noise(1000);
  Buffer made = Value(Client(address()).CreateBuffer(x.size()));
  const Buffer mapped = Value(worker.MapBuffer(made.handle()));
  ASSERT_EQ(mapped.cuda_device().has_value(), on_gpu());
  EXPECT_EQ(made.Write(BytesIn(x)), absl::OkStatus());
  EXPECT_EQ(MappedContent(mapped), x);

  CopyMapped(mapped, mapped.data(), Swapped(x).data(), x.size());
  EXPECT_EQ(ReadContent(made), Swapped(x));
  const std::string handle = made.handle();
  EXPECT_EQ(Client(address()).MapBuffer(handle).status().code(), StatusCode::kPermissionDenied);

  made = Buffer();
  EXPECT_EQ(worker.MapBuffer(handle).status().code(), StatusCode::kNotFound);
  EXPECT_EQ(MappedContent(mapped), Swapped(x));
}

TEST_P(ServedTest, TheServerWorksInAClientsSharedMemory) {
  const Client client(unix_address());
  const std::string name = absl::StrCat("/moe-client-test-", getpid());
  const int file = shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  ASSERT_EQ(write(file, "..abcd..", 8), 8);
  close(file);
  const Buffer in = Value(client.ImportSharedMemory(name, 4, 2, {.read_only = true}));
  const Buffer start = Value(client.ImportSharedMemory(name, 4));
  shm_unlink(name.c_str());

  const Buffer out = Value(client.CreateSharedBuffer(4));
  EXPECT_EQ(SwapBetween(client, in, out), absl::OkStatus());
  EXPECT_EQ(MappedContent(out), "cdab");
  EXPECT_THAT(std::string(SwapBetween(client, out, in).message()), testing::HasSubstr("read"));
  EXPECT_EQ(SwapBetween(client, start, out), absl::OkStatus());
  EXPECT_EQ(MappedContent(out), "ab..");
}

TEST_P(ServedTest, TheServerWorksInAClientsCudaMemory) {
  const Client client(unix_address());
  std::string x = Noise(1000);
  EXPECT_FALSE(client.ImportCudaMemory(x.data(), x.size()).ok());
  if (!on_gpu()) return;

  constexpr size_t kAllocated = 4096;
  const std::shared_ptr<void> current = Value(transport::UseCudaDevice(0));
  std::byte* memory[2] = {};  // the second shares a page of the GPU's with the first
  for (std::byte*& each : memory) {
    ASSERT_EQ(CallCuda("cuMemAlloc_v2", &each, kAllocated), absl::OkStatus());
  }
  {
    EXPECT_TRUE(IsInvalid(client.ImportCudaMemory(memory[1] + 1, kAllocated), "size: is 4096"));
    const Buffer in = Value(client.ImportCudaMemory(memory[1] + 10, x.size()));
    const Buffer out = Value(client.ImportCudaMemory(memory[1] + 2000, x.size()));
    CopyMapped(in, in.data(), x.data(), x.size());
    EXPECT_EQ(SwapBetween(client, in, out), absl::OkStatus());
    EXPECT_EQ(MappedContent(out), Swapped(x));
  }
  for (std::byte* each : memory) EXPECT_EQ(CallCuda("cuMemFree_v2", each), absl::OkStatus());
}

}  // namespace
}  // namespace moed::client_tests
