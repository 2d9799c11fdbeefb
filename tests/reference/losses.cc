#include "moed/tests/reference/losses.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "moed/tests/reference/gate.h"

namespace moed::reference {
namespace {

constexpr double kLossSlack = 1e-5;

int64_t SequenceOf(const LossOptions& losses, int64_t tokens, int64_t token) {
  return losses.interleaved ? token % losses.sequences : token * losses.sequences / tokens;
}

// What both losses take from one token.
struct TokenShares {
  TokenShares(const RouterOptions& router, const Gate& gate) {
    double largest = -HUGE_VAL;
    for (int e = 0; e < gate.experts(); ++e) largest = std::fmax(largest, gate.logit(e));
    for (int e = 0; e < gate.experts(); ++e) {
      softmax.push_back(gate.logit(e) > -HUGE_VAL ? std::exp(gate.logit(e) - largest) : 0);
    }
    const double sum = std::accumulate(softmax.begin(), softmax.end(), 0.0);
    log_sum = largest + std::log(sum);
    for (double& share : softmax) share /= sum;
    probabilities = softmax;
    log_slopes.assign(gate.experts(), 1);
    if (router.score != Score::kSigmoid && router.score != Score::kSqrtSoftplus) return;
    double scores = 1e-20;
    for (int e = 0; e < gate.experts(); ++e) scores += gate.Score(e).value;
    for (int e = 0; e < gate.experts(); ++e) {
      const double score = gate.Score(e).value;
      probabilities[e] = score / scores;
      log_slopes[e] = router.score == Score::kSigmoid
                          ? 1 - score
                          : 1 / (1 + std::exp(-gate.logit(e))) / (2 * score * score);
    }
  }

  double log_sum;
  std::vector<double> softmax;
  std::vector<double> probabilities;
  std::vector<double> log_slopes;  // of the scores that are normalized
};

// What multiplies a probability in the balance loss, for each sequence and expert.
std::vector<double> BalanceFactors(const Tensor& counts, int top_k, Answer& answer) {
  std::vector<double> factors = HostTensor(counts).Values();
  for (size_t i = 0; i < factors.size(); ++i) {
    if (factors[i] >= 0 && std::isfinite(factors[i])) continue;
    answer.Report(Fault::kBadTotal, i);
    factors[i] = 0;
  }
  const auto sequences = static_cast<double>(counts.shape[0]);
  double length = std::accumulate(factors.begin(), factors.end(), 0.0) / (top_k * sequences);
  if (counts.dtype != DType::kF32) length = std::max(std::floor(length), 1.0);
  for (double& factor : factors) {
    if (length > 0) factor *= counts.shape[1] / (top_k * length * length) / sequences;
  }
  return factors;
}

int64_t RealTokens(const auto& inputs) {
  int64_t tokens = 0;
  for (int64_t t = 0; t < inputs.logits.shape[0]; ++t) tokens += IsPadding(inputs, t) ? 0 : 1;
  return tokens;
}

void CountLargestLogits(const Gate& gate, int top_k, int64_t first, HostTensor& counts) {
  std::vector<int> order(gate.experts());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int e) { return std::fmax(gate.logit(e), -HUGE_VAL); });
  for (int k = 0; k < top_k; ++k) counts.Set(first + order[k], counts[first + order[k]] + 1);
}

}  // namespace

void AddLosses(const Route::Options& options, const Route::Inputs& inputs, Answer& answer) {
  const RouterOptions& router = options.router;
  const LossOptions losses = options.losses.value_or(LossOptions());
  const int64_t tokens = inputs.logits.shape[0];
  const int experts = NumExperts(router, inputs.logits);
  HostTensor& counts = answer.Add("balance_counts", DType::kI32, {losses.sequences, experts});
  std::vector<double> sums(counts.size());
  double squares = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    if (IsPadding(inputs, token)) continue;
    const Gate gate(router, inputs.logits, {}, token);
    const int64_t first = SequenceOf(losses, tokens, token) * experts;
    CountLargestLogits(gate, router.top_k, first, counts);
    const TokenShares shares(router, gate);
    for (int e = 0; e < experts; ++e) sums[first + e] += shares.probabilities[e];
    squares += shares.log_sum * shares.log_sum;
  }
  const std::vector<double> factors = BalanceFactors(
      inputs.total_counts ? inputs.total_counts : counts.view(), router.top_k, answer);
  const double balance = std::inner_product(sums.begin(), sums.end(), factors.begin(), 0.0);
  const double z = squares / std::max<int64_t>(RealTokens(inputs), 1);
  answer.Add("balance_loss", DType::kF32, {1}, balance);
  answer.Allow("balance_loss", 0, kLossSlack * balance);
  answer.Add("z_loss", DType::kF32, {1}, z);
  answer.Allow("z_loss", 0, kLossSlack * (z + std::sqrt(z)));
}

void AddLossGradient(const RouteGradient::Options& options, const RouteGradient::Inputs& inputs,
                     Answer& answer) {
  const RouterOptions& router = options.router;
  const LossOptions losses = options.losses.value_or(LossOptions());
  const int64_t tokens = inputs.logits.shape[0];
  const int experts = NumExperts(router, inputs.logits);
  const std::vector<double> factors =
      inputs.total_counts ? BalanceFactors(inputs.total_counts, router.top_k, answer)
                          : std::vector<double>(int64_t{losses.sequences} * experts);
  const double by_balance = ValueOr(inputs.grad_balance_loss, 0, 0);
  const double by_z = ValueOr(inputs.grad_z_loss, 0, 0) / RealTokens(inputs);
  HostTensor& gradient = answer.tensors.at("grad_logits");
  for (int64_t token = 0; token < tokens; ++token) {
    if (IsPadding(inputs, token)) continue;
    const Gate gate(router, inputs.logits, {}, token);
    const TokenShares shares(router, gate);
    const double* factor = &factors[SequenceOf(losses, tokens, token) * experts];
    const double mean =
        std::inner_product(shares.probabilities.begin(), shares.probabilities.end(), factor, 0.0);
    for (int e = 0; e < experts; ++e) {
      const int64_t at = token * inputs.logits.shape[1] + e;
      if (!std::isfinite(ValueAt(inputs.logits, at))) continue;
      const double balance = by_balance * shares.probabilities[e] * shares.log_slopes[e];
      const double z = by_z * 2 * shares.softmax[e];
      const double tanh = router.soft_cap > 0 ? gate.logit(e) / router.soft_cap : 0;
      const double own = (balance * (factor[e] - mean) + z * shares.log_sum) * (1 - tanh * tanh);
      gradient.Set(at, gradient[at] + own);
      const double magnitudes =
          std::abs(balance) * (factor[e] + mean) + std::abs(z) * (std::abs(shares.log_sum) + 1);
      answer.slack.at("grad_logits")[at] += kLossSlack * magnitudes + 1e-12;
    }
  }
}

}  // namespace moed::reference
