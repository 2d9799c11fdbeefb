// Quantizes tokens to a block format. The blocks' magnitudes are found once for a token, and its
// scales and codes once for each set of its rows that share them.
#if defined(MOED_BLOCKS_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_BLOCKS_CPU_INL_H_
#undef MOED_BLOCKS_CPU_INL_H_
#else
#define MOED_BLOCKS_CPU_INL_H_
#endif

#include <span>
#include <vector>

#include "moed/kernels/quantize/block_formats.h"
#include "moed/kernels/quantize/source_cpu-inl.h"
#include "moed/kernels/rows/destination_cpu.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// Writes each block's largest magnitude, in whole vectors. It is NaN for a block that holds one.
template <DType kType, int kBlock>
HWY_NOINLINE void FindBlockMagnitudes(const void* values, int count, float* magnitudes) {
  int first = 0;
  for (; first + kLanes * kBlock <= count; first += kLanes * kBlock, magnitudes += kLanes) {
    hn::StoreU(GroupMagnitudes<kType, kBlock>(values, first), kFloats, magnitudes);
  }
  if (first == count) return;
  hn::StoreU(GroupMagnitudes<kType>(values, first, count, kBlock), kFloats, magnitudes);
}

// Each lane's low 16 bits are the code of its value's magnitude. A NaN gives any code.
template <Format kFormat>
HWY_INLINE Words UnsignedCodes(Floats values, Floats factors) {
  const Floats held = hn::Min(hn::Mul(hn::Abs(values), factors), Splat(LargestBlockValue(kFormat)));
  return kFormat == Format::kMxfp8 ? SmallFloatCodes<3, -6>(held) : SmallFloatCodes<1, 0>(held);
}

// Encodes values [begin, end) of a row, in whole steps. Each lane takes two neighbours.
template <DType kType, Format kFormat>
HWY_NOINLINE void EncodeBlocks(const void* values, int begin, int end, const float* factors,
                               uint8_t* codes, Lookahead ahead) {
  constexpr int kBlock = BlockSizeOf(kFormat);
  constexpr int kBits = 8 / ValuesPerByte(kFormat);
  static_assert(kEncodeStep <= 2 * kBlock);
  for (size_t at = begin; at < static_cast<size_t>(end); at += kEncodeStep) {
    Prefetch(reinterpret_cast<const void*>(ahead.address), at * ahead.bytes_per_value,
             kEncodeStep * ahead.bytes_per_value);
    Floats factor = Splat(factors[at / kBlock]);
    if constexpr (kEncodeStep > kBlock) {
      factor =
          hn::IfThenElse(hn::FirstN(kFloats, kBlock / 2), factor, Splat(factors[at / kBlock + 1]));
    }
    const auto [even, odd] = LoadPair<kType>(values, at);
    Words both = hn::Or(UnsignedCodes<kFormat>(even, factor),
                        hn::ShiftLeft<kBits>(UnsignedCodes<kFormat>(odd, factor)));
    both = hn::OrAnd(both, hn::ShiftRight<32 - kBits>(BitsOf(even)), SplatBits(1 << (kBits - 1)));
    both = hn::OrAnd(both, hn::ShiftRight<32 - 2 * kBits>(BitsOf(odd)),
                     SplatBits(1 << (2 * kBits - 1)));
    if constexpr (kBits == 4) {
      hn::StoreU(hn::TruncateTo(kBytes, both), kBytes, codes + at / 2);
    } else {
      hn::StoreU(hn::TruncateTo(kHalves, both), kHalves, reinterpret_cast<uint16_t*>(codes + at));
    }
  }
}

template <Format kFormat>
class BlockQuantizer {
 public:
  BlockQuantizer(const BlockQuantizeStage& stage, const Destination& destination)
      : stage_(stage),
        rows_(stage.rows),
        destination_(destination),
        writer_(rows_.y, destination.row_bytes(), destination.filled_rows()),
        values_(rows_.width),
        magnitudes_(rows_.groups),
        factors_(rows_.groups),
        scales_(rows_.groups),
        codes_(destination.row_bytes()) {
    std::fill_n(scales_.data(), stage.scales.columns, 0);
    factors_[rows_.groups] = 0;  // for the half of a last step that lies past the row
    targets_.reserve(rows_.map.slots_per_token);
  }

