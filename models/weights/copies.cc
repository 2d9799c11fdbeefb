#include "moed/models/weights/copies.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "moed/kernels/core/arrays.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/errors.h"
#include "moed/models/weights/parallel.h"

namespace moed::internal {
namespace {

constexpr int64_t kPieceBytes = 4 << 20;
// A transposed piece needs one short read from each of the file's rows, so larger pieces mean fewer
// reads.
constexpr int64_t kTransposedPieceBytes = 8 << 20;
// So many of the file's rows are transposed at once, which fills whole cache lines of the piece.
constexpr int64_t kStripRows = 64;

// Some rows of a copy.
struct Task {
  size_t position;
  const MatrixCopy* copy;
  int64_t first_row;
  int64_t rows;
};

struct PieceBuffers {
  std::vector<std::byte> stored;
  std::vector<std::byte> strip;
};

// Grows to the largest size asked for and no further, and zeroes nothing a second time.
std::span<std::byte> Room(std::vector<std::byte>& buffer, size_t size) {
  if (buffer.size() < size) {
    buffer = std::vector<std::byte>();
    buffer.resize(size);
  }
  return {buffer.data(), size};
}

template <size_t kBytes>
void TransposeStrip(const std::byte* strip, int64_t count, int64_t rows, std::byte* to,
                    int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + (row * columns + i) * kBytes, strip + (i * rows + row) * kBytes, kBytes);
    }
  }
}

absl::Status ReadTransposed(const StoredMatrix& matrix, std::span<std::byte> to,
                            PieceBuffers& buffers) {
  const int64_t size = SizeOf(matrix.dtype);
  const auto transpose =
      size == 1 ? TransposeStrip<1> : (size == 2 ? TransposeStrip<2> : TransposeStrip<4>);
  for (int64_t first = 0; first < matrix.columns; first += kStripRows) {
    const int64_t count = std::min(kStripRows, matrix.columns - first);
    const std::span<std::byte> strip = Room(buffers.strip, count * matrix.rows * size);
    const int64_t rows_per_read = matrix.rows == matrix.transposed_pitch ? count : 1;
    for (int64_t i = 0; i < count; i += rows_per_read) {
      MOED_RETURN_IF_ERROR(matrix.file->ReadAt(
          matrix.from + (first + i) * matrix.transposed_pitch * size,
          strip.subspan(i * matrix.rows * size, rows_per_read * matrix.rows * size)));
    }
    transpose(strip.data(), count, matrix.rows, to.data() + first * size, matrix.columns);
  }
  return absl::OkStatus();
}

int64_t RowBytes(const StoredMatrix& matrix) { return matrix.columns * SizeOf(matrix.dtype); }

absl::StatusOr<std::span<const std::byte>> ReadMatrix(const StoredMatrix& matrix,
                                                      PieceBuffers& buffers) {
  const std::span<std::byte> stored = Room(buffers.stored, matrix.rows * RowBytes(matrix));
  if (matrix.file == nullptr) {
    std::ranges::fill(stored, std::byte{0});
  } else if (matrix.transposed_pitch != 0) {
    MOED_RETURN_IF_ERROR(ReadTransposed(matrix, stored, buffers));
  } else {
    MOED_RETURN_IF_ERROR(matrix.file->ReadAt(matrix.from, stored));
  }
  return std::as_bytes(stored);
}

int64_t RowsOfAPiece(const MatrixCopy& copy) {
  const int64_t most = copy.source.transposed_pitch != 0 ? kTransposedPieceBytes : kPieceBytes;
  return std::max<int64_t>(most / RowBytes(copy.source) / copy.row_multiple, 1) * copy.row_multiple;
}

}  // namespace

StoredMatrix StoredMatrix::Rows(int64_t first, int64_t count) const {
  StoredMatrix part = *this;
  part.from += first * (transposed_pitch != 0 ? SizeOf(dtype) : RowBytes(*this));
  part.rows = count;
  return part;
}

absl::Status StoredMatrix::Problem(const std::string& text) const {
  return Invalid(file->path(), ": tensor ", name, " ", text);
}

std::vector<float> Piece::Widened() const {
  std::vector<float> widened(values());
  if (matrix.dtype == DType::kBF16) {
    std::transform(as<uint16_t>(), as<uint16_t>() + values(), widened.begin(), Bf16ToFloat);
  } else if (matrix.dtype == DType::kF16) {
    std::transform(as<uint16_t>(), as<uint16_t>() + values(), widened.begin(), F16ToFloat);
  } else if (matrix.dtype == DType::kF32) {
    std::memcpy(widened.data(), bytes.data(), bytes.size());
  } else {
    std::transform(as<uint8_t>(), as<uint8_t>() + values(), widened.begin(), E8m0ToFloat);
  }
  return widened;
}

absl::Status KeepRows(const Piece& piece) {
  return piece.write(piece.to + piece.first_row * RowBytes(piece.matrix), piece.bytes);
}

absl::Status WidenToF32(const Piece& piece) { return piece.WriteRows(piece.Widened()); }

absl::Status RunCopies(std::span<const std::vector<MatrixCopy>> layers, const LayerSink& sink,
                       int threads) {
  std::vector<Task> tasks;
  uint64_t total = 0;
  for (size_t position = 0; position < layers.size(); ++position) {
    for (const MatrixCopy& copy : layers[position]) {
      const int64_t step = RowsOfAPiece(copy);
      for (int64_t row = 0; row < copy.source.rows; row += step) {
        tasks.push_back({position, &copy, row, std::min(step, copy.source.rows - row)});
      }
      total += copy.bytes;
    }
  }

  std::mutex mutex;  // so that the progress never goes back
  uint64_t done = 0;
  const auto run = [&](size_t index, PieceBuffers& buffers) -> absl::Status {
    const Task& task = tasks[index];
    const MatrixCopy& copy = *task.copy;
    const auto write = [&](size_t offset, std::span<const std::byte> bytes) -> absl::Status {
      MOED_RETURN_IF_ERROR(sink.write(task.position, offset, bytes));
      if (!sink.progress) return absl::OkStatus();
      const std::scoped_lock lock(mutex);
      done += bytes.size();
      return sink.progress(done, total);
    };
    MOED_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes,
                          ReadMatrix(copy.source.Rows(task.first_row, task.rows), buffers));
    const Piece piece = {copy.source, task.first_row, task.rows, bytes, copy.to, write};
    return copy.convert ? copy.convert(piece) : KeepRows(piece);
  };
  return ForEachInParallel<PieceBuffers>(tasks.size(), threads, run);
}

}  // namespace moed::internal
