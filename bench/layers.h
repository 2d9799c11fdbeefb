// Times Forward on whole layers of real models' shapes.
#pragma once

#include <array>

#include "moed/bench/stopwatch.h"

namespace moed::bench {

struct LayerShape {
  const char* name;  // the model, and then the format of its weights
  int experts;
  int hidden;
  int inner;
  DType format;  // kU8 is MXFP4, kI8 is NVFP4, and kI32 is INT4 in groups of 32
  RouterOptions router;
  ExpertOptions options;
  bool biased = false;
  DType x_dtype = DType::kBF16;
  bool as_gptq = false;  // INT4 in groups of 128, with zero points and an activation order
};

constexpr RouterOptions kTop8{.top_k = 8, .renormalize = true};
constexpr ExpertOptions kGptOssExperts{
    .activation = ExpertActivation::kSwigluOai, .limit = 7, .interleaved = true};

inline constexpr std::array kLayerShapes = {
    LayerShape{"qwen3-moe/bf16", 128, 2048, 768, DType::kBF16, kTop8},
    LayerShape{"qwen3-moe/fp8", 128, 2048, 768, DType::kF8E4M3, kTop8},
    LayerShape{"deepseek-v3/fp8", 256, 7168, 2048, DType::kF8E4M3, kDeepSeekV3Router},
    LayerShape{"kimi-k2/fp8", 384, 7168, 2048, DType::kF8E4M3, SigmoidRouter(8, 2.827F)},
    LayerShape{"mixtral/bf16", 8, 4096, 14336, DType::kBF16, {.top_k = 2, .renormalize = true}},
    LayerShape{"gpt-oss/mxfp4",
               128,
               2880,
               2880,
               DType::kU8,
               {.top_k = 4, .renormalize = true},
               kGptOssExperts,
               true},
    LayerShape{"granite/bf16", 32, 1024, 512, DType::kBF16, kTop8},
    LayerShape{"qwen3-moe/int4", 128, 2048, 768, DType::kI32, kTop8},
    LayerShape{"kimi-k2/int4", 384, 7168, 2048, DType::kI32, SigmoidRouter(8, 2.827F)},
    LayerShape{"qwen3-moe/nvfp4", 128, 2048, 768, DType::kI8, kTop8},
    // Each of these differs from the first in one way, to expose slow paths.
    LayerShape{"qwen3-moe/f16", 128, 2048, 768, DType::kF16, kTop8, {}, false, DType::kF16},
    LayerShape{"qwen3-moe/f32", 128, 2048, 768, DType::kF32, kTop8, {}, false, DType::kF32},
    LayerShape{"qwen3-moe/transposed", 128, 2048, 768, DType::kBF16, kTop8, {.transposed = true}},
    LayerShape{.name = "qwen3-moe/gptq",
               .experts = 128,
               .hidden = 2048,
               .inner = 768,
               .format = DType::kI32,
               .router = kTop8,
               .as_gptq = true},
    LayerShape{"qwen3-moe/int4-f16", 128, 2048, 768, DType::kI32, kTop8, {}, false, DType::kF16},
    LayerShape{"odd-i/bf16", 128, 2048, 744, DType::kBF16, kTop8},
};

// The floor is the larger of reading the chosen experts once and of their arithmetic, each at the
// best rate that the device shows in the same run. Each launch has other tokens, and takes the next
// of several copies of the layer, so that no weights stay in a cache.
class LayerStopwatch {
 public:
  explicit LayerStopwatch(Rig& rig) : rig_(rig) {}

  Timing Time(const LayerShape& shape, bool skewed, int tokens);

 private:
  void Load(const LayerShape& shape);
  ExpertWeights Copy(int index) const;
  void MeasureRates();

  Rig& rig_;
  const LayerShape* loaded_ = nullptr;
  Memory memory_;
  ExpertWeights first_copy_;
  int64_t copy_bytes_ = 0;
  int copies_ = 0;
  double bytes_per_second_ = 0;
  double operations_per_second_ = 0;
};

}  // namespace moed::bench
