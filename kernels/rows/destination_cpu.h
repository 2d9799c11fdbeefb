#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "moed/kernels/rows/row_map.h"

namespace moed::internal {

struct Target {
  int slot;
  int row;
};

// The outputs of a scatter, and all that is owed to them besides the tokens' own values.
class Destination {
 public:
  // `y` may be null.
  Destination(const RowMap& map, void* y, int64_t row_bytes);

  // Verifies the map, clears the padding, and calls `scatter` on ranges that cover the tokens.
  void Fill(ThreadPool* threads, int64_t read_bytes_per_token,
            absl::FunctionRef<void(int begin, int end)> scatter) const;

  // Lists the rows of `token`, and writes their weights.
  void FindTargets(int token, std::vector<Target>& targets) const;
  void WriteScales(int row, const void* words) const;
  void ClearValues(int row) const;

  int64_t row_bytes() const { return row_bytes_; }
  // An upper bound on the rows that get a token.
  int64_t filled_rows() const;

 private:
  void Verify(ThreadPool* threads) const;
  void ClearPadding(ThreadPool* threads) const;
  void ClearScales(int64_t row) const;

  const RowMap& map_;
  std::byte* y_;
  int64_t row_bytes_;
  int written_rows_;  // read once, since its source may change meanwhile
  int scale_rows_;
  int64_t scale_pitch_;
};

}  // namespace moed::internal
