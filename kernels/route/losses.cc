#include "moed/kernels/route/losses.h"

#include "moed/kernels/core/check.h"
#include "moed/kernels/route/route_internal.h"

namespace moed::internal {
namespace {

constexpr int kMaxSequences = 1 << 20;

LossGate LossGateOf(const auto& options, const auto& inputs) {
  return {GateOf(options.router, inputs.logits, {}), options.losses.value_or(LossOptions{}),
          PaddingOf(inputs)};
}

bool NeedsCounts(const Route::Inputs& inputs, const Route::Outputs& outputs) {
  return outputs.balance_counts || (outputs.balance_loss && !inputs.total_counts);
}

// The K largest logits of each token, whatever bias, groups and forced ids make the router choose.
Tensor EnqueuePlainChoices(const LossGate& gate, Launcher& launcher) {
  Tensor ids;
  launcher.Require(ids, DType::kI32, {gate.tokens, gate.slots});
  SelectStage plain{gate};
  // The weights are not kept. These are the cheapest, and have a common router's CUDA kernel.
  plain.router = {.top_k = gate.router.top_k,
                  .groups = 1,
                  .top_groups = 1,
                  .renormalize = true,
                  .soft_cap = gate.router.soft_cap,
                  .shared_experts = gate.router.shared_experts};
  plain.padding = gate.padding;
  plain.ids = ids.data;
  launcher.Launch(plain);
  return ids;
}

// Without `counts` there is no balance loss.
LossFactors FactorsOf(const LossGate& gate, const Tensor& counts, const Launcher& launcher) {
  LossFactors factors{gate};
  if (IsFloating(counts.dtype)) {
    factors.real_counts = Floats(counts);
  } else {
    factors.whole_counts = Indices(counts);
  }
  factors.status = launcher.status_word();
  return factors;
}

}  // namespace

absl::Status CheckPadding(const Gate& gate, const Tensor& active_tokens,
                          const Tensor& padding_mask) {
  MOED_RETURN_IF_ERROR(CheckOptional("active_tokens", active_tokens, kIndices, {kOneValue}));
  return CheckOptional("padding_mask", padding_mask, Only(DType::kBool),
                       {SameAs("logits", gate.tokens, "tokens")});
}

absl::Status CheckLosses(const Gate& gate, const std::optional<LossOptions>& losses,
                         const Tensor& total_counts) {
  if (!losses) return total_counts ? Invalid("total_counts", "needs losses") : absl::OkStatus();
  const int sequences = losses->sequences;
  MOED_RETURN_IF_ERROR(CheckRange("losses.sequences", sequences, 1, kMaxSequences));
  if (gate.tokens % sequences != 0) {
    return Invalid("losses.sequences", "is ", sequences, "; expected a divisor of the ",
                   gate.tokens, " tokens in logits");
  }
  return CheckOptional(
      "total_counts", total_counts, kIndices | Only(DType::kF32),
      {SameAs("losses", sequences, "sequences"), SameAs("logits", gate.experts, "experts")});
}

bool CountsOwnChoices(const Route::Options& options, const Route::Inputs& inputs,
                      const Route::Outputs& outputs) {
  return NeedsCounts(inputs, outputs) && !inputs.bias && !inputs.forced_ids &&
         options.router.groups <= 1;
}

void EnqueueLosses(const Route::Options& options, const Route::Inputs& inputs,
                   Route::Outputs outputs, Launcher& launcher) {
  const LossGate gate = LossGateOf(options, inputs);
  if (NeedsCounts(inputs, outputs)) {
    const Tensor ids = CountsOwnChoices(options, inputs, outputs)
                           ? outputs.ids
                           : EnqueuePlainChoices(gate, launcher);
    launcher.Require(outputs.balance_counts, DType::kI32, {gate.losses.sequences, gate.experts});
    launcher.Launch(BalanceCountStage{gate, Indices(ids), outputs.balance_counts.as<int32_t>()});
  }
  if (!outputs.balance_loss && !outputs.z_loss) return;
  Tensor counts;
  if (outputs.balance_loss)
    counts = inputs.total_counts ? inputs.total_counts : outputs.balance_counts;
  launcher.Launch(LossStage{FactorsOf(gate, counts, launcher), launcher.Scratch<float>(gate.tokens),
                            launcher.Scratch<float>(gate.tokens), outputs.balance_loss.as<float>(),
                            outputs.z_loss.as<float>()});
}

void EnqueueLossGradient(const RouteGradient::Options& options, const RouteGradient::Inputs& inputs,
                         const Tensor& grad_logits, Launcher& launcher) {
  const LossGate gate = LossGateOf(options, inputs);
  launcher.Launch(LossGradientStage{FactorsOf(gate, inputs.total_counts, launcher),
                                    Floats(inputs.grad_balance_loss), Floats(inputs.grad_z_loss),
                                    launcher.Scratch<float>(3), grad_logits.as<float>(),
                                    static_cast<bool>(inputs.grad_weights)});
}

}  // namespace moed::internal
