// One call of any op, with the op's types erased, so that the server has a single path.
#pragma once

#include <any>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "moed/kernels/core/op.h"
#include "moed/server/runtime/devices/device.h"
#include "moed/server/runtime/memory/bytes.h"

namespace moed::server {

// Bytes of a buffer.
struct BufferSpan {
  std::byte* data = nullptr;
  size_t size = 0;
  bool on_host = false;
};

// One of an op's inputs or outputs, present or not.
struct Field {
  bool OnHost() const { return buffer.data == nullptr || buffer.on_host; }
  // What its request or its buffer holds, if that is on the host.
  Pieces HostBytes() const {
    if (buffer.data == nullptr) return source;
    return {{reinterpret_cast<const char*>(buffer.data), buffer.size}};
  }

  std::string_view name;
  Tensor* tensor = nullptr;  // has no data until the call runs
  Role role = Role::kChecked;
  BufferSpan buffer;      // where it is or goes, unless that is a message
  Pieces source;          // an input's bytes in the request
  Bytes* sink = nullptr;  // where to append an output's bytes, if the host needs them
};
using Fields = absl::InlinedVector<Field, internal::kMaxOutputs>;
using TensorList = absl::InlinedVector<const Tensor*, internal::kMaxOutputs>;

// A copy of any op's options, which is equal only to equal options of the same op.
class AnyOptions {
 public:
  template <class Options>
  explicit AnyOptions(const Options& options) : value_(options), equal_(&Equal<Options>) {}

  bool operator==(const AnyOptions& other) const { return equal_(value_, other.value_); }

 private:
  template <class Options>
  static bool Equal(const std::any& own, const std::any& other) {
    const auto* options = std::any_cast<Options>(&other);
    return options != nullptr && *options == *std::any_cast<Options>(&own);
  }

  std::any value_;
  bool (*equal_)(const std::any&, const std::any&);
};

// Fill the inputs, Describe, and hand it to Runtime::Run.
class OpCall {
 public:
  OpCall() = default;
  virtual ~OpCall() = default;
  OpCall(const OpCall&) = delete;
  OpCall& operator=(const OpCall&) = delete;

  // In the order of the op's Visit. Resident inputs are not listed, since no call moves them.
  Fields& inputs() { return inputs_; }
  Fields& outputs() { return outputs_; }
  // The resident inputs, present or not.
  TensorList& residents() { return residents_; }
  bool UsesResidents() const { return !residents_.empty(); }

  // A new call with the same options and inputs, whose fields have no source, buffer or sink.
  virtual std::unique_ptr<OpCall> Twin() const = 0;
  // Checks the call, and shapes the outputs in `want`, or the default ones when it is empty.
  virtual absl::Status Describe(std::span<const std::string_view> want) = 0;
  // Also makes the output of this name or role. Null if the described call has none.
  Field* AddOutput(std::string_view name);
  Field* AddOutput(Role role);
  virtual absl::StatusOr<size_t> WorkspaceBytes() const = 0;
  // Quantizing may read a row more than once.
  virtual bool Quantizes() const = 0;
  virtual AnyOptions CopyOptions() const = 0;
  // The launches for the tensors as they are now.
  virtual Kernels Bind(const Tensor& workspace) const = 0;
  virtual void Trim(int64_t rows) = 0;

 protected:
  // The output at this index as Describe shaped it, wanted or not.
  virtual Tensor Described(size_t output) const = 0;

 private:
  Field* AddOutputAt(Fields::iterator output);

  Fields inputs_;
  Fields outputs_;
  TensorList residents_;
};

}  // namespace moed::server
