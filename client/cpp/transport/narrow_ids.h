// The kernels take ids in 32 or 64 bits. Those in fewer are widened before they are sent.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "moed/client/cpp/call_options.h"
#include "moed/client/cpp/transport/messages.h"

namespace moed::transport {

bool HasNarrowIds(const Method& method, const Message& request);

// A copy of the request with those ids in I32. Any that were in `options.inputs` move into it.
absl::StatusOr<std::unique_ptr<Message>> WidenIds(const Method& method, const Message& request,
                                                  CallOptions& options);

}  // namespace moed::transport
