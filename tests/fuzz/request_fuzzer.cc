// Requests, from their bytes through to the CPU kernels. Each is served twice, cut into other
// slices and over other leftovers in the lane's memory, and must give the same answer.

#include <array>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "google/protobuf/stubs/logging.h"
#include "moed/server/rpc/in_process.h"
#include "moed/tests/fuzz/request_maker.h"
#include "moed/tests/fuzz/require.h"
#include "moed/tests/fuzz/watched_device.h"

#ifdef MOED_FUZZ_SANITIZED
#include <sanitizer/asan_interface.h>
#endif

namespace moed::fuzz {
namespace {

using google::protobuf::Message;

// More than most requests use.
constexpr size_t kLeftoverBytes = 256 << 10;

void RequireOk(const absl::Status& status) { Require(status.ok(), "success", status.ToString()); }

bool WasMeantForAnotherServer(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) &&
         (absl::StartsWith(status.message(), "fingerprint: ") ||
          absl::StartsWith(status.message(), "holding: "));
}

void RequireClientsFault(const absl::Status& status) {
  Require((absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status) ||
           absl::IsNotFound(status) || absl::IsPermissionDenied(status) ||
           absl::IsUnimplemented(status) || WasMeantForAnotherServer(status)) &&
              !status.message().empty(),
          "an error that blames the request", status.ToString());
}

void ForgetTiming(v1::ExchangeResponse& response) {
  const auto* field = response.GetDescriptor()->FindFieldByNumber(response.result_case());
  if (field == nullptr || response.has_error()) return;
  Message& result = *response.GetReflection()->MutableMessage(&response, field);
  result.GetReflection()->ClearField(&result, field->message_type()->FindFieldByName("timing"));
}

std::string Damaged(std::string bytes, Choices& choose) {
  while (!bytes.empty() && !choose.OneIn(2)) {
    const size_t at = (choose.Byte() * 256 + choose.Byte()) % bytes.size();
    if (choose.OneIn(4)) {
      bytes.erase(at, choose.Byte());
    } else {
      bytes[at] = static_cast<char>(choose.Byte());
    }
    if (choose.Rest().empty()) break;
  }
  return bytes;
}

class Target {
 public:
  Target() {
    auto server = server::InProcessServer::Create(OpenWatchedDevice(),
                                                  {.max_output_bytes = 1 << 20,
                                                   .max_device_bytes = server::Lane::kDeviceBytes,
                                                   .lanes = 1,
                                                   .max_host_bytes = 16 << 20,
                                                   .max_buffer_bytes = uint64_t{2} * kBufferBytes,
                                                   .lease_seconds = 86400},
                                                  {MOED_FUZZ_MODEL});
    RequireOk(server.status());
    server_ = *std::move(server);
    v1::CreateBufferRequest create;
    create.set_size(kBufferBytes);
    handle_ = HandleIn(Call("CreateBuffer", create));
    // Small indices, which are also tiny floats.
    for (size_t i = 0; i < buffer_at_start_.size(); i += 4) buffer_at_start_[i] = i * 7 / 4 % 5;
    RequirePlainRequestsToRun();
  }

  void Fuzz(std::span<const uint8_t> input) {
    Choices choose(input);
    if (choose.OneIn(16)) return CallWithAnyBytes(choose);
    const size_t slice_bytes = 1 + choose.Byte();
    const bool damage = choose.OneIn(8);
    const v1::ExchangeRequest request = MakeRequest(choose, handle_);
    std::string bytes = request.SerializeAsString();
    if (damage) bytes = Damaged(std::move(bytes), choose);

    const Outcome first = Exchange(bytes, SIZE_MAX, 0);
    const Outcome second = Exchange(bytes, slice_bytes, 0xA5);
    if (first.answer == second.answer && first.buffer == second.buffer) return;
    Require(false,
            first.answer == second.answer ? "the same buffer twice" : "the same answer twice",
            request.ShortDebugString());
  }

 private:
  struct Outcome {
    bool ok;
    std::string answer;
    std::string buffer;
  };

  // Or the fuzzer would test nothing but the checks.
  void RequirePlainRequestsToRun() {
    const int ops = v1::ExchangeRequest::descriptor()->FindOneofByName("op")->field_count();
    for (int op = 0; op < ops; ++op) {
      const std::array<uint8_t, 1> input = {static_cast<uint8_t>(op)};
      Choices choose(input);
      const v1::ExchangeRequest request = MakeRequest(choose, handle_);
      Require(Exchange(request.SerializeAsString(), SIZE_MAX, 0).ok, "a plain request to run",
              request.ShortDebugString());
    }
  }

  Outcome Exchange(const std::string& request, size_t slice_bytes, int leftovers) {
#ifdef MOED_FUZZ_SANITIZED
    __asan_unpoison_memory_region(LaneBlock().data(), kLeftoverBytes);
#endif
    std::memset(LaneBlock().data(), leftovers, kLeftoverBytes);
    std::memcpy(FirstBuffer().data(), buffer_at_start_.data(), kBufferBytes);
    const absl::StatusOr<std::string> bytes = server_->Call("Exchange", request, slice_bytes);
    RequireOk(bytes.status());
    v1::GetLoadRequest forget_load;
    forget_load.set_remove(true);
    Call("GetLoad", forget_load);

    v1::ExchangeResponse response;
    Require(response.ParseFromString(*bytes), "a response that parses");
    if (response.has_error()) {
      RequireClientsFault(
          {static_cast<absl::StatusCode>(response.error().code()), response.error().message()});
      response.mutable_error()->clear_message();  // of two bad keys of a map, either is named
    } else {
      Require(v1::ExchangeRequest().ParseFromString(request), "no answer to what protobuf refuses");
    }
    ForgetTiming(response);
    return {!response.has_error(),
            response.SerializeAsString(),
            {reinterpret_cast<const char*>(FirstBuffer().data()), kBufferBytes}};
  }

  void CallWithAnyBytes(Choices& choose) {
    const auto& service = *v1::ExchangeRequest::descriptor()->file()->service(0);
    const std::string method(service.method(choose.Below(service.method_count()))->name());
    const size_t slice_bytes = 1 + choose.Byte();
    const std::string request(choose.Rest().begin(), choose.Rest().end());
    const absl::StatusOr<std::string> response = server_->Call(method, request, slice_bytes);
    if (!response.ok()) return RequireClientsFault(response.status());
    if (method != "CreateBuffer") return;
    v1::DeleteBufferRequest remove;
    remove.set_handle(HandleIn(*response));
    server_->Call("DeleteBuffer", remove.SerializeAsString()).IgnoreError();  // it may have expired
  }

  std::string Call(std::string_view method, const Message& request) {
    absl::StatusOr<std::string> response = server_->Call(method, request.SerializeAsString());
    RequireOk(response.status());
    return *std::move(response);
  }

  static std::string HandleIn(const std::string& response) {
    v1::CreateBufferResponse created;
    Require(created.ParseFromString(response), "a response that parses");
    return created.buffer().handle();
  }

  google::protobuf::LogSilencer quiet_;  // about strings that are not UTF-8
  std::unique_ptr<server::InProcessServer> server_;
  std::string handle_;
  std::vector<uint8_t> buffer_at_start_ = std::vector<uint8_t>(kBufferBytes);
};

}  // namespace
}  // namespace moed::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static moed::fuzz::Target target;
  target.Fuzz({data, size});
  return 0;
}
