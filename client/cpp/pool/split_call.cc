#include "moed/client/cpp/pool/split_call.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/tensors.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::pool {
namespace {

using transport::kMinBorrowedBytes;
constexpr int kNobody = -1;

// A tensor, whose bytes may lie in the caller's memory.
struct Input {
  Input(const v1::Tensor& tensor, const CallOptions& options, const char* name)
      : tensor(tensor), bytes(std::as_bytes(std::span(tensor.data()))) {
    const auto lent = options.inputs.find(name);
    if (lent == options.inputs.end()) return;
    is_given_twice = !bytes.empty();
    bytes = lent->second;
  }

  int64_t readable_values() const { return tensor.floats_size() + tensor.ints_size(); }

  bool IsMatrixWith(int rows) const {
    if (tensor.shape_size() != 2 || tensor.shape(0) != rows || tensor.shape(1) < 0) return false;
    if (is_given_twice) return false;
    if (readable_values() == 0) return std::cmp_equal(bytes.size(), ByteSize(tensor));
    return bytes.empty() && (tensor.floats().empty() || tensor.ints().empty()) &&
           readable_values() == int64_t{rows} * tensor.shape(1);
  }

  const v1::Tensor& tensor;
  std::span<const std::byte> bytes;
  bool is_given_twice = false;
};

// Copies these rows to `taken`, in the form that the input has.
void TakeRows(const Input& input, std::span<const int> rows, v1::Tensor& taken) {
  const v1::Tensor& tensor = input.tensor;
  taken = EmptyTensor(tensor.dtype(), {static_cast<int>(rows.size()), tensor.shape(1)});
  const size_t row_bytes = input.bytes.size() / tensor.shape(0);
  taken.mutable_data()->reserve(rows.size() * row_bytes);
  const auto take_values = [&](const auto& from, auto& to, int64_t row) {
    if (from.empty()) return;
    const auto first = from.begin() + row * tensor.shape(1);
    to.Add(first, first + tensor.shape(1));
  };
  for (const int row : rows) {
    taken.mutable_data()->append(
        reinterpret_cast<const char*>(input.bytes.data()) + row * row_bytes, row_bytes);
    take_values(tensor.floats(), *taken.mutable_floats(), row);
    take_values(tensor.ints(), *taken.mutable_ints(), row);
  }
}

// Large rows that are all wanted are not copied.
void SetTokens(const Input& x, Leg& leg) {
  if (std::ssize(leg.tokens) < x.tensor.shape(0) || x.bytes.size() < kMinBorrowedBytes) {
    return TakeRows(x, leg.tokens, *leg.request.mutable_x());
  }
  *leg.request.mutable_x() = EmptyTensor(x.tensor.dtype(), x.tensor.shape());
  leg.options.inputs["x"] = x.bytes;
}

absl::StatusOr<std::vector<int64_t>> IdsIn(const Input& input) {
  v1::Tensor tensor = input.tensor;
  tensor.set_data(reinterpret_cast<const char*>(input.bytes.data()), input.bytes.size());
  for (const float id : input.tensor.floats()) {
    if (!(std::abs(id) < 0x1p31F) || id != std::trunc(id)) {
      return absl::InvalidArgumentError(
          absl::StrCat("ids: holds ", id, ", expected whole numbers"));
    }
    tensor.add_ints(static_cast<int32_t>(id));
  }
  return ToInts(tensor);
}

// The server takes readable values without a dtype for F32 or I32.
v1::Dtype DtypeOf(const v1::Tensor& tensor) {
  if (tensor.dtype() != v1::DTYPE_UNSPECIFIED) return tensor.dtype();
  return tensor.floats().empty() ? v1::DTYPE_I32 : v1::DTYPE_F32;
}

bool IsAmong(const auto& value, std::initializer_list<std::decay_t<decltype(value)>> allowed) {
  return std::ranges::find(allowed, value) != allowed.end();
}

bool Wants(const v1::ForwardRequest& request, const CallOptions& options, const char* name) {
  return options.outputs.contains(name) || std::ranges::count(request.want(), name) > 0;
}

// Whether the server would answer with readable values.
bool IsAllReadable(const v1::ForwardRequest& request, const CallOptions& options) {
  return options.inputs.empty() && request.x().data().empty() && request.ids().data().empty() &&
         request.weights().data().empty();
}

bool NamesOnlyWhatExists(const v1::ForwardRequest& request, const CallOptions& options) {
  const bool gives_choices = request.has_ids();
  const auto exists = [](const std::string& name, bool choices_do) {
    return name == "x" || (choices_do && (name == "ids" || name == "weights"));
  };
  return std::ranges::all_of(request.want(),
                             [&](const auto& name) { return exists(name, !gives_choices); }) &&
         std::ranges::all_of(
             options.outputs,
             [&](const auto& named) { return exists(named.first, !gives_choices); }) &&
         std::ranges::all_of(options.inputs,
                             [&](const auto& named) { return exists(named.first, gives_choices); });
}

// For each slot, the position of the part that runs it.
std::vector<int> OwnersOf(const transport::LayerMap& map, std::span<const int64_t> ids,
                          size_t slots) {
  std::vector<int> owners(ids.size(), kNobody);
  for (size_t i = 0; i < ids.size(); ++i) {
    const int64_t id = ids[i];
    if (id < 0 || id > std::numeric_limits<int32_t>::max()) continue;
    if (id >= std::ssize(map.holders)) {
      owners[i] = 0;  // it may be a zero expert
      continue;
    }
    const std::vector<int>& holders = map.holders[id];
    const auto token_ids = ids.subspan(i / slots * slots, slots);
    owners[i] = holders[holders.size() > 1 ? CopyFor(token_ids, id, holders.size()) : 0];
  }
  return owners;
}

absl::Status Misshapen(const Leg& leg, const char* name) {
  return absl::InternalError(
      absl::StrCat(name, ": ", leg.part.Name(), " answered with another shape or dtype"));
}

absl::Status AddAnswer(Leg& leg, int hidden, std::span<float> sum) {
  const v1::Tensor& x = leg.response.x();
  const size_t values = leg.tokens.size() * hidden;
  if (x.dtype() != v1::DTYPE_F32 || std::cmp_not_equal(ByteSize(x), values * sizeof(float))) {
    return Misshapen(leg, "x");
  }
  if (leg.answer.empty()) {
    MOED_ASSIGN_OR_RETURN(leg.answer, ToFloats(x));
  }
  const float* part = leg.answer.data();
  for (const size_t token : leg.tokens) {
    float* row = &sum[token * hidden];
    for (int column = 0; column < hidden; ++column) row[column] += part[column];
    part += hidden;
  }
  return absl::OkStatus();
}

void AddTiming(const v1::Timing& part, v1::Timing& sum) {
  sum.set_total_us(sum.total_us() + part.total_us());
  sum.set_queue_us(sum.queue_us() + part.queue_us());
  sum.set_compute_us(sum.compute_us() + part.compute_us());
}

}  // namespace

