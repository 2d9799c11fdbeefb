#include "moed/models/weights/formats.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace moed::internal {
namespace {

constexpr int64_t kFp8Block = 128;
constexpr int64_t kMxfp4Block = 32;

// How a companion's name follows from the weights': `after_module` takes the place of ".weight",
// and otherwise `suffix` is appended.
struct Naming {
  const char* suffix = "";
  const char* after_module = nullptr;

  std::string Of(const std::string& weights) const {
    if (after_module == nullptr || !weights.ends_with(".weight")) return weights + suffix;
    return absl::StrCat(absl::StripSuffix(weights, ".weight"), after_module);
  }
};

// The values, the scales or the bias, as one part of one expert has them.
struct Component {
  Naming naming;
  DtypeNames dtypes;
  DType loaded;
  std::vector<int64_t> stored_shape;
  std::vector<int64_t> loaded_shape;  // rows first
  bool transposed = false;
};

std::string FirstName(const MatrixSource& source) {
  return NameFor(source.owner, source.parts.front(), 0);
}

// Checks a component of every expert and part, and stacks those of the held experts into one
// tensor.
Tensor Gather(LayerBuilder& builder, const MatrixSource& source, const Component& component) {
  std::vector<int64_t> stored = component.stored_shape;
  if (source.flat) {
    stored.front() *= source.stacked;
  } else if (source.stacked > 0) {
    stored.insert(stored.begin(), source.stacked);
  }
  std::vector<int64_t> whole = component.loaded_shape;
  whole.front() *= std::ssize(source.parts);
  whole.insert(whole.begin(), source.held == nullptr ? source.experts : std::ssize(*source.held));
  const int64_t rows = component.loaded_shape.front();
  const int64_t values = Shape(component.loaded_shape).elements();

  Tensor gathered;
  size_t to = 0;
  for (int expert = 0; expert < source.experts; ++expert) {
    for (const std::string& part : source.parts) {
      const IndexedTensor* tensor = builder.Take(
          component.naming.Of(NameFor(source.owner, part, expert)), stored, component.dtypes);
      if (tensor == nullptr) return {};
      // Only now is it known that the config's sizes are those of something in a file.
      if (!gathered) {
        gathered = builder.Allocate(component.loaded, Shape(whole));
        to = reinterpret_cast<size_t>(gathered.data);
      }
      if (source.held != nullptr && !std::ranges::binary_search(*source.held, expert)) continue;
      const DType dtype =
          StoredDtype(tensor->dtype) == DType::kI8 ? DType::kU8 : StoredDtype(tensor->dtype);
      const uint64_t skipped = source.stacked > 0 ? expert * values * SizeOf(dtype) : 0;
      builder.Add({tensor->file, tensor->offset + skipped, to, rows, values / rows, dtype,
                   component.loaded, component.transposed});
      to += values * SizeOf(component.loaded);
    }
  }
  return gathered;
}

Component Matrix(const MatrixSource& source, Naming naming, DtypeNames dtypes, DType loaded,
                 int64_t out, int64_t in) {
  return {naming,    std::move(dtypes),
          loaded,    source.transposed ? std::vector{in, out} : std::vector{out, in},
          {out, in}, source.transposed};
}

Tensor PlanValues(LayerBuilder& builder, const MatrixSource& source, DType dtype) {
  return Gather(builder, source, Matrix(source, {}, {NameOf(dtype)}, dtype, source.out, source.in));
}

// DeepSeek-V4 calls `scale` what the others call `weight_scale_inv`.
Naming ScaleNaming(const LayerBuilder& builder, const MatrixSource& source) {
  const Naming short_name = {"_scale_inv", ".scale"};
  return builder.Find(short_name.Of(FirstName(source))) != nullptr ? short_name
                                                                   : Naming{"_scale_inv"};
}

ExpertMatrices PlanFp8(LayerBuilder& builder, const MatrixSource& source) {
  if (source.halves && source.out / 2 % kFp8Block != 0) {
    builder.Reject(FirstName(source),
                   absl::StrCat("holds gate and up in FP8, but their ", source.out / 2,
                                " rows each do not fill blocks of 128"));
  }
  const auto blocks = [](int64_t size) { return (size + kFp8Block - 1) / kFp8Block; };
  const Component scales =
      Matrix(source, ScaleNaming(builder, source), {"F32", "BF16", "F16", "F8_E8M0", "U8"},
             DType::kF32, blocks(source.out), blocks(source.in));
  return {PlanValues(builder, source, DType::kF8E4M3), Gather(builder, source, scales)};
}

// gpt-oss has `_blocks` and `_scales`. DeepSeek-V4 has the same bytes as I8 weights and a scale.
ExpertMatrices PlanMxfp4(LayerBuilder& builder, const MatrixSource& source, bool as_blocks) {
  if (source.in % kMxfp4Block != 0) {
    builder.Reject(FirstName(source), absl::StrCat("is MXFP4, but its rows of ", source.in,
                                                   " values do not fill blocks of 32"));
    return {};
  }
  const std::vector<int64_t> blocks = {source.out, source.in / kMxfp4Block};
  const std::vector<int64_t> bytes = {source.out, source.in / kMxfp4Block, kMxfp4Block / 2};
  const Component values =
      as_blocks ? Component{{"_blocks"}, {"U8"}, DType::kU8, bytes, bytes}
                : Component{{}, {"I8"}, DType::kU8, {source.out, source.in / 2}, bytes};
  const Naming naming = as_blocks ? Naming{"_scales"} : ScaleNaming(builder, source);
  return {Gather(builder, source, values),
          Gather(builder, source, {naming, {"U8", "F8_E8M0"}, DType::kU8, blocks, blocks})};
}

ExpertMatrices PlanWeights(LayerBuilder& builder, const MatrixSource& source) {
  const std::string name = FirstName(source);
  const IndexedTensor* first = builder.Find(name);
  if (first == nullptr && HasWeights(builder, name))
    return PlanMxfp4(builder, source, /*as_blocks=*/true);
  // A missing tensor is reported where it is taken.
  const DType dtype = first != nullptr ? StoredDtype(first->dtype) : DType::kBF16;
  switch (dtype) {
    case DType::kBF16:
    case DType::kF16:
    case DType::kF32:
      return {PlanValues(builder, source, dtype)};
    case DType::kF8E4M3:
      return PlanFp8(builder, source);
    case DType::kI8:
      return PlanMxfp4(builder, source, /*as_blocks=*/false);
    default:
      builder.Reject(name, absl::StrCat("is ", first->dtype,
                                        ", expected BF16, F16, F32, block FP8 (F8_E4M3) or MXFP4"));
      return {};
  }
}

}  // namespace

std::string NameFor(const std::string& owner, const std::string& part, int expert) {
  return owner + absl::StrReplaceAll(part, {{"#", absl::StrCat(expert)}});
}

bool HasWeights(const LayerBuilder& builder, const std::string& name) {
  return builder.Find(name) != nullptr || builder.Find(name + "_blocks") != nullptr ||
         builder.Find(name + "_scales") != nullptr;
}

ExpertMatrices PlanMatrices(LayerBuilder& builder, const MatrixSource& source) {
  ExpertMatrices matrices = PlanWeights(builder, source);
  if (source.bias) {
    matrices.bias =
        Gather(builder, source,
               {{"_bias", ".bias"}, FloatDtypes(), DType::kF32, {source.out}, {source.out}});
  }
  return matrices;
}

std::string FormatName(const ExpertMatrices& matrices) {
  if (matrices.values.dtype == DType::kF8E4M3) return "fp8";
  if (matrices.values.dtype == DType::kU8) return "mxfp4";
  return absl::AsciiStrToLower(std::string(NameOf(matrices.values.dtype)));
}

}  // namespace moed::internal
