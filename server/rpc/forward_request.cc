#include "moed/server/rpc/forward_request.h"

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/rpc/wire.h"
#include "moed/server/runtime/layers/served_model.h"

namespace moed::server {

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
                        model->Find(request.layer(), request.fingerprint()));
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
  MOED_RETURN_IF_ERROR(ServeOp(op, serving));
  AppendField(v1::ForwardResponse::kFingerprintFieldNumber,
              Bytes(std::string(model->fingerprint())), serving.response());
  layer->tokens += call.op_inputs().x.shape[0];
  return absl::OkStatus();
}

}  // namespace moed::server
