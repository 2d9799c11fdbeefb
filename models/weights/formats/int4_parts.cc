#include "moed/models/weights/formats/int4_parts.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/host_device.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::internal {
namespace {

// The inputs in the order of their groups. Groups that are all -1 were never set, and so are in
// order.
absl::StatusOr<std::vector<int32_t>> ReadOrder(const StoredMatrix& index, int64_t group_size) {
  std::vector<int32_t> groups(index.columns);
  MOED_RETURN_IF_ERROR(index.file->ReadAt(index.from, std::as_writable_bytes(std::span(groups))));
  std::vector<int32_t> order(groups.size());
  std::iota(order.begin(), order.end(), 0);
  if (std::ranges::count(groups, -1) == index.columns) return order;
  std::ranges::stable_sort(order, {}, [&](int32_t input) { return groups[input]; });
  for (int64_t place = 0; place < index.columns; ++place) {
    if (groups[order[place]] == place / group_size) continue;
    return index.Problem(absl::StrCat("does not give each group ", group_size, " inputs"));
  }
  return order;
}

std::vector<uint32_t> InOrder(const Piece& piece, const std::vector<int32_t>& order) {
  std::vector<uint32_t> words(piece.values());
  const int64_t row_words = piece.matrix.columns;
  for (int64_t first = 0; first < piece.values(); first += row_words) {
    const uint32_t* row = piece.as<uint32_t>() + first;
    for (int64_t word = 0; word < row_words; ++word) {
      uint32_t packed = 0;
      for (int place = 0; place < kWordNibbles; ++place) {
        const auto input = static_cast<uint32_t>(order[word * kWordNibbles + place]);
        packed |= NibbleOf(row[input / kWordNibbles], input % kWordNibbles) << (4 * place);
      }
      words[first + word] = packed;
    }
  }
  return words;
}

// 0 if the tensor has no such axis.
int64_t SizeFromEnd(const IndexedTensor* tensor, size_t axis) {
  if (tensor == nullptr || tensor->shape.size() <= axis) return 0;
  return static_cast<int64_t>(std::min<uint64_t>(tensor->shape.rbegin()[axis], INT32_MAX));
}

}  // namespace

Int4Parts::Int4Parts(LayerBuilder& builder, const MatrixSource& source, const Layout& layout)
    : builder_(builder), source_(source), layout_(layout) {
  if (source.transposed || source.flat) {
    builder.Reject(layout.values.Of(source),
                   "is INT4 in a transposed stack, which moed does not read");
  }
  CheckBits();
  if (CheckPackedRows(builder, source, layout.values, "INT4", kLeastInt4Group)) FindGroups();
}

void Int4Parts::CheckBits() {
  const std::string name = layout_.values.Of(source_);
  const IndexedTensor* values = builder_.Find(name);
  const bool last = layout_.packs_outputs == layout_.groups_first;
  const int64_t words = SizeFromEnd(values, last ? 0 : 1);
  const int64_t count = layout_.packs_outputs ? source_.out : source_.in;
  for (const int bits : {2, 3, 5, 6, 8}) {
    if (values->dtype != "I32" || words * 32 != count * bits) continue;
    builder_.Reject(name, absl::StrCat("holds INT", bits, ", but moed reads only 4-bit integers"));
  }
}

void Int4Parts::FindGroups() {
  const std::string name = layout_.scales.Of(source_);
  const int64_t in = source_.in;
  // A missing or misshapen tensor is reported where it is taken.
  stored_groups_ =
      std::max<int64_t>(SizeFromEnd(builder_.Find(name), layout_.groups_first ? 1 : 0), 1);
  group_size_ = in / stored_groups_;
  const int named = layout_.group_size;
  if (named > 0 && stored_groups_ > 1 && CeilDiv(in, named) == stored_groups_) {
    group_size_ = named;
  } else if (in % stored_groups_ != 0 ||
             (named > 0 && stored_groups_ > 1 && !std::has_single_bit<uint64_t>(group_size_))) {
    return builder_.Reject(name, absl::StrCat("has ", stored_groups_, " groups, which do not fit ",
                                              "the config's group_size and ", in, " inputs"));
  }
  if (group_size_ % kLeastInt4Group != 0) {
    return builder_.Reject(name, absl::StrCat("is for INT4 groups of ", group_size_,
                                              ", but moed reads only multiples of 32"));
  }
  splits_ = group_size_ / std::gcd(group_size_, in);
  loaded_groups_ = in * splits_ / group_size_;
}

