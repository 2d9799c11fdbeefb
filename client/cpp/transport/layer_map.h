// Which servers hold which experts of one layer, worked out from what they say of themselves.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/client/cpp/transport/server.h"
#include "moed/v1/info.pb.h"

namespace moed::transport {

// One server's last answer to GetInfo.
struct Member {
  std::shared_ptr<Server> server;
  std::unique_ptr<v1::Model> model;  // null before it has answered, or if it has no model
  absl::Status failure;              // why it did not answer
};

// What a shard holds of a layer, and the replicas that hold just that.
struct LayerPart {
  struct Replica {
    std::shared_ptr<Server> server;
    std::string holding;
  };

  // Such as "shard 1/4".
  std::string Name() const;

  int shard = 0;
  int shards = 1;
  std::vector<int32_t> experts;
  bool adds_shared = false;
  std::vector<Replica> replicas;
};

// It exists only if the parts hold the whole layer between them.
struct LayerMap {
  bool is_split() const { return parts.size() > 1; }

  std::string fingerprint;
  int hidden_size = 0;
  bool has_shared_expert = false;
  // In shard order. The first runs the gate, and adds what is not routed.
  std::vector<LayerPart> parts;
  // For each expert of a split layer, the positions of the parts that hold it.
  std::vector<std::vector<int>> holders;
  // Each call takes the next number, which picks its replicas.
  mutable std::atomic<uint32_t> turn = 0;
};

using SharedMap = std::shared_ptr<const LayerMap>;

// `fingerprint` is that of the client's earlier answers, if it has had any. A missing shard has
// the code of a member's failure, since it may be there, or else `code_if_missing`. The map is null
// where the model has no such MoE layer, or there is no model: any server can say that better.
absl::StatusOr<SharedMap> MapLayer(std::span<const Member* const> members, int layer,
                                   const std::string& fingerprint,
                                   absl::StatusCode code_if_missing);

// The error for a server whose checkpoint is not that of the client's earlier answers.
absl::Status OtherCheckpoint(const Server& server, const std::string& found,
                             const std::string& expected);

}  // namespace moed::transport
