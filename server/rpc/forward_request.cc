#include "moed/server/rpc/forward_request.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/rpc/wire.h"
#include "moed/server/runtime/layers/served_model.h"

namespace moed::server {
namespace {

static_assert(Batch::kMostTokens <= Forward::kMaxInvariantTokens, "merging must change no bit");

// Brings the ids that a call runs to the host, wherever they are, for the layer's load counter.
class ChosenIds {
 public:
  // Before the call runs. A call that wants no `x` runs no expert.
  void AskFor(TypedCall<Forward>& call) {
    if (!WantsRows(call)) return;
    field_ = call.AddOutput("ids");
    if (field_ == nullptr) {
      field_ = std::ranges::find(call.inputs(), "ids", &Field::name);
    } else if (field_->sink == nullptr && field_->buffer.data == nullptr) {
      field_->sink = &fetched_;
    }
  }

  // After it has run.
  absl::Status Fetch(Serving& serving) {
    if (field_ == nullptr) return absl::OkStatus();
    ids_.resize(field_->tensor->bytes());
    if (!field_->OnHost()) {
      MOED_RETURN_IF_ERROR(serving.runtime().Read(serving.job(), field_->buffer, fetched_));
    }
    const Bytes& fetched = field_->sink != nullptr ? *field_->sink : fetched_;
    Gather(fetched.size() > 0 ? fetched.Slice(0, fetched.size()) : field_->HostBytes(),
           ids_.data());
    return absl::OkStatus();
  }

  void CountIn(const std::string& counter, LoadCounters& counters) const {
    if (field_ == nullptr) return;
    counters.AddChoices(counter, {ids_.data(), field_->tensor->dtype == DType::kI64},
                        field_->tensor->shape.elements());
  }

 private:
  Field* field_ = nullptr;
  Bytes fetched_;
  std::vector<std::byte> ids_;
};

}  // namespace

absl::Status ServeForward(const OpRequest& op, const v1::ForwardRequest& request,
                          TypedCall<Forward>& call, Serving& serving) {
  const ServedModel* model = serving.model();
  if (model == nullptr) {
    return absl::FailedPreconditionError(
        "layer: this server has no model; start it with --model to call Forward");
  }
  if (!request.has_layer()) {
    return absl::InvalidArgumentError("layer: is missing; this server has " + model->LayerRanges());
  }
  MOED_ASSIGN_OR_RETURN(const ServedModel::Layer* layer,
                        model->Find(request.layer(), request.fingerprint(), request.holding()));
  if (!layer->stored.needs_choices.empty() && !request.has_ids()) {
    return absl::InvalidArgumentError("ids: is missing: " + layer->stored.needs_choices);
  }
  // The op would blame the weights, which this caller did not give.
  if (request.x().shape_size() == 2 && request.x().shape(1) != layer->stored.hidden_size) {
    return absl::InvalidArgumentError(absl::StrCat("x: has ", request.x().shape(1),
                                                   " columns, but the layer's hidden size is ",
                                                   layer->stored.hidden_size));
  }
  call.options().layer = layer->stored.options;
  call.op_inputs().layer = layer->weights;
  ChosenIds ids;
  MOED_RETURN_IF_ERROR(ServeOp(op, serving, [&](AcceptOutputs accept_outputs) {
    // Forward trims nothing, so a call whose answer has no room is refused before it joins others.
    MOED_RETURN_IF_ERROR(accept_outputs());
    ids.AskFor(call);
    MOED_RETURN_IF_ERROR(serving.runtime().RunLayer(serving.job(), layer->position, call));
    return ids.Fetch(serving);
  }));
  ids.CountIn(layer->load_counter, serving.runtime().load_counters());
  if (!layer->stored.IsWhole()) {
    AppendVarintField(v1::ForwardResponse::kPartialFieldNumber, 1, serving.response());
  }
  AppendField(v1::ForwardResponse::kFingerprintFieldNumber,
              Bytes(std::string(model->fingerprint())), serving.response());
  if (WantsRows(call)) layer->tokens += call.op_inputs().x.shape[0];
  return absl::OkStatus();
}

}  // namespace moed::server
