#pragma once

#include <optional>
#include <string>
#include <vector>

#include "moed/kernels/quantize/quantization_options.h"
#include "moed/tests/reference/answer.h"

namespace moed::reference {

// Row `token` of x. With a weight, each value is multiplied by it and rounded to x's dtype.
std::vector<float> ReadRow(const Tensor& x, int64_t token, std::optional<float> weight = {});

bool UsesExpertScales(const QuantizationOptions& options, const Tensor& given_scales);

// The flat index of a scale in a layout that is not transposed.
int64_t BlockScaleAt(const QuantizationOptions& options, const Shape& scales, int64_t row,
                     int64_t block);

// Adds "y" and any computed scales to an answer, as zeros, and then fills them row by row.
class QuantizedRows {
 public:
  QuantizedRows(const QuantizationOptions& options, const Tensor& x, const Tensor& given_scales,
                int64_t rows, std::string scales_name, Answer& answer);

  // `expert` matters only where each has a scale.
  void Write(int64_t row, std::vector<float> values, int64_t expert);

 private:
  // Only an activation is inexact, so without one `least` and `most` are `value`.
  struct Scale {
    float value, least, most;
  };

  void WriteBlocks(int64_t row, const std::vector<float>& values, const std::vector<float>& errors,
                   int64_t expert);
  bool ComputesScales() const;
  std::optional<float> GivenScale(int64_t expert);
  Scale ScaleOf(const std::vector<float>& values, const std::vector<float>& errors, int64_t begin,
                int64_t end) const;
  void StoreScale(int64_t row, int64_t group, const Scale& scale);
  void StoreValue(int64_t at, float value, float error, const Scale& scale);

  QuantizationOptions options_;
  DType x_dtype_;
  Tensor given_scales_;
  std::string scales_name_;
  Answer& answer_;
  int64_t width_;
  HostTensor& y_;
  int64_t group_size_;
  int64_t scale_words_ = 0;  // of a row, in a transposed layout
};

}  // namespace moed::reference
