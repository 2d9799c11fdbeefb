#include "moed/tests/reference/quantized_rows.h"
#include "moed/tests/reference/reference.h"

namespace moed::reference {

Answer Compute(const Quantize::Options& options, const Quantize::Inputs& inputs) {
  const bool per_expert = UsesExpertScales(options.quantization, inputs.scales);
  const int64_t copies = per_expert && inputs.ids.shape.rank() == 2 ? inputs.ids.shape[1] : 1;
  const int64_t rows = inputs.x.shape[0] * copies;
  Answer answer;
  QuantizedRows y(options.quantization, inputs.x, inputs.scales, rows, "scales", answer);
  for (int64_t row = 0; row < rows; ++row) {
    if (inputs.counts) {
      const int64_t run = rows / inputs.counts.shape[0];
      const int64_t count = IndexAt(inputs.counts, row / run);
      if (count < 0 || count > run) answer.Report(Fault::kBadCount, row / run);
      if (row % run >= count || count > run) continue;
    }
    y.Write(row, ReadRow(inputs.x, row / copies), per_expert ? IndexAt(inputs.ids, row) : -1);
  }
  return answer;
}

}  // namespace moed::reference
