#include "moed/server/runtime/batches/batch.h"

#include <algorithm>
#include <bit>
#include <string_view>
#include <utility>

#include "moed/kernels/core/limits.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::server {
namespace {

// One of the sixteen sizes 1, 2, 3, 4, 6, 8, 12, ..., 192, 256.
int64_t PaddedSize(int64_t tokens) {
  const auto half = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(tokens)) / 2);
  return half == 0 ? tokens : RoundUp(tokens, half);
}

size_t RowBytes(const Tensor& tensor) { return tensor.bytes() / tensor.shape[0]; }

bool HaveEqualRows(const Field& first, const Field& second) {
  const Tensor& a = *first.tensor;
  const Tensor& b = *second.tensor;
  return a.dtype == b.dtype && (!a || RowBytes(a) == RowBytes(b));
}

void RepeatFirstRow(size_t row_bytes, int64_t times, Pieces& rows) {
  for (int64_t time = 0; time < times; ++time) {
    for (size_t piece = 0, left = row_bytes; left > 0; ++piece) {
      rows.push_back(rows[piece].substr(0, left));
      left -= rows.back().size();
    }
  }
}

}  // namespace

int64_t TokensOf(OpCall& call) { return call.inputs().front().tensor->shape[0]; }

bool WantsRows(OpCall& call) {
  return std::ranges::any_of(call.outputs(), [](const Field& output) {
    return Has(output.role, Role::kRows) && *output.tensor;
  });
}

bool Batch::CanHold(OpCall& call) {
  // A few tokens with thousands of choices each take as long as a prompt does.
  const auto is_long = [](const Field& input) {
    return Has(input.role, Role::kIndices) && input.tensor->shape[1] > kMaxTopK;
  };
  return TokensOf(call) > 0 && TokensOf(call) <= kMostTokens &&
         std::ranges::none_of(call.inputs(), is_long) &&
         std::ranges::all_of(call.inputs(), &Field::OnHost) &&
         std::ranges::all_of(call.outputs(), &Field::OnHost);
}

bool Batch::CanJoin(OpCall& first, OpCall& second) {
  return std::ranges::equal(first.inputs(), second.inputs(), HaveEqualRows);
}

Batch::Batch(std::span<OpCall* const> calls, bool padded) : calls_(calls) {
  for (OpCall* call : calls_) tokens_ += TokensOf(*call);
  rows_ = padded ? PaddedSize(tokens_) : tokens_;
}

absl::Status Batch::Run(RunOnLane run) {
  if (IsPlain()) return run(*calls_.front(), [] { return absl::OkStatus(); });
  MOED_RETURN_IF_ERROR(Join());
  return run(*joined_, [this] {
    // The padding's answers are never fetched.
    for (const Field& output : joined_->outputs()) output.tensor->shape[0] = tokens_;
    return absl::OkStatus();
  });
}

absl::Status Batch::Join() {
  joined_ = calls_.front()->Twin();
  for (size_t i = 0; i < joined_->inputs().size(); ++i) {
    Field& input = joined_->inputs()[i];
    if (!*input.tensor) continue;
    input.tensor->shape[0] = rows_;
    for (OpCall* call : calls_) {
      const Pieces rows = call->inputs()[i].HostBytes();
      input.source.insert(input.source.end(), rows.begin(), rows.end());
    }
    RepeatFirstRow(RowBytes(*input.tensor), rows_ - tokens_, input.source);
  }
  std::vector<std::string_view> want;
  outputs_.resize(joined_->outputs().size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const auto wants = [i](OpCall* call) { return !!*call->outputs()[i].tensor; };
    if (std::ranges::none_of(calls_, wants)) continue;
    want.push_back(joined_->outputs()[i].name);
    joined_->outputs()[i].sink = &outputs_[i];
  }
  return joined_->Describe(want);
}

void Batch::Deliver() {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    int64_t first = 0;
    for (OpCall* call : calls_) {
      const Field& output = call->outputs()[i];
      const int64_t own_first = std::exchange(first, first + TokensOf(*call));
      if (!*output.tensor) continue;
      const Pieces rows =
          outputs_[i].Slice(own_first * RowBytes(*output.tensor), output.tensor->bytes());
      if (output.sink == nullptr) {
        Gather(rows, output.buffer.data);
      } else if (calls_.size() == 1) {
        *output.sink = std::move(outputs_[i]);
      } else {
        for (const std::string_view piece : rows) output.sink->Append(piece);
      }
    }
  }
}

}  // namespace moed::server
