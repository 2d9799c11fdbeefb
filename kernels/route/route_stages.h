#pragma once

#include "moed/kernels/core/stage.h"
#include "moed/kernels/route/router_options.h"

namespace moed::internal {

// Logits and the rule that turns them into weights.
struct Gate {
  RouterOptions router;  // groups is 1 without grouping; group_terms fits a group
  int tokens = 0;
  int experts = 0;  // E, without the shared ones
  int columns = 0;  // of logits: E, or E + S with shared_logits
  int slots = 0;    // top_k + S
  FloatArray logits;
  FloatArray expert_scales;
};

// The tokens that get no expert, and count in no load or loss.
struct Padding {
  IndexArray active_tokens;
  const uint8_t* mask = nullptr;

  MOED_HOST_DEVICE bool Has(int token) const {
    const bool late = active_tokens && token >= active_tokens[0];
    const bool masked = mask != nullptr && mask[token] != 0;
    return late || masked;
  }
};

// Chooses and weighs each token's experts.
struct SelectStage : Gate {
  FloatArray bias;
  IndexArray forced_ids;
  Padding padding;

  void* ids = nullptr;
  bool wide_ids = false;
  float* weights = nullptr;
  float* residual_weights = nullptr;
  int32_t* packed = nullptr;  // the weight is rounded to nearest even
  float* dense_weights = nullptr;
  uint8_t* mask = nullptr;
  int64_t* expert_load = nullptr;
};
void RunOnCpu(const SelectStage& stage, ThreadPool* threads);
void RunOnCuda(const SelectStage& stage, CudaQueue& queue);

// Rewrites logical ids as physical ones, in place. `slot_rows` and `offsets` are a plan of the
// logical ids without padding, so a choice's place among its expert's is its row less the offset.
// A slot without a row, or whose expert has no replica, gets -1; so does a kBadReplica.
struct ReplicaStage {
  int slots = 0;  // T * K'
  int experts = 0;
  int max_replicas = 0;
  int physical_experts = 0;
  int rotation = 0;
  IndexArray replicas;
  const int32_t* slot_rows = nullptr;
  const int32_t* offsets = nullptr;

  void* ids = nullptr;
  bool wide_ids = false;
  int32_t* packed = nullptr;  // optional; only its high half changes
  StatusWord* status = nullptr;

  MOED_HOST_DEVICE void Assign(int slot) const {
    const Choices logical{ids, wide_ids ? Choices::Form::kI64 : Choices::Form::kI32};
    const int expert = logical.Expert(slot, experts);
    const int id = expert < 0 ? -1 : Pick(expert, slot_rows[slot] - offsets[expert]);
    if (wide_ids) {
      static_cast<int64_t*>(ids)[slot] = id;
    } else {
      static_cast<int32_t*>(ids)[slot] = id;
    }
    if (packed != nullptr) packed[slot] = id * 65536 | (packed[slot] & 0xFFFF);
  }

  MOED_HOST_DEVICE int Pick(int expert, int place) const {
    const int first = expert * max_replicas;
    uint32_t count = 0;
    while (count < static_cast<uint32_t>(max_replicas) && replicas[first + count] >= 0) ++count;
    if (count == 0) return -1;
    const int64_t at = first + (static_cast<uint32_t>(place) + rotation) % count;
    const int64_t id = replicas[at];
    if (id >= 0 && id < physical_experts) return static_cast<int>(id);
    Report(status, Fault::kBadReplica, at);
    return -1;
  }
};
void RunOnCpu(const ReplicaStage& stage, ThreadPool* threads);
void RunOnCuda(const ReplicaStage& stage, CudaQueue& queue);

struct RouteGradientStage : Gate {
  IndexArray ids;
  FloatArray grad_weights;
  float* grad_logits = nullptr;
};
void RunOnCpu(const RouteGradientStage& stage, ThreadPool* threads);
void RunOnCuda(const RouteGradientStage& stage, CudaQueue& queue);

}  // namespace moed::internal
