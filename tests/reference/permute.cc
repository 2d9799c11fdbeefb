#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "moed/tests/reference/quantized_rows.h"
#include "moed/tests/reference/reference.h"
#include "moed/tests/reference/slots.h"

namespace moed::reference {
namespace {

// A row of the output that a slot fills.
struct Move {
  int64_t row, slot, token;
};

void AddQuantizedRows(const QuantizationOptions& options, bool weigh, const RowInputs& inputs,
                      const Slots& slots, const std::vector<Move>& moves, int64_t rows,
                      Answer& answer) {
  QuantizedRows y(options, inputs.x, inputs.scales, rows, "row_scales", answer);
  for (const auto [row, slot, token] : moves) {
    const auto weight = weigh ? std::optional(slots.weights[slot]) : std::nullopt;
    y.Write(row, ReadRow(inputs.x, token, weight), slots.ids.empty() ? -1 : slots.ids[slot]);
  }
}

void AddPlainRows(bool weigh, const Tensor& x, const Slots& slots, const std::vector<Move>& moves,
                  int64_t rows, Answer& answer) {
  const int64_t width = x.shape[1];
  const int64_t row_bytes = width * SizeOf(x.dtype);
  HostTensor& y = answer.Add("y", x.dtype, {rows, width});
  for (const auto [row, slot, token] : moves) {
    std::memcpy(&y.bytes()[row * row_bytes], x.as<char>() + token * row_bytes, row_bytes);
    if (!weigh) continue;
    const std::vector<float> weighed = ReadRow(x, token, slots.weights[slot]);
    for (int64_t h = 0; h < width; ++h) y.Set(row * width + h, weighed[h]);
  }
}

void AddMovedScales(const Tensor& x_scales, bool transposed, const std::vector<Move>& moves,
                    int64_t rows, Answer& answer) {
  const int64_t words = x_scales.shape[1];
  const int64_t pitch = RoundUp(rows, 4);
  HostTensor& scales = answer.Add("row_scales", x_scales.dtype,
                                  transposed ? Shape{words, pitch} : Shape{rows, words});
  for (const Move& move : moves) {
    for (int64_t word = 0; word < words; ++word) {
      scales.SetBits(transposed ? word * pitch + move.row : move.row * words + word,
                     BitsAt(x_scales, move.token * words + word));
    }
  }
}

void AddRowWeights(const Slots& slots, const std::vector<Move>& moves, int64_t rows,
                   Answer& answer) {
  HostTensor& weights = answer.Add("row_weights", DType::kF32, {rows});
  for (const Move& move : moves) {
    weights.Set(move.row, slots.weights[move.slot]);
    if (std::isnan(weights[move.row])) answer.Allow("row_weights", move.row, kSameValue);
  }
}

bool HasTransposedScales(const RowOptions& options) {
  if (!options.quantization) return options.transpose_scales;
  return IsTransposed(options.quantization->scale_layout);
}

// Calls `visit(name, index)` for each element of `row` in the outputs that have rows.
template <class Visit>
void VisitRow(const RowOptions& options, int64_t row, const Answer& answer, Visit visit) {
  for (const std::string name : {"y", "row_weights", "row_scales"}) {
    if (!answer.tensors.contains(name)) continue;
    const Shape& shape = answer[name].shape();
    if (name == "row_scales" && HasTransposedScales(options)) {
      for (int64_t word = 0; word < shape[0]; ++word) visit(name, word * shape[1] + row);
    } else if (name == "row_scales" && options.quantization && row < shape[0]) {
      for (int64_t group = 0; group < shape[1]; ++group) {
        visit(name, BlockScaleAt(*options.quantization, shape, row, group));
      }
    } else if (row < shape[0]) {
      const int64_t width = shape.rank() == 2 ? shape[1] : 1;
      for (int64_t h = 0; h < width; ++h) visit(name, row * width + h);
    }
  }
}

void AllowAnything(const RowOptions& options, int64_t row, Answer& answer) {
  VisitRow(options, row, answer,
           [&](const std::string& name, int64_t i) { answer.Allow(name, i, INFINITY); });
}

void LeaveUnwritten(const RowOptions& options, int64_t first, int64_t rows, Answer& answer) {
  constexpr uint64_t kUnwrittenBits = uint64_t{0x0101010101010101} * kUnwrittenByte;
  for (int64_t row = first; row < rows; ++row) {
    VisitRow(options, row, answer, [&](const std::string& name, int64_t i) {
      answer.tensors.at(name).SetBits(i, kUnwrittenBits);
    });
  }
  // The rows that round a pitch up are both padding and past num_rows.
  for (int64_t row = rows; row % 4 != 0; ++row) AllowAnything(options, row, answer);
}

// The rows that two slots name, or on which the two maps disagree.
std::vector<int64_t> MismatchedRows(const std::vector<Move>& moves, const Tensor& row_tokens,
                                    int64_t rows) {
  std::vector<int> namings(rows);
  std::vector<int64_t> tokens(rows, -1);
  for (const Move& move : moves) {
    ++namings[move.row];
    tokens[move.row] = move.token;
  }
  std::vector<int64_t> mismatched;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t claimed = row_tokens ? IndexAt(row_tokens, row) : tokens[row];
    if (namings[row] > 1 || std::max<int64_t>(claimed, -1) != tokens[row]) {
      mismatched.push_back(row);
    }
  }
  return mismatched;
}

Answer Scatter(const RowOptions& options, const Permute::Inputs& inputs, int64_t rows) {
  Answer answer;
  const Slots slots = ReadSlots(inputs);
  const std::vector<int64_t> slot_rows = ReadSlotRows(inputs.slot_rows, rows, answer);
  std::vector<Move> moves;
  for (int64_t slot = 0; slot < std::ssize(slot_rows); ++slot) {
    if (slot_rows[slot] < 0) continue;
    moves.push_back({slot_rows[slot], slot, slot / inputs.slot_rows.shape[1]});
  }

  if (options.quantization) {
    AddQuantizedRows(*options.quantization, options.weigh_input, inputs, slots, moves, rows,
                     answer);
  } else {
    AddPlainRows(options.weigh_input, inputs.x, slots, moves, rows, answer);
  }
  if (inputs.x_scales) {
    AddMovedScales(inputs.x_scales, options.transpose_scales, moves, rows, answer);
  }
  if (slots.weighted) AddRowWeights(slots, moves, rows, answer);

  if (options.unused_rows == UnusedRows::kUnwritten && inputs.num_rows) {
    LeaveUnwritten(options, std::max<int64_t>(IndexAt(inputs.num_rows, 0), 0), rows, answer);
  }
  for (const int64_t row : MismatchedRows(moves, inputs.row_tokens, rows)) {
    answer.Report(Fault::kPlanMismatch, row);
    AllowAnything(options, row, answer);
  }
  return answer;
}

}  // namespace

Answer Compute(const Permute::Options& options, const Permute::Inputs& inputs) {
  if (inputs.slot_rows) {
    return Scatter(
        options, inputs,
        inputs.row_tokens ? inputs.row_tokens.shape[0] : options.layout.rows.value_or(0));
  }
  const Rows rows = options.unused_rows == UnusedRows::kTrimmed ? Rows::kTrimmed : Rows::kBound;
  Answer answer = Compute(Plan::Options{options.layout}, inputs, rows);
  Permute::Inputs planned = inputs;
  planned.slot_rows = answer["slot_rows"].view();
  planned.num_rows = answer["num_rows"].view();
  answer.Merge(Scatter(options, planned, answer["row_tokens"].size()));
  return answer;
}

}  // namespace moed::reference
