#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "moed/models/checkpoint.h"
#include "moed/models/file.h"

namespace moed::internal {

// A matrix in a file, which is read as [rows, columns].
struct StoredMatrix {
  // Some of its rows.
  StoredMatrix Rows(int64_t first, int64_t count) const;
  // An error that names the file and the tensor.
  absl::Status Problem(const std::string& text) const;

  std::string name;
  const File* file = nullptr;  // null gives zeros
  uint64_t from = 0;
  int64_t rows = 1;
  int64_t columns = 1;
  DType dtype = DType::kNone;
  int64_t transposed_pitch = 0;  // unless 0, the file has [columns, transposed_pitch]
};

// Some rows of a matrix that have been read, on their way to a layer's block.
struct Piece {
  int64_t values() const { return rows * matrix.columns; }
  template <class T>
  const T* as() const {
    return reinterpret_cast<const T*>(bytes.data());
  }
  // A U8 value s stands for 2^(s - 127).
  std::vector<float> Widened() const;

  // Writes what the piece's rows have become to their place in a matrix that starts at `start`.
  template <class T>
  absl::Status WriteRows(const std::vector<T>& made, size_t start) const {
    return write(start + first_row * made.size() * sizeof(T) / rows,
                 std::as_bytes(std::span(made)));
  }
  template <class T>
  absl::Status WriteRows(const std::vector<T>& made) const {
    return WriteRows(made, to);
  }

  const StoredMatrix& matrix;
  int64_t first_row;
  int64_t rows;
  std::span<const std::byte> bytes;
  size_t to;  // the copy's
  absl::FunctionRef<absl::Status(size_t offset, std::span<const std::byte> bytes)> write;
};

using Conversion = std::function<absl::Status(const Piece&)>;

absl::Status KeepRows(const Piece& piece);
absl::Status WidenToF32(const Piece& piece);

// A planned tensor's `data` holds its offset in the block.
inline size_t OffsetOf(const Tensor& tensor) { return reinterpret_cast<size_t>(tensor.data); }

// One matrix's way from a file into a layer's block.
struct MatrixCopy {
  StoredMatrix source;
  size_t to = 0;
  int64_t bytes = 0;         // all that it writes
  Conversion convert;        // without one, the rows stay as they are
  int64_t row_multiple = 1;  // of where a piece starts
};

// `layers` holds the copies for each of the sink's positions.
absl::Status RunCopies(std::span<const std::vector<MatrixCopy>> layers, const LayerSink& sink,
                       int threads);

}  // namespace moed::internal
