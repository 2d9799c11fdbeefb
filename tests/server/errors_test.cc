// Bad input, limits, clients that leave and devices that fail: each costs one call at most.
#include <thread>

#include "moed/server/transport/health.pb.h"
#include "moed/tests/server/fixture.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using reference::HostTensor;

struct BadCall {
  const char* field;
  const char* method;
  std::string text;
};

std::vector<BadCall> BadTensors() {
  const auto x = [](const char* field, const std::string& tensor) {
    return BadCall{field, "Quantize", "x { " + tensor + " }"};
  };
  return {
      {"x: is missing", "Quantize", ""},
      x("x: has shape [2]", "shape: 2 floats: [1, 2]"),
      x("x: is I32", "shape: [1, 2] ints: [1, 2]"),
      x("x: has 3 values", "shape: [1, 2] floats: [1, 2, 3]"),
      x("x: has 3 bytes", R"(shape: [1, 2] dtype: DTYPE_BF16 data: "abc")"),
      x("x: has 0 bytes", "shape: [100000, 7168] dtype: DTYPE_BF16"),
      x("x: has more than one", "shape: [1, 1] floats: 1 ints: 1"),
      x("x: value 70000 at index 1", "shape: [1, 2] dtype: DTYPE_F16 floats: [1, 70000]"),
      x("x.dtype: is missing", R"(shape: [1, 1] data: "abcd")"),
      x("x.dtype: 99", "shape: [1, 1] dtype: 99 floats: 1"),
      x("x.shape: [-1, -1]", "shape: [-1, -1] floats: 1"),
      x("x.shape: has 5", "shape: [1, 1, 1, 1, 1] floats: 1"),
      x("x.shape", "shape: [65536, 65536, 65536, 65536]"),
      x("x.shape", "shape: [0, 2147483647, 2147483647, 2147483647]"),
      {"ids: value 0.5", "Plan", "ids { shape: [1, 1] dtype: DTYPE_I32 floats: 0.5 }"},
      {"mask: value 2", "Plan", "mask { shape: [1, 1] dtype: DTYPE_BOOL ints: 2 }"},
  };
}

std::vector<BadCall> BadOptions() {
  const std::string logits = " logits { shape: [1, 2] floats: [1, 2] }";
  const std::string routed = " router { top_k: 1 }" + logits;
  return {
      {"router.top_k", "Route", logits},
      {"router.top_k", "Route", "router { top_k: 3 }" + logits},
      {"router.group_terms", "Route",
       "router { top_k: 1 groups: 2 top_groups: 1 group_terms: 0 }" + logits},
      {"bias", "Route", "bias { shape: 1 floats: 0 }" + routed},
      {"layout.align", "Route", "layout { align: 0 }" + routed},
      {"want", "Route", R"(want: "counts")" + routed},
      {"want", "Route", "want: \"" + std::string(100000, '%') + "\"" + routed},
      {"load_counter", "Route", "load_counter: \"" + std::string(129, 'a') + "\"" + routed},
      {"router.score: 9", "Route", "router { score: 9 }"},
      {"ids_dtype: -1", "Dispatch", "ids_dtype: -1"},
      {"x_dtype: 15", "Unpermute", "x_dtype: 15"},
      {"layout.drop: 3", "Plan", "layout { drop: 3 }"},
      {"quantization.format: 257", "Quantize", "quantization { format: 257 }"},
      {"quantization.scaling: 5", "Permute", "quantization { scaling: 5 }"},
      {"quantization.scale_layout: 5", "Dispatch", "quantization { scale_layout: 5 }"},
      {"quantization.activation: 8", "Quantize", "quantization { activation: 8 }"},
  };
}

// Only a kernel can see these.
std::vector<BadCall> BadValues() {
  const std::string x = " x { shape: [2, 1] floats: [1, 2] }";
  return {
      {"slot_rows", "Unpermute",
       "y { shape: [1, 1] floats: 1 } slot_rows { shape: [1, 1] ints: 1 }"},
      {"layout.rows", "Permute",
       "layout { num_experts: 1 rows: 1 } ids { shape: [2, 1] ints: [0, 0] }" + x},
      {"sizes", "SortChunks", "sizes { shape: 1 ints: 1 } order { shape: 1 ints: 0 }" + x},
      {"order", "SortChunks", "sizes { shape: 1 ints: 2 } order { shape: 1 ints: 1 }" + x},
      {"scales", "Quantize",
       "quantization { scaling: SCALING_STATIC } scales { shape: 1 floats: 0 }" + x},
  };
}

class Errors : public ServerTest {
 protected:
  void ExpectRefused(const OpCase& call, StatusCode code, const std::string& field) {
    EXPECT_TRUE(Fails(StatusOf(call), code, field)) << call.ToString().substr(0, 300);
    EXPECT_OK(Check(PermuteCase(2, 8, 1))) << "after the error in " << field;
  }
};

TEST_P(Errors, BadInputNamesItsField) {
  for (const std::vector<BadCall>& calls : {BadTensors(), BadOptions(), BadValues()}) {
    for (const BadCall& bad : calls) {
      ExpectRefused({bad.method, bad.text}, StatusCode::kInvalidArgument, bad.field);
    }
  }
}