bool WantsAnswer(const v1::ForwardRequest& request, const CallOptions& options) {
  return (request.want().empty() && options.outputs.empty()) || Wants(request, options, "x") ||
         request.into().contains("x");
}

size_t CopyFor(std::span<const int64_t> token_ids, int64_t expert, size_t copies) {
  uint32_t hash = 0;
  for (uint32_t slot = 0; slot < token_ids.size(); ++slot) {
    hash += (static_cast<uint32_t>(token_ids[slot]) + 1) * (2 * slot + 1);
  }
  hash = (hash + static_cast<uint32_t>(expert)) * 2654435761U;
  return (hash >> 16) % copies;
}

bool SplitCall::Applies(const transport::LayerMap& map, const v1::ForwardRequest& request,
                        const CallOptions& options) {
  using enum v1::Dtype;
  if (!map.is_split() || !WantsAnswer(request, options)) return false;
  const Input x(request.x(), options, "x");
  const int tokens = x.tensor.shape().empty() ? 0 : x.tensor.shape(0);
  if (tokens <= 0 || !x.IsMatrixWith(tokens) || x.tensor.shape(1) != map.hidden_size ||
      !IsAmong(DtypeOf(x.tensor), {DTYPE_F32, DTYPE_BF16, DTYPE_F16}) ||
      !IsAmong(request.x_dtype(), {DTYPE_UNSPECIFIED, DTYPE_F32, DtypeOf(x.tensor)}) ||
      !NamesOnlyWhatExists(request, options) ||
      (x.readable_values() > 0 && !options.outputs.empty())) {
    return false;
  }
  if (!request.has_ids() && !request.has_weights()) return true;
  const Input ids(request.ids(), options, "ids");
  const Input weights(request.weights(), options, "weights");
  return ids.IsMatrixWith(tokens) && weights.IsMatrixWith(tokens) &&
         ids.tensor.shape(1) == weights.tensor.shape(1) &&
         IsAmong(DtypeOf(ids.tensor), {DTYPE_I32, DTYPE_I64, DTYPE_I16, DTYPE_I8, DTYPE_U8});
}

