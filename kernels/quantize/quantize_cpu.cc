// Threads take ranges of tokens. A token goes through the cache in short spans of whole groups:
// transformed if need be, encoded, and written to every row that shares those codes.
#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/quantize/quantize_stages.h"
#include "moed/kernels/rows/destination_cpu.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moed/kernels/quantize/quantize_cpu.cc"
#include "hwy/foreach_target.h"
#include "moed/kernels/quantize/blocks_cpu-inl.h"
#include "moed/kernels/quantize/source_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {
namespace {

constexpr int kSpanValues = 2048;

// How many values are worked on at once: whole groups and whole Hadamard blocks, or the row when
// each slot scales it anew.
int SpanOf(const QuantizeStage& stage) {
  const QuantizationOptions& options = stage.options;
  if (options.scaling == Scaling::kPerExpert && stage.map.slots_per_token > 1) return stage.width;
  const int64_t group_size = ComputesScales(options.scaling) ? options.group_size : 1;
  const int64_t unit = std::lcm(group_size, std::max(options.hadamard, 1));
  return std::min<int64_t>(stage.width, std::max<int64_t>(kSpanValues / unit, 1) * unit);
}

class Quantizer {
 public:
  Quantizer(const QuantizeStage& stage, const Destination& destination)
      : stage_(stage),
        destination_(destination),
        writer_(stage.y, stage.width, destination.filled_rows()),
        span_(SpanOf(stage)),
        values_(span_),
        codes_(stage.width),
        scales_(stage.groups),
        exponents_(stage.map.scale_words) {
    targets_.reserve(stage.map.slots_per_token);
  }

  void Quantize(int token) {
    destination_.FindTargets(token, targets_);
    const size_t sharing = stage_.map.weigh_input ? 1 : targets_.size();
    for (size_t i = 0; i < targets_.size(); i += sharing) {
      const Source source(stage_, token, targets_[i].slot);
      const Targets targets(targets_.data() + i, sharing);
      ComputesScales(stage_.options.scaling) ? WithOwnScales(source, targets)
                                             : WithGivenScales(source, targets);
    }
  }

 private:
  using Targets = std::span<const Target>;

  // Values [first, first + count) of a token, in groups that each have a scale.
  struct Span {
    FloatArray values;
    int first;
    int count;
    int group_size;
    const float* scales;
    bool fits;
  };

  void WithOwnScales(const Source& source, Targets targets) const {
    const QuantizationOptions options = stage_.options;
    float* scales = scales_.data();
    for (int first = 0; first < stage_.width; first += span_) {
      const int count = std::min(span_, stage_.width - first);
      const FloatArray values = source.Read(first, count, values_.data());
      const bool finite = MOED_FOR_FLOAT_TYPE(values.dtype, FindMagnitudes, values.data, count,
                                              options.group_size, scales);
      const Span span{values, first, count, options.group_size, scales, finite};
      const int groups = CeilDiv(count, options.group_size);
      for (int i = 0; i < groups; ++i) scales[i] = ScaleFor(scales[i], options);
      scales += groups;
      Encode(span, targets, source.NextToken());
    }
    const void* words =
        options.scale_layout == ScaleLayout::kTransposedUe8m0 ? PackExponents() : scales_.data();
    for (const Target target : targets) destination_.WriteScales(target.row, words);
  }

  const void* PackExponents() const {
    std::fill_n(exponents_.data(), stage_.map.scale_words, 0);
    auto* bytes = reinterpret_cast<uint8_t*>(exponents_.data());
    const float* scales = scales_.data();
    for (int i = 0, groups = stage_.groups; i < groups; ++i)
      bytes[i] = BitCast<uint32_t>(scales[i]) >> 23;
    return bytes;
  }