TEST_P(Errors, ARequestCutAnywhereIsRefused) {
  const std::string whole = RequestOf(PermuteCase(1, 2, 1)).value()->SerializeAsString();
  for (size_t size = 0; size < whole.size(); ++size) {
    const absl::Status status =
        connection().CallRaw("/moed.v1.Moe/Permute", whole.substr(0, size)).status();
    // Without its last field, `x`, no request is complete.
    EXPECT_EQ(status.code(), StatusCode::kInvalidArgument) << size << " bytes: " << status;
  }
}

TEST_P(Errors, AGraphReportsEachRunsOwnFault) {
  for (const int tokens : {2, 200, 20000}) {
    OpCase good{"Unpermute",
                "",
                {{"y", HostTensor::Filled(DType::kF32, {1, 64}, 3)},
                 {"slot_rows", HostTensor(DType::kI32, {tokens, 1})}}};
    OpCase bad = good;
    bad.inputs["slot_rows"].Set(tokens - 1, 1 << 30);
    for (int turn = 0; turn < 2; ++turn) {
      EXPECT_TRUE(Fails(StatusOf(bad), StatusCode::kInvalidArgument,
                        "slot_rows: the value at flat index " + std::to_string(tokens - 1)));
      EXPECT_OK(StatusOf(good)) << tokens << " tokens";
    }
  }
}

TEST_P(Errors, AHugeOutputIsRefusedBeforeAnyAllocation) {
  const std::string before = OneLine(Info().device_pool());
  ExpectRefused(FixedRows((1 << 22) + 1), StatusCode::kResourceExhausted, "y: ");
  ExpectRefused(FixedRows(INT32_MAX), StatusCode::kResourceExhausted, "y: ");
  EXPECT_EQ(OneLine(Info().device_pool()), before);
}

TEST_P(Errors, TheMessageLimitHoldsBothWays) {
  Restart({.max_message_bytes = 1 << 20, .lanes = 1});
  ExpectRefused({"Quantize", "", {{"x", HostTensor(DType::kF32, {1025, 256})}}},
                StatusCode::kResourceExhausted, "");
  ExpectRefused(FixedRows(1024), StatusCode::kResourceExhausted, "y: ");
  ExpectRefused(FixedRows(100000), StatusCode::kResourceExhausted, "y: ");
  EXPECT_EQ(Info().device_pool().allocations(), 1);
  // This one fits only once it is trimmed.
  OpCase trimmed = PermuteCase(8, 2048, 1);
  trimmed.text = "layout { num_experts: 256 align: 8 }";
  trimmed.inputs["ids"] = HostTensor(DType::kI32, {8, 8});
  EXPECT_OK(Check(trimmed));
  EXPECT_OK(StatusOf(FixedRows(1000)));
}

TEST_P(Errors, ThePoolStaysUnderItsLimit) {
  Restart({.max_device_bytes = 40 << 20, .lanes = 1});
  ExpectRefused(FixedRows(25 << 10), StatusCode::kResourceExhausted, "memory: ");
  EXPECT_OK(StatusOf(FixedRows(17 << 10)));
  EXPECT_OK(StatusOf(FixedRows(23 << 10)));
  EXPECT_LE(Info().device_pool().reserved_bytes(), 40 << 20);
}

TEST_P(Errors, CallsCutOffByTheirDeadlinesLeaveNothingBehind) {
  const OpCase call = PermuteCase(64, 256, 1);
  const uint64_t idle_bytes = Info().device_pool().used_bytes();
  for (int microseconds = 50; microseconds < 6000; microseconds += 100) {
    for (const OpCase& hurried : {call, FixedRows(17 << 10)}) {
      const absl::Status status =
          Respond(connection(), hurried, std::chrono::microseconds(microseconds)).status();
      EXPECT_TRUE(status.ok() || absl::IsDeadlineExceeded(status) || absl::IsCancelled(status))
          << status;
    }
  }
  EXPECT_TRUE(Eventually([&] {
    const v1::GetInfoResponse info = Info();
    return info.running_calls() + info.queued_calls() == 0 &&
           info.device_pool().used_bytes() == idle_bytes;
  }));
  EXPECT_OK(Check(call));
}

MOED_TEST_ON(Errors, "cpu", "fake", "cuda");

using DeviceFaults = Errors;

TEST_P(DeviceFaults, AFailedCaptureFallsBackToEagerRuns) {
  fake().refuse_captures = true;
  for (int seed = 0; seed < 4; ++seed) EXPECT_OK(Check(RouteCase(4, seed)));
  EXPECT_EQ(OneLine(Info().graphs()), "failed_captures: 1 eager_runs: 4");
}

TEST_P(DeviceFaults, RunningOutOfMemoryFailsOneCall) {
  fake().largest_allocation = 18 << 20;
  ExpectRefused(FixedRows(19 << 10), StatusCode::kResourceExhausted, "memory: ");
  EXPECT_OK(StatusOf(FixedRows(17 << 10)));
}

