#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "moed/tests/reference/activation.h"
#include "moed/tests/reference/numbers.h"
#include "moed/tests/reference/reference.h"

namespace moed::reference {
namespace {

using Doubles = std::vector<double>;

double FromE2M1(uint64_t code) {
  const uint64_t exponent = code >> 1 & 3;
  const double fraction = static_cast<double>(code & 1) / 2;
  const double size =
      exponent == 0 ? fraction : std::ldexp(1 + fraction, static_cast<int>(exponent) - 1);
  return (code & 8) != 0 ? -size : size;
}

// One expert's matrix and bias as plain numbers.
struct PlainMatrix {
  PlainMatrix(const ExpertMatrices& stack, int64_t expert, bool transposed, bool in_halves) {
    const Shape& shape = stack.values.shape;
    outputs = shape[transposed ? 2 : 1];
    inputs = shape.rank() == 4 ? 2 * shape[2] * shape[3] : shape[transposed ? 1 : 2];
    if (stack.values.dtype == DType::kI32) inputs *= 8;
    values.resize(outputs * inputs);
    for (int64_t out = 0; out < outputs; ++out) {
      bias.push_back(ValueOr(stack.bias, expert * outputs + out, 0));
      const double factor = ValueOr(stack.row_scales, expert * outputs + out, 1);
      const int64_t order = in_halves ? 2 * expert + 2 * out / outputs : expert;
      for (int64_t in = 0; in < inputs; ++in) {
        values[out * inputs + (stack.order ? IndexAt(stack.order, order * inputs + in) : in)] =
            factor * (transposed ? ValueAt(stack.values, (expert * inputs + in) * outputs + out)
                                 : Weight(stack, expert, out, in, in_halves));
      }
    }
  }

  double Weight(const ExpertMatrices& stack, int64_t expert, int64_t out, int64_t in,
                bool in_halves) const {
    const int64_t at = (expert * outputs + out) * inputs + in;
    if (stack.values.dtype == DType::kI32) {
      const int64_t group = at / (inputs / stack.scales.shape[2]);
      const auto code = static_cast<int>(BitsAt(stack.values, at / 8) >> (at % 8 * 4) & 15);
      return (code - ValueOr(stack.zero_points, group, 8)) * ValueAt(stack.scales, group);
    }
    if (stack.scales.dtype == DType::kF8E4M3) {
      return FromE2M1(BitsAt(stack.values, at / 2) >> (at % 2 * 4)) *
             ValueAt(stack.scales, at / 16);
    }
    if (stack.values.dtype == DType::kU8) {
      const int exponent = static_cast<int>(BitsAt(stack.scales, at / 32)) - 127;
      return std::ldexp(FromE2M1(BitsAt(stack.values, at / 2) >> (at % 2 * 4)), exponent);
    }
    if (!stack.scales) return ValueAt(stack.values, at);
    const Shape& blocks = stack.scales.shape;
    const bool up = in_halves && out >= outputs / 2;
    const int64_t block = up ? blocks[1] / 2 + (out - outputs / 2) / 128 : out / 128;
    return ValueAt(stack.values, at) *
           ValueAt(stack.scales, (expert * blocks[1] + block) * blocks[2] + in / 128);
  }

  double Dot(int64_t out, const Doubles& x) const {
    double sum = 0;
    for (int64_t in = 0; in < inputs; ++in) sum += values[out * inputs + in] * x[in];
    return sum + bias[out];
  }

  // The 2-norm of the terms of Dot.
  double Spread(int64_t out, const Doubles& x) const {
    double sum = 0;
    for (int64_t in = 0; in < inputs; ++in) {
      const double term = values[out * inputs + in] * x[in];
      sum += term * term;
    }
    return std::sqrt(sum);
  }

  int64_t outputs;
  int64_t inputs;
  Doubles values;
  Doubles bias;
};

// The sums of a batch in float64, and how far the kernels' roundings can move each.
class LayerSums {
 public:
  explicit LayerSums(const Tensor& x)
      : x_(x), width_(x.shape[1]), sums_(x.shape.elements()), slack_(sums_.size()) {}

  Doubles Token(int64_t token, double factor = 1) const {
    Doubles row(width_);
    for (int64_t h = 0; h < width_; ++h) row[h] = factor * ValueAt(x_, token * width_ + h);
    return row;
  }

  void AddInput(int64_t token, double weight) {
    const Doubles row = Token(token, weight);
    for (int64_t h = 0; h < width_; ++h) Add(token, h, row[h], 0, std::abs(row[h]));
  }

  struct Use {
    int64_t token;
    double weight;
  };

  void AddExpert(const ExpertOptions& options, const ExpertWeights& weights, int64_t expert,
                 const std::vector<Use>& uses) {
    const PlainMatrix gate_up(weights.gate_up, expert, options.transposed,
                              options.gated() && !options.interleaved);
    const PlainMatrix down(weights.down, expert, options.transposed, false);
    // Such a call may round the inputs of both GEMMs to FP8, with its three bits of mantissa.
    const bool quantized = x_.dtype == DType::kBF16 && x_.shape[0] > Experts::kMaxInvariantTokens &&
                           weights.down.values.dtype == DType::kF8E4M3;
    // A CPU may round them to 8-bit integers, with a scale for each 16.
    const bool integers =
        weights.down.values.dtype == DType::kU8 || weights.down.values.dtype == DType::kI32;
    Doubles inner(down.inputs);
    Doubles sizes(down.inputs);
    for (const auto& [token, weight] : uses) {
      const Doubles x = Token(token, options.weigh_input ? weight : 1);
      for (int64_t i = 0; i < down.inputs; ++i) {
        const double g = gate_up.Dot(options.interleaved ? 2 * i : i, x);
        const int64_t up = options.interleaved ? 2 * i + 1 : down.inputs + i;
        const double u = options.gated() ? gate_up.Dot(up, x) : g;
        inner[i] = Activated(options, g, u);
        sizes[i] = (1 + std::abs(g)) * (1 + std::abs(u));
      }
      const Doubles largest(
          down.inputs,
          std::abs(std::ranges::max(inner, {}, [](double value) { return std::abs(value); })));
      const double factor = options.weigh_input ? 1 : weight;
      for (int64_t h = 0; h < width_; ++h) {
        const double y = down.Dot(h, inner);
        const double summed = std::abs(factor) * (std::abs(y) + down.Spread(h, sizes));
        const double rounded = std::abs(factor) * (std::abs(y) + 3 * down.Spread(h, inner));
        double coarse = quantized ? 16 * (rounded + summed) : rounded;
        if (integers) coarse = 3 * (rounded + summed + std::abs(factor) * down.Spread(h, largest));
        Add(token, h, factor * y, coarse, summed);
      }
    }
  }