  void WithGivenScales(const Source& source, Targets targets) const {
    const size_t sharing = stage_.options.scaling == Scaling::kStatic ? targets.size() : 1;
    FloatArray values;
    float largest = 0;
    for (size_t i = 0; i < targets.size(); i += sharing) {
      const Targets alike = targets.subspan(i, sharing);
      const float scale = stage_.GivenScale(alike[0].slot);
      if (scale == 0) {
        for (const Target target : alike) destination_.ClearValues(target.row);
        continue;
      }
      const bool reads = !values;  // otherwise they are the whole row's, from an earlier slot
      for (int first = 0; first < stage_.width; first += span_) {
        const int count = std::min(span_, stage_.width - first);
        if (reads) {
          values = source.Read(first, count, values_.data());
          largest = MOED_FOR_FLOAT_TYPE(values.dtype, LargestMagnitude, values.data, count);
        }
        const bool fits = largest / scale <= LargestValue(stage_.options.format);
        Encode({values, first, count, count, &scale, fits}, alike,
               reads ? source.NextToken() : Lookahead{});
      }
    }
  }

  // Goes in pieces of whole groups, or of part of one, between which the codes leave.
  void Encode(const Span& span, Targets targets, Lookahead ahead) const {
    const Encoder encode = EncoderFor(span.values.dtype, stage_.options.format, span.fits);
    const int64_t size = SizeOf(span.values.dtype);
    const int batch_groups = std::max(kPieceValues / span.group_size, 1);
    const float* scales = span.scales;
    for (int done = 0; done < span.count; scales += batch_groups) {
      const int batch_end = std::min(done + batch_groups * span.group_size, span.count);
      while (done < batch_end) {
        const int first = span.first + done;
        const int count = std::min(kPieceValues, batch_end - done);
        encode(static_cast<const std::byte*>(span.values.data) + done * size, count,
               span.group_size, scales, codes_.data() + first, ahead.After(first));
        for (const Target target : targets)
          writer_.Write(target.row, codes_.data(), first, first + count);
        done += count;
      }
    }
  }

  const QuantizeStage& stage_;
  const Destination& destination_;
  RowWriter writer_;
  int span_;
  Scratch<float> values_;
  Scratch<uint8_t> codes_;
  Scratch<float> scales_;
  Scratch<uint32_t> exponents_;
  std::vector<Target> targets_;
};

void QuantizeTokens(const QuantizeStage& stage, const Destination& destination, int begin,
                    int end) {
  Quantizer quantizer(stage, destination);
  for (int token = begin; token < end; ++token) quantizer.Quantize(token);
}

template <Format kFormat>
void QuantizeBlocksAs(const BlockQuantizeStage& stage, const Destination& destination, int begin,
                      int end) {
  BlockQuantizer<kFormat> quantizer(stage, destination);
  for (int token = begin; token < end; ++token) quantizer.Quantize(token);
}

void QuantizeBlocks(const BlockQuantizeStage& stage, const Destination& destination, int begin,
                    int end) {
  const Format format = stage.rows.options.format;
  (format == Format::kMxfp8   ? QuantizeBlocksAs<Format::kMxfp8>
   : format == Format::kMxfp4 ? QuantizeBlocksAs<Format::kMxfp4>
                              : QuantizeBlocksAs<Format::kNvfp4>)(stage, destination, begin, end);
}

}  // namespace
}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moed::internal {

HWY_EXPORT(QuantizeTokens);
HWY_EXPORT(QuantizeBlocks);

void RunOnCpu(const QuantizeStage& stage, ThreadPool* threads) {
  const Destination destination(stage.map, stage.y, stage.width);
  destination.Fill(threads, stage.width * int64_t{sizeof(float)}, [&](int begin, int end) {
    HWY_DYNAMIC_DISPATCH(QuantizeTokens)(stage, destination, begin, end);
  });
}

void RunOnCpu(const BlockQuantizeStage& stage, ThreadPool* threads) {
  const QuantizeStage& rows = stage.rows;
  const RowMap& map = rows.map;
  const int written = map.ZeroesPadding() ? map.WrittenRows() : 0;
  for (int row = 0; row < written; ++row) {
    if (map.IsPadding(row)) stage.scales.Write(row, nullptr);
  }
  for (int64_t row = map.rows; stage.scales.swizzled && row % kSwizzledRows != 0; ++row) {
    stage.scales.Write(row, nullptr);
  }
  const Destination destination(map, rows.y, rows.width / ValuesPerByte(rows.options.format));
  destination.Fill(threads, rows.width * int64_t{sizeof(float)}, [&](int begin, int end) {
    HWY_DYNAMIC_DISPATCH(QuantizeBlocks)(stage, destination, begin, end);
  });
}

}  // namespace moed::internal
#endif