Component Int4Parts::Stored(Naming naming, DtypeNames dtypes, int64_t out, int64_t in) const {
  return LikeWeights({.transposed = layout_.groups_first}, naming, std::move(dtypes), out, in);
}

void Int4Parts::PlanValues(std::optional<Naming> group_index, bool ordered,
                           ExpertMatrices& matrices) {
  const int64_t words = source_.in / kWordNibbles;
  const std::vector<StoredMatrix> values =
      Locate(builder_, source_, Stored(layout_.values, {"I32"}, source_.out, words));
  matrices.values = AllocateStack(builder_, source_, DType::kI32, {source_.out, words});
  if (!group_index) return FillStack(builder_, values, matrices.values);

  const std::vector<StoredMatrix> indices =
      Locate(builder_, source_, {*group_index, {"I32"}, {source_.in}});
  const int copies = source_.halves ? 2 : 1;
  if (ordered) matrices.order = AllocateStack(builder_, source_, DType::kI32, {copies, source_.in});
  const int64_t value_bytes = source_.out * words * 4;
  const int64_t order_bytes = ordered ? copies * source_.in * 4 : 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    const auto convert = [=, index = indices[i], group_size = group_size_,
                          order_start = OffsetOf(matrices.order) +
                                        i * order_bytes](const Piece& piece) -> absl::Status {
      MOED_ASSIGN_OR_RETURN(const std::vector<int32_t> order, ReadOrder(index, group_size));
      const std::span<const std::byte> bytes = std::as_bytes(std::span(order));
      for (int copy = 0; ordered && piece.first_row == 0 && copy < copies; ++copy) {
        MOED_RETURN_IF_ERROR(piece.write(order_start + copy * bytes.size(), bytes));
      }
      if (std::ranges::is_sorted(order)) return KeepRows(piece);
      if (!ordered) return index.Problem("scatters its groups, but the config's desc_act is false");
      return piece.WriteRows(InOrder(piece, order));
    };
    builder_.Add({values[i], OffsetOf(matrices.values) + i * value_bytes, value_bytes + order_bytes,
                  convert});
  }
}

Tensor Int4Parts::PlanScales() {
  const IndexedTensor* first = builder_.Find(layout_.scales.Of(source_));
  const bool is_float = first != nullptr && std::ranges::count(FloatDtypes(), first->dtype) > 0;
  const DType dtype = is_float ? StoredDtype(first->dtype) : DType::kF16;
  const auto split = [splits = splits_, groups = loaded_groups_](const Piece& piece) {
    const size_t size = SizeOf(piece.matrix.dtype);
    std::vector<std::byte> scales(piece.rows * groups * size);
    for (int64_t i = 0; i < piece.rows * groups; ++i) {
      const int64_t stored = i / groups * piece.matrix.columns + i % groups / splits;
      std::memcpy(&scales[i * size], &piece.bytes[stored * size], size);
    }
    return piece.WriteRows(scales);
  };
  const DtypeNames dtypes = is_float ? DtypeNames{NameOf(dtype)} : FloatDtypes();
  return Gather(builder_, source_, Stored(layout_.scales, dtypes, source_.out, stored_groups_),
                dtype, {source_.out, loaded_groups_}, splits_ == 1 ? Conversion() : split);
}

Tensor Int4Parts::PlanZeroPoints(Naming naming, const NibblePlaces& places, uint32_t addend) {
  const auto unpack = [places, addend, out = source_.out, splits = splits_,
                       groups = loaded_groups_](const Piece& piece) {
    std::vector<uint8_t> points(out * groups);
    for (int64_t row = 0; row < out; ++row) {
      const uint32_t* words = piece.as<uint32_t>() + row / kWordNibbles * piece.matrix.columns;
      for (int64_t group = 0; group < groups; ++group) {
        points[row * groups + group] =
            NibbleOf(words[group / splits] + addend, places[row % kWordNibbles]);
      }
    }
    return piece.WriteRows(points);
  };
  return Gather(builder_, source_,
                Stored(naming, {"I32"}, CeilDiv(source_.out, kWordNibbles), stored_groups_),
                DType::kU8, {source_.out, loaded_groups_}, unpack, /*whole=*/true);
}

}  // namespace moed::internal