  void AddRouted(const ExpertOptions& options, const Experts::Inputs& inputs) {
    std::map<int64_t, std::vector<Use>> uses;
    for (int64_t slot = 0; slot < inputs.ids.shape.elements(); ++slot) {
      const int64_t id = IndexAt(inputs.ids, slot);
      if (id < options.first_expert) continue;
      if (id - options.first_expert >= inputs.experts.down.values.shape[0]) continue;
      uses[id - options.first_expert].push_back(
          {slot / inputs.ids.shape[1], ValueAt(inputs.weights, slot)});
    }
    for (const auto& [expert, its] : uses) AddExpert(options, inputs.experts, expert, its);
  }

  Answer Rounded(DType dtype) const {
    Answer answer;
    HostTensor& x = answer.Add("x", dtype == DType::kNone ? x_.dtype : dtype, x_.shape);
    const double last_place = x.dtype() == DType::kBF16  ? 0x1p-7
                              : x.dtype() == DType::kF16 ? 0x1p-10
                                                         : 0;
    for (int64_t i = 0; i < x.size(); ++i) {
      x.Set(i, sums_[i]);
      const double least = x.dtype() == DType::kF16 ? 0x1p-24 : kSameValue;
      answer.Allow("x", i, slack_[i] + last_place * std::abs(sums_[i]) + least);
    }
    return answer;
  }

 private:
  // `rounded` is the size of what a BF16 call rounds on the way, and `summed` of what any call
  // sums.
  void Add(int64_t token, int64_t column, double term, double rounded, double summed) {
    sums_[token * width_ + column] += term;
    slack_[token * width_ + column] +=
        (x_.dtype == DType::kBF16 ? 0x1p-8 * rounded : 0) + 1e-4 * summed;
  }

  Tensor x_;
  int64_t width_;
  Doubles sums_;
  Doubles slack_;
};

double GateDot(const Tensor& gate, int64_t row, const Tensor& x, int64_t token) {
  const int64_t width = x.shape[1];
  double sum = 0;
  for (int64_t h = 0; h < width; ++h) {
    sum += ValueAt(gate, row * width + h) * ValueAt(x, token * width + h);
  }
  return sum;
}

}  // namespace

Answer Compute(const Experts::Options& options, const Experts::Inputs& inputs) {
  LayerSums sums(inputs.x);
  sums.AddRouted(options.experts, inputs);
  return sums.Rounded(options.x_dtype);
}

HostTensor GateLogits(const Forward::Inputs& inputs) {
  const LayerWeights& layer = inputs.layer;
  const int64_t experts = layer.gate.shape[0];
  HostTensor logits(DType::kF32, {inputs.x.shape[0], experts});
  for (int64_t i = 0; i < logits.size(); ++i) {
    logits.Set(i, GateDot(layer.gate, i % experts, inputs.x, i / experts) +
                      ValueOr(layer.gate_bias, i % experts, 0));
  }
  return logits;
}

Answer Compute(const Forward::Options& options, const Forward::Inputs& inputs) {
  const LayerWeights& layer = inputs.layer;
  LayerSums sums(inputs.x);
  HostTensor ids(DType::kI64, inputs.ids.shape);
  for (int64_t slot = 0; slot < ids.size(); ++slot) {
    int64_t id = IndexAt(inputs.ids, slot);
    if (const Tensor& map = layer.expert_map) {
      id = id >= 0 && id < map.shape[0] ? IndexAt(map, id) : -1;
    }
    ids.SetBits(slot, id);
  }
  sums.AddRouted(options.layer.experts, {inputs.x, ids.view(), inputs.weights, layer.experts});
  const int64_t real = layer.experts.down.values.shape[0];
  for (int64_t slot = 0; slot < ids.size(); ++slot) {
    const int64_t id = ids.Index(slot);
    if (id < real || id >= real + options.layer.router.zero_experts) continue;
    sums.AddInput(slot / inputs.ids.shape[1], ValueAt(inputs.weights, slot));
  }
  if (layer.shared.down.values && !options.routed_only) {
    std::vector<LayerSums::Use> uses;
    uses.reserve(inputs.x.shape[0]);
    for (int64_t token = 0; token < inputs.x.shape[0]; ++token) {
      uses.push_back(
          {token, layer.shared_gate ? Sigmoid(GateDot(layer.shared_gate, 0, inputs.x, token)) : 1});
    }
    ExpertOptions shared = options.layer.shared;
    shared.weigh_input = false;
    sums.AddExpert(shared, layer.shared, 0, uses);
  }
  return sums.Rounded(options.x_dtype);
}

}  // namespace moed::reference