TEST_P(DeviceFaults, ARefusedLaunchFailsOneCall) {
  fake().refuse_launches = true;
  const OpCase refused = RouteCase(500, 1);
  for (int mistakes = 0; mistakes < 30; ++mistakes) EXPECT_FALSE(StatusOf({"Plan", ""}).ok());
  testing::internal::CaptureStderr();
  EXPECT_TRUE(Fails(StatusOf(refused), StatusCode::kInternal, "the launch was refused"));
  EXPECT_TRUE(absl::StrContains(testing::internal::GetCapturedStderr(), "error the launch"));
  fake().refuse_launches = false;
  EXPECT_OK(Check(RouteCase(500, 2)));
  EXPECT_EQ(Health(connection()), "SERVING");
}

TEST_P(DeviceFaults, ALostDeviceEndsHealth) {
  Exchange watch(connection(), "/grpc.health.v1.Health/Watch");
  grpc::health::v1::HealthCheckResponse watched;
  ASSERT_TRUE(watch.Send("") && watch.Receive(watched));
  EXPECT_EQ(OneLine(watched), "status: SERVING");
  fake().lost = true;
  for (int turn = 0; turn < 2; ++turn) {
    EXPECT_TRUE(Fails(StatusOf(RouteCase(1, 1)), StatusCode::kUnavailable, "the device is lost"));
  }
  EXPECT_EQ(Health(connection()), "NOT_SERVING");
  EXPECT_EQ(Health(connection(), "moed.v1.Moe"), "NOT_SERVING");
  EXPECT_TRUE(watch.Receive(watched));
  EXPECT_EQ(OneLine(watched), "status: NOT_SERVING");
}

TEST_P(DeviceFaults, AStalledDeviceQueuesCallsUpToTheLimit) {
  Restart({.lanes = 1, .max_queue = 1});
  const OpCase call = RouteCase(1, 1);
  fake().Stall(true);
  const std::jthread running([&] { EXPECT_OK(Check(call)); });
  EXPECT_TRUE(Eventually([&] { return Info().running_calls() == 1; }));

  // A call whose client gives up leaves the queue, and never reaches the device.
  EXPECT_FALSE(Respond(connection(), call, std::chrono::milliseconds(100)).ok());
  EXPECT_TRUE(Eventually([&] { return Info().queued_calls() == 0; }));

  std::jthread queued([&] { EXPECT_OK(Check(call)); });
  EXPECT_TRUE(Eventually([&] { return Info().queued_calls() == 1; }));
  EXPECT_TRUE(Fails(StatusOf(call), StatusCode::kResourceExhausted, "queue: "));
  fake().Stall(false);
  queued.join();
  EXPECT_EQ(fake().launches, 2);
}

TEST_P(DeviceFaults, WaitingRequestsCountAgainstTheHostsMemory) {
  Restart({.lanes = 1, .max_host_bytes = 3 << 20});
  const OpCase call{"Quantize", "", {{"x", HostTensor(DType::kF32, {512, 1024})}}};
  fake().Stall(true);
  std::jthread running([&] { EXPECT_OK(StatusOf(call)); });
  EXPECT_TRUE(Eventually([&] { return Info().running_calls() == 1; }));
  EXPECT_TRUE(Fails(StatusOf(call), StatusCode::kResourceExhausted, "request: "));
  fake().Stall(false);
  running.join();
  EXPECT_TRUE(Eventually([&] { return Info().host_bytes() == 0; }));
}

TEST_P(DeviceFaults, SmallCallsPassWhenTheHostsMemoryIsUsedUp) {
  const OpCase call{"Quantize", "", {{"x", HostTensor(DType::kF32, {512, 1024})}}};
  Restart({.lanes = 1});
  const auto while_waiting = [&](const auto& steps) {
    fake().Stall(true);
    const std::jthread waiting([&] { StatusOf(call).IgnoreError(); });
    EXPECT_TRUE(Eventually([&] { return Info().running_calls() == 1; }));
    steps();
    fake().Stall(false);
  };
  uint64_t held = 0;
  while_waiting([&] { held = Info().host_bytes(); });
  Restart({.lanes = 1, .max_host_bytes = held});
  EXPECT_OK(StatusOf(RouteCase(1, 1, R"(load_counter: "a")")));
  while_waiting([&] {
    EXPECT_EQ(Info().host_bytes(), held);
    v1::GetLoadResponse load;
    EXPECT_OK(connection().Call("GetLoad", v1::GetLoadRequest(), load));
  });
}

TEST_P(DeviceFaults, StoppingFreesEveryGraphAndThenAllMemory) {
  for (int turn = 0; turn < 2; ++turn) EXPECT_OK(StatusOf(FixedRows(17 << 10)));
  EXPECT_EQ(fake().live_graphs, 1);
  Stop();
  EXPECT_EQ(fake().graphs_at_last_free, 0);
  EXPECT_EQ(fake().live_allocations, 0);
}

MOED_TEST_ON(DeviceFaults, "fake");

}  // namespace
}  // namespace moed::test