SplitCall::SplitCall(transport::SharedMap map, const v1::ForwardRequest& request,
                     const CallOptions& options)
    : map_(std::move(map)), request_(request), options_(options), tokens_(request.x().shape(0)) {
  if (request.has_ids()) return;
  // One gate chooses for all shards, since two devices can break a near tie differently.
  gate_ = std::make_unique<Leg>(NewLeg(map_->parts.front()));
  Leg& gate = *gate_;
  gate.request.add_want("ids");
  gate.request.add_want("weights");
  gate.tokens.resize(tokens_);
  std::iota(gate.tokens.begin(), gate.tokens.end(), 0);
  SetTokens({request.x(), options, "x"}, gate);
}

Leg SplitCall::NewLeg(const transport::LayerPart& part) const {
  Leg leg = {part};
  leg.request.set_layer(request_.layer());
  leg.request.set_fingerprint(request_.fingerprint().empty() ? map_->fingerprint
                                                             : request_.fingerprint());
  leg.request.set_timed(request_.timed());
  return leg;
}

absl::Status SplitCall::Divide() {
  const Input chosen(gate_ ? gate_->response.ids() : request_.ids(), options_, "ids");
  if (gate_ && !(chosen.IsMatrixWith(tokens_) &&
                 Input(gate_->response.weights(), {}, "weights").IsMatrixWith(tokens_))) {
    return Misshapen(*gate_, "ids");
  }
  MOED_ASSIGN_OR_RETURN(const std::vector<int64_t> ids, IdsIn(chosen));
  const std::vector<int> owners = OwnersOf(*map_, ids, ids.size() / tokens_);
  legs_.reserve(map_->parts.size());
  for (int position = 0; position < std::ssize(map_->parts); ++position) {
    AddLeg(position, ids, owners);
  }
  return absl::OkStatus();
}

