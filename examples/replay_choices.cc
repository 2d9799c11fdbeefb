// Runs recorded choices through every layer of one or more pools, and times them. The pools take
// turns at the same batches, so it can compare placements. bench/python/placement.py uses it.

#include <algorithm>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/tensors.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/safetensors.h"

ABSL_FLAG(std::string, choices, "", "a safetensors file with U8 `ids` [MoE layers, tokens, K]");
ABSL_FLAG(int, tokens, 1, "in each batch");
ABSL_FLAG(absl::Duration, time, absl::Seconds(1), "for all pools together");

namespace {

struct Pool {
  moed::Stream stream;
  // For each batch, the mean over the layers.
  std::vector<double> caller_us;
  std::vector<double> slowest_shard_us;
};

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

absl::Status Walk(const std::vector<moed::v1::ForwardRequest>& layers, Pool& pool) {
  moed::v1::ForwardResponse response;
  double on_shards = 0;
  const absl::Time start = absl::Now();
  for (const moed::v1::ForwardRequest& request : layers) {
    MOED_RETURN_IF_ERROR(pool.stream.Call(request, response));
    on_shards += response.timing().total_us();
  }
  pool.caller_us.push_back(absl::ToDoubleMicroseconds(absl::Now() - start) / layers.size());
  pool.slowest_shard_us.push_back(on_shards / layers.size());
  return absl::OkStatus();
}

// Everything but the ids.
std::vector<moed::v1::ForwardRequest> RequestsFor(const moed::v1::Model& model, int tokens,
                                                  int top_k, std::mt19937& random) {
  const int hidden = model.layers(0).hidden_size();
  std::vector<float> x(static_cast<size_t>(tokens) * hidden);
  for (float& value : x) value = std::normal_distribution<float>()(random);
  moed::v1::ForwardRequest request;
  request.set_timed(true);
  *request.mutable_x() = moed::Bf16Tensor({tokens, hidden}, x);
  *request.mutable_weights() = moed::F32Tensor(
      {tokens, top_k}, std::vector<float>(static_cast<size_t>(tokens) * top_k, 1.0F / top_k));
  std::vector<moed::v1::ForwardRequest> requests;
  for (const int layer : model.moe_layers()) requests.emplace_back(request).set_layer(layer);
  return requests;
}

absl::Status Replay(const std::vector<std::string>& addresses) {
  const int tokens = absl::GetFlag(FLAGS_tokens);
  if (addresses.empty() || tokens < 1) {
    return absl::InvalidArgumentError("give each pool's addresses, and positive --tokens");
  }
  MOED_ASSIGN_OR_RETURN(const auto file, moed::SafetensorsFile::Open(absl::GetFlag(FLAGS_choices)));
  MOED_ASSIGN_OR_RETURN(const auto info, moed::Client(addresses.front()).GetInfo());
  const auto found = file.tensors().find("ids");
  if (found == file.tensors().end() || found->second.dtype != "U8" || found->second.bytes == 0 ||
      found->second.shape.size() != 3 ||
      found->second.shape[0] != static_cast<size_t>(info.model().moe_layers_size())) {
    return absl::InvalidArgumentError("--choices: has no U8 `ids` for this model's MoE layers");
  }
  const std::string_view ids = file.DataOf(found->second);
  const size_t recorded = found->second.shape[1];
  const int top_k = static_cast<int>(found->second.shape[2]);

  std::mt19937 random(0);
  auto requests = RequestsFor(info.model(), tokens, top_k, random);
  std::vector<Pool> pools;
  pools.reserve(addresses.size());
  for (const std::string& each : addresses) pools.push_back({moed::Stream(moed::Client(each))});
  const absl::Time end = absl::Now() + absl::GetFlag(FLAGS_time);
  constexpr size_t kFewestBatches = 3;  // so that the first, which warms up, is not the median
  while (absl::Now() < end || pools.front().caller_us.size() < kFewestBatches) {
    // Tokens from all over the text, as the sequences of one batch are.
    std::vector<size_t> batch(tokens);
    for (size_t& token : batch) token = random() % recorded;
    for (size_t layer = 0; layer < requests.size(); ++layer) {
      std::vector<int32_t> chosen;
      for (const size_t token : batch) {
        const size_t first = (layer * recorded + token) * top_k;
        for (const uint8_t id : ids.substr(first, top_k)) chosen.push_back(id);
      }
      *requests[layer].mutable_ids() = moed::I32Tensor({tokens, top_k}, chosen);
    }
    for (Pool& pool : pools) MOED_RETURN_IF_ERROR(Walk(requests, pool));
  }
  absl::PrintF("T %4d, %3d batches", tokens, pools.front().caller_us.size());
  for (const Pool& pool : pools) {
    absl::PrintF(" | %6.0f (%6.0f) %.2fx", Median(pool.caller_us), Median(pool.slowest_shard_us),
                 Median(pools.front().caller_us) / Median(pool.caller_us));
  }
  absl::PrintF("\n");
  return absl::OkStatus();
}

}  // namespace

// Each argument lists one pool's addresses. For each pool it prints the median µs of a layer, in
// brackets those on the slowest shard, and the speed-up over the first pool.
int main(int argc, char** argv) {
  const std::vector<char*> rest = absl::ParseCommandLine(argc, argv);
  // Debian's abseil has this on, which makes each of gRPC's locks take a global one.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  const absl::Status status = Replay({rest.begin() + 1, rest.end()});
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
