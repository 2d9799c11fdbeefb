#include "moed/models/weights/copies.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <mutex>

#include "moed/kernels/core/status_macros.h"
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
struct Piece {
  size_t position;
  const MatrixCopy* copy;
  int64_t first_row;
  int64_t rows;
};

struct PieceBuffers {
  std::vector<std::byte> stored;
  std::vector<std::byte> strip;
  std::vector<float> widened;
};

// Grows to the largest size asked for and no further, and zeroes nothing a second time.
template <class T>
std::span<T> Room(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) {
    buffer = std::vector<T>();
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

absl::Status ReadTransposed(const Piece& piece, std::span<std::byte> to, PieceBuffers& buffers) {
  const MatrixCopy& copy = *piece.copy;
  const int64_t size = SizeOf(copy.stored);
  const auto transpose =
      size == 1 ? TransposeStrip<1> : (size == 2 ? TransposeStrip<2> : TransposeStrip<4>);
  for (int64_t first = 0; first < copy.columns; first += kStripRows) {
    const int64_t count = std::min(kStripRows, copy.columns - first);
    const std::span<std::byte> strip = Room(buffers.strip, count * piece.rows * size);
    const int64_t rows_per_read = piece.rows == copy.rows ? count : 1;
    for (int64_t i = 0; i < count; i += rows_per_read) {
      MOED_RETURN_IF_ERROR(copy.file->ReadAt(
          copy.from + ((first + i) * copy.rows + piece.first_row) * size,
          strip.subspan(i * piece.rows * size, rows_per_read * piece.rows * size)));
    }
    transpose(strip.data(), count, piece.rows, to.data() + first * size, copy.columns);
  }
  return absl::OkStatus();
}

float WidenHalf(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  float magnitude = std::ldexp(static_cast<float>(fraction + (exponent > 0 ? 1024 : 0)),
                               std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -magnitude : magnitude;
}

float WidenValue(DType dtype, const std::byte* value) {
  uint16_t bits = 0;
  std::memcpy(&bits, value, SizeOf(dtype));
  if (dtype == DType::kBF16) return std::bit_cast<float>(uint32_t{bits} << 16);
  if (dtype == DType::kF16) return WidenHalf(bits);
  return bits == 255 ? NAN : std::ldexp(1.0F, bits - 127);
}

absl::StatusOr<std::span<const std::byte>> ReadPiece(const Piece& piece, PieceBuffers& buffers) {
  const MatrixCopy& copy = *piece.copy;
  const int64_t size = SizeOf(copy.stored);
  const int64_t values = piece.rows * copy.columns;
  const std::span<std::byte> stored = Room(buffers.stored, values * size);
  if (copy.file == nullptr) {
    std::ranges::fill(stored, std::byte{0});
  } else if (copy.transposed) {
    MOED_RETURN_IF_ERROR(ReadTransposed(piece, stored, buffers));
  } else {
    MOED_RETURN_IF_ERROR(
        copy.file->ReadAt(copy.from + piece.first_row * copy.columns * size, stored));
  }
  if (copy.loaded == copy.stored) return std::as_bytes(stored);
  const std::span<float> widened = Room(buffers.widened, values);
  for (int64_t i = 0; i < values; ++i) widened[i] = WidenValue(copy.stored, &stored[i * size]);
  return std::as_bytes(widened);
}

int64_t RowBytes(const MatrixCopy& copy) { return copy.columns * SizeOf(copy.loaded); }

}  // namespace

absl::Status RunCopies(std::span<const std::vector<MatrixCopy>> layers, const LayerSink& sink,
                       int threads) {
  std::vector<Piece> pieces;
  uint64_t total = 0;
  for (size_t position = 0; position < layers.size(); ++position) {
    for (const MatrixCopy& copy : layers[position]) {
      const int64_t most = copy.transposed ? kTransposedPieceBytes : kPieceBytes;
      const int64_t step = std::max<int64_t>(most / RowBytes(copy), 1);
      for (int64_t row = 0; row < copy.rows; row += step) {
        pieces.push_back({position, &copy, row, std::min(step, copy.rows - row)});
      }
      total += copy.rows * RowBytes(copy);
    }
  }

  std::mutex mutex;  // so that the progress never goes back
  uint64_t done = 0;
  const auto run = [&](size_t index, PieceBuffers& buffers) -> absl::Status {
    const Piece& piece = pieces[index];
    MOED_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, ReadPiece(piece, buffers));
    const size_t offset = piece.copy->to + piece.first_row * RowBytes(*piece.copy);
    MOED_RETURN_IF_ERROR(sink.write(piece.position, offset, bytes));
    if (!sink.progress) return absl::OkStatus();
    const std::scoped_lock lock(mutex);
    done += bytes.size();
    return sink.progress(done, total);
  };
  return ForEachInParallel<PieceBuffers>(pieces.size(), threads, run);
}

}  // namespace moed::internal
