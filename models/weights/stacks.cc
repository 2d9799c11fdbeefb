#include "moed/models/weights/stacks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace moed::internal {
namespace {

// One expert's share of a tensor.
StoredMatrix MatrixIn(const IndexedTensor& tensor, const Component& component, int64_t index) {
  const std::vector<int64_t>& shape = component.shape;
  const int64_t values = Shape(shape).elements();
  const int64_t rows = shape.size() < 2 ? 1 : shape[component.transposed ? 1 : 0];
  const DType dtype = StoredDtype(tensor.dtype);
  return {.file = tensor.file,
          .from = tensor.offset + index * values * SizeOf(dtype),
          .rows = rows,
          .columns = values / rows,
          .dtype = dtype,
          .transposed_pitch = component.transposed ? rows : 0};
}

}  // namespace

std::string NameFor(const std::string& owner, const std::string& part, int expert) {
  return owner + absl::StrReplaceAll(part, {{"#", absl::StrCat(expert)}});
}

std::string Naming::Of(const std::string& weights) const {
  if (after_module == nullptr || !weights.ends_with(".weight")) return weights + suffix;
  return absl::StrCat(absl::StripSuffix(weights, ".weight"), after_module);
}

std::string Naming::Of(const MatrixSource& source) const {
  return Of(NameFor(source.owner, source.parts.front(), 0));
}

Component LikeWeights(const MatrixSource& source, Naming naming, DtypeNames dtypes, int64_t out,
                      int64_t in) {
  return {naming, std::move(dtypes),
          source.transposed ? std::vector{in, out} : std::vector{out, in}, source.transposed};
}

std::vector<StoredMatrix> Locate(LayerBuilder& builder, const MatrixSource& source,
                                 const Component& component) {
  const bool stacked = source.stacked > 0 && !component.shared;
  std::vector<int64_t> shape = component.shape;
  if (stacked && source.flat && !shape.empty()) {
    shape.front() *= source.stacked;
  } else if (stacked) {
    shape.insert(shape.begin(), source.stacked);
  }
  std::vector<StoredMatrix> matrices;
  for (int expert = 0; expert < source.experts; ++expert) {
    for (const std::string& part : source.parts) {
      std::string name = component.naming.Of(NameFor(source.owner, part, expert));
      const IndexedTensor* tensor = builder.Take(name, shape, component.dtypes);
      if (tensor == nullptr) return {};
      if (source.held != nullptr && !std::ranges::binary_search(*source.held, expert)) continue;
      matrices.push_back(MatrixIn(*tensor, component, stacked ? expert : 0));
      matrices.back().name = std::move(name);
    }
  }
  return matrices;
}

Tensor AllocateStack(LayerBuilder& builder, const MatrixSource& source, DType dtype,
                     std::vector<int64_t> shape) {
  if (!builder.status().ok()) return {};
  shape.front() *= std::ssize(source.parts);
  shape.insert(shape.begin(), source.held_experts());
  return builder.Allocate(dtype, Shape(shape));
}

void FillStack(LayerBuilder& builder, const std::vector<StoredMatrix>& matrices,
               const Tensor& stack, const Conversion& convert, bool whole) {
  for (size_t i = 0; i < matrices.size(); ++i) {
    const int64_t bytes = stack.bytes() / std::ssize(matrices);
    builder.Add(
        {matrices[i], OffsetOf(stack) + i * bytes, bytes, convert, whole ? matrices[i].rows : 1});
  }
}

Tensor Gather(LayerBuilder& builder, const MatrixSource& source, const Component& component,
              DType dtype, const std::vector<int64_t>& shape, const Conversion& convert,
              bool whole) {
  const std::vector<StoredMatrix> matrices = Locate(builder, source, component);
  const Tensor stack = AllocateStack(builder, source, dtype, shape);
  FillStack(builder, matrices, stack, convert, whole);
  return stack;
}

Tensor GatherScalars(LayerBuilder& builder, const MatrixSource& source, Naming naming,
                     const std::vector<int64_t>& shape, bool reciprocal) {
  // Writers give one value any number of axes.
  Component scalar = {naming, FloatDtypes()};
  if (const IndexedTensor* first = builder.Find(naming.Of(source))) {
    scalar.shared = std::ranges::all_of(first->shape, [](uint64_t size) { return size == 1; });
    scalar.shape.assign(first->shape.size() - (scalar.shared || source.stacked == 0 ? 0 : 1), 1);
  }
  const auto fill = [shape, reciprocal](const Piece& piece) {
    const float value = piece.Widened().front();
    return piece.WriteRows(std::vector(Shape(shape).elements(), reciprocal ? 1 / value : value));
  };
  return Gather(builder, source, scalar, DType::kF32, shape, fill);
}

void LeaveComponent(LayerBuilder& builder, const MatrixSource& source, Naming naming) {
  for (int expert = 0; expert < source.experts && builder.status().ok(); ++expert) {
    for (const std::string& part : source.parts) {
      builder.LeaveOne(naming.Of(NameFor(source.owner, part, expert)));
    }
  }
}

}  // namespace moed::internal