  void Quantize(int token) {
    destination_.FindTargets(token, targets_);
    const size_t sharing = rows_.map.weigh_input ? 1 : targets_.size();
    for (size_t i = 0; i < targets_.size(); i += sharing) {
      const Source source(rows_, token, targets_[i].slot);
      const FloatArray values = source.Read(0, rows_.width, values_.data());
      MOED_FOR_FLOAT_TYPE(values.dtype, QuantizeAs, source, values, {&targets_[i], sharing});
    }
  }

 private:
  using Targets = std::span<const Target>;
  static constexpr int kBlock = BlockSizeOf(kFormat);
  static constexpr int kPerByte = ValuesPerByte(kFormat);

  template <DType kType>
  void QuantizeAs(const Source& source, FloatArray values, Targets targets) const {
    FindBlockMagnitudes<kType, kBlock>(values.data, rows_.width, magnitudes_.data());
    const size_t sharing = rows_.options.scaling == Scaling::kPerExpert ? 1 : targets.size();
    for (size_t i = 0; i < targets.size(); i += sharing) {
      const Targets alike = targets.subspan(i, sharing);
      const float outer =
          rows_.options.scaling == Scaling::kPerGroup ? 1 : rows_.GivenScale(alike[0].slot);
      if (outer == 0) {
        for (const Target target : alike) {
          destination_.ClearValues(target.row);
          stage_.scales.Write(target.row, nullptr);
        }
        continue;
      }
      const bool finite = FindScales(outer);
      const Lookahead ahead = i == 0 ? source.NextToken() : Lookahead{};
      for (int begin = 0; begin < rows_.width; begin += kPieceValues) {
        const int end = std::min(begin + kPieceValues, rows_.width);
        EncodeBlocks<kType, kFormat>(values.data, begin, end, factors_.data(), codes_.data(),
                                     ahead);
        if (!finite) MendNans(source, values, begin, end);
        for (const Target target : alike) {
          writer_.Write(target.row, codes_.data(), begin / kPerByte, end / kPerByte);
        }
      }
      for (const Target target : alike) stage_.scales.Write(target.row, scales_.data());
    }
  }

  // False if a value times its factor may be NaN.
  HWY_NOINLINE bool FindScales(float outer) const {
    const float* HWY_RESTRICT magnitudes = magnitudes_.data();
    float* HWY_RESTRICT factors = factors_.data();
    uint8_t* HWY_RESTRICT scales = scales_.data();
    const bool rounds_up = rows_.options.power_of_two;
    int32_t largest_bits = 0;
    for (int i = 0, blocks = rows_.groups; i < blocks; ++i) {
      const BlockScale scale = kFormat == Format::kNvfp4 ? Nvfp4Scale(magnitudes[i], outer)
                               : rounds_up               ? CeiledScale(magnitudes[i], kFormat)
                                                         : FlooredScale(magnitudes[i], kFormat);
      scales[i] = scale.code;
      factors[i] = scale.factor;
      largest_bits = std::max(
          largest_bits, std::max(BitCast<int32_t>(magnitudes[i]), BitCast<int32_t>(scale.factor)));
    }
    return largest_bits < 0x7F800000;
  }

  HWY_NOINLINE void MendNans(const Source& source, FloatArray values, int begin, int end) const {
    constexpr int kBits = 8 / kPerByte;
    const bool own_bits = source.plain() && rows_.dtype != DType::kF16;
    for (int i = begin; i < end; ++i) {
      const float factor = factors_[i / kBlock];
      float value = values[i];
      if (!std::isnan(value * factor)) continue;
      if (std::isnan(value) && !own_bits) value = BitCast<float>(kPlainNan);
      const int shift = i % kPerByte * kBits;
      uint8_t& byte = codes_[i / kPerByte];
      byte &= ~(((1 << kBits) - 1) << shift);
      byte |= CodeOfNan(NanProduct(value, factor), kFormat) << shift;
    }
  }

  const BlockQuantizeStage& stage_;
  const QuantizeStage& rows_;
  const Destination& destination_;
  RowWriter writer_;
  Scratch<float> values_;
  Scratch<float> magnitudes_;
  Scratch<float> factors_;
  Scratch<uint8_t> scales_;
  Scratch<uint8_t> codes_;
  std::vector<Target> targets_;
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