// A shard gets only the tokens that have work there, because the network limits a large pool.
void SplitCall::AddLeg(int position, std::span<const int64_t> ids, std::span<const int> owners) {
  const bool adds_shared = position == 0 && !request_.routed_only();
  // Even a call without work goes to a server, which checks the rest of it.
  const bool takes_all =
      (adds_shared && map_->has_shared_expert) ||
      (position == 0 && std::ranges::count(owners, kNobody) == std::ssize(owners));
  const size_t slots = ids.size() / tokens_;
  std::vector<int> tokens;
  std::vector<int32_t> own_ids;
  for (int token = 0; token < tokens_; ++token) {
    const size_t first = token * slots;
    if (!takes_all && std::ranges::count(owners.subspan(first, slots), position) == 0) continue;
    tokens.push_back(token);
    for (size_t i = first; i < first + slots; ++i) {
      own_ids.push_back(owners[i] == position ? static_cast<int32_t>(ids[i]) : -1);
    }
  }
  if (tokens.empty()) return;

  Leg& leg = legs_.emplace_back(NewLeg(map_->parts[position]));
  leg.tokens = std::move(tokens);
  const int rows = static_cast<int>(leg.tokens.size());
  leg.request.set_routed_only(!adds_shared);
  leg.request.set_x_dtype(v1::DTYPE_F32);
  *leg.request.mutable_ids() = I32Tensor({rows, static_cast<int>(slots)}, own_ids);
  const Input x(request_.x(), options_, "x");
  const Input weights(gate_ ? gate_->response.weights() : request_.weights(), options_, "weights");
  SetTokens(x, leg);
  TakeRows(weights, leg.tokens, *leg.request.mutable_weights());
  const size_t values = leg.tokens.size() * map_->hidden_size;
  if (values * sizeof(float) >= kMinBorrowedBytes &&
      x.readable_values() + weights.readable_values() == 0) {
    leg.answer.resize(values);
    leg.options.outputs["x"] = std::as_writable_bytes(std::span(leg.answer));
  }
}

absl::Status SplitCall::Sum(v1::ForwardResponse& response) {
  const int hidden = map_->hidden_size;
  std::vector<float> sum(static_cast<size_t>(tokens_) * hidden);
  for (Leg& leg : legs_) MOED_RETURN_IF_ERROR(AddAnswer(leg, hidden, sum));
  const v1::Dtype dtype =
      request_.x_dtype() == v1::DTYPE_UNSPECIFIED ? DtypeOf(request_.x()) : request_.x_dtype();
  const auto round = dtype == v1::DTYPE_F32    ? F32Tensor
                     : dtype == v1::DTYPE_BF16 ? Bf16Tensor
                                               : F16Tensor;
  response.Clear();
  v1::Tensor& x = *response.mutable_x() = round({tokens_, hidden}, sum);
  if (IsAllReadable(request_, options_)) {
    MOED_ASSIGN_OR_RETURN(sum, ToFloats(x));
    x.clear_data();
    x.mutable_floats()->Add(sum.begin(), sum.end());
  }
  MOED_RETURN_IF_ERROR(Deliver("x", x));
  if (Wants(request_, options_, "ids")) {
    MOED_RETURN_IF_ERROR(Deliver("ids", *response.mutable_ids() = gate_->response.ids()));
  }
  if (Wants(request_, options_, "weights")) {
    MOED_RETURN_IF_ERROR(
        Deliver("weights", *response.mutable_weights() = gate_->response.weights()));
  }
  response.set_fingerprint(legs_.front().response.fingerprint());
  if (request_.timed()) {
    const auto total = [](const Leg& leg) { return leg.response.timing().total_us(); };
    *response.mutable_timing() = std::ranges::max_element(legs_, {}, total)->response.timing();
    if (gate_) AddTiming(gate_->response.timing(), *response.mutable_timing());
  }
  return absl::OkStatus();
}

// Moves the elements to the caller's memory, if it has given some.
absl::Status SplitCall::Deliver(const std::string& name, v1::Tensor& tensor) const {
  const auto output = options_.outputs.find(name);
  if (output == options_.outputs.end()) return absl::OkStatus();
  const std::string& data = tensor.data();
  if (data.size() > output->second.size()) {
    return absl::InvalidArgumentError(absl::StrCat(name, ": needs ", data.size(),
                                                   " bytes, but its memory in `outputs` has ",
                                                   output->second.size()));
  }
  std::memcpy(output->second.data(), data.data(), data.size());
  tensor.clear_data();
  return absl::OkStatus();
}

}  // namespace moed::pool
