#include <algorithm>
#include <cmath>

#include "moed/tests/kernels/harness/cases.h"

namespace moed::test {
namespace {

// Returns L.
int DrawLocalExperts(Random& random, LayoutOptions& layout, Tensors& in) {
  const int experts = layout.num_experts;
  if (!random.OneIn(3)) return experts;
  if (random.OneIn(3)) {
    const int local = random.Int(1, experts);
    layout.local_experts = local;
    // Several experts may share a local one.
    HostTensor& map = in["expert_map"] =
        random.Uniform(random.IndexType(), {experts}, 0, local - 1);
    random.Sprinkle(map, 2, {-1});
    return local;
  }
  layout.first_expert = random.Pick({0, random.Int(0, experts - 1)});
  layout.expert_stride = random.Pick({1, 1, 2, 3, 8});
  const int fitting = CeilDiv(experts - layout.first_expert, layout.expert_stride);
  if (!random.OneIn(3)) layout.local_experts = random.Int(1, fitting);
  return layout.local_experts.value_or(fitting);
}

void DrawCapacity(Random& random, int mean, int most, LayoutOptions& layout) {
  const int capacity = random.Pick({0, 1, mean, mean + 1, random.Int(0, 3 * mean + 3)});
  layout.drop = random.Pick({Drop::kLast, Drop::kLightest});
  layout.pad_to_capacity = random.OneIn(3) && RoundUp(capacity, layout.align) <= most;
  layout.expert_capacity = layout.pad_to_capacity ? RoundUp(capacity, layout.align) : capacity;
}

HostTensor RandomIds(Random& random, int tokens, int slots, int experts) {
  HostTensor ids = random.Ids(random.Pick({DType::kI32, DType::kI32, DType::kI64}), tokens, slots,
                              experts, random.Pick({Load::kEven, Load::kSkewed}));
  const double huge = ids.dtype() == DType::kI64 ? 0x1p32 : INT32_MAX;
  if (random.OneIn(3)) random.Sprinkle(ids, 8, {-1, -1, 1.0 * experts, huge, -huge, 65536});
  // One expert takes many or all, so tokens name it more than once.
  if (random.OneIn(4))
    random.Sprinkle(ids, random.Pick({1, 3}), {1.0 * random.Int(0, experts - 1)});
  return ids;
}

HostTensor RandomWeights(Random& random, DType dtype, const Shape& shape) {
  HostTensor weights = random.OneIn(3) ? random.Ties(dtype, shape, 4) : random.Normal(dtype, shape);
  if (random.OneIn(5)) random.SprinkleSpecials(weights, 6);
  return weights;
}

HostTensor Pack(const HostTensor& ids, const HostTensor& weights) {
  HostTensor packed(DType::kI32, ids.shape());
  for (int64_t i = 0; i < ids.size(); ++i) {
    packed.SetBits(
        i, static_cast<uint64_t>(ids.Index(i)) << 16 | reference::BitsAt(weights.view(), i));
  }
  return packed;
}

// Returns the number of entries set. Any byte but zero is true.
int AddMask(Random& random, int tokens, int slots, int experts, Tensors& in) {
  HostTensor& mask = in["mask"] = HostTensor(DType::kBool, {tokens, experts});
  random.Sprinkle(mask, CeilDiv(experts, slots), {1, 1, 1, 0x80});
  return mask.size() - std::count(mask.bytes().begin(), mask.bytes().end(), 0);
}

}  // namespace

LayoutOptions RandomLayout(Random& random, int experts, int tokens, int slots, int most_rows,
                           Tensors& in) {
  LayoutOptions layout{.num_experts = experts};
  const int choices = tokens * slots;
  const int local = DrawLocalExperts(random, layout, in);
  const int align = random.Pick({1, 1, 1, 2, 3, 4, 16, 24, 128, 1000});
  if (std::clamp(choices, 1, local) * align <= 2 * most_rows) layout.align = align;
  if (random.OneIn(4)) DrawCapacity(random, choices / experts, 2 * most_rows / local, layout);
  layout.merge_duplicates = random.OneIn(5);
  if (random.OneIn(3)) layout.ranks = random.LogInt(1, experts);
  if (random.OneIn(4)) {
    const int enough = layout.pad_to_capacity
                           ? local * layout.expert_capacity.value_or(0)
                           : choices + std::min(local, choices) * (layout.align - 1);
    layout.truncate = random.OneIn(2);
    const int rows = layout.truncate ? random.Int(0, enough) : enough + random.Int(0, 9);
    layout.rows = RoundUp(rows, layout.align);
  }
  return layout;
}

Case<Plan> RandomPlan(Random& random, int least_slots, int most_slots) {
  const int experts = RandomExperts(random);
  int slots = std::min(most_slots, random.Pick({1, 2, 6, 8, 8, 9, 64, random.LogInt(1, 300)}));
  // Keeps expert_rows, which is [T, L], to a few million entries.
  slots = std::max<int64_t>(slots, int64_t{most_slots} * experts >> 21);
  const int tokens = least_slots == 0 ? RandomTokens(random, most_slots / slots)
                                      : CeilDiv(random.Int(least_slots, most_slots), slots);
  Case<Plan> call;
  LayoutOptions& layout = call.options.layout;
  if (random.OneIn(6) && tokens * experts <= 1 << 18) {
    const int set = AddMask(random, tokens, slots, experts, call.in);
    layout = RandomLayout(random, experts, set, 1, most_slots, call.in);
    if (!layout.rows) layout.max_choices = set + random.Int(0, 3);
    slots = experts;
  } else {
    layout = RandomLayout(random, experts, tokens, slots, most_slots, call.in);
    const HostTensor ids = RandomIds(random, tokens, slots, experts);
    if (random.OneIn(6)) {
      call.in["packed"] = Pack(ids, RandomWeights(random, DType::kBF16, ids.shape()));
    } else {
      call.in["ids"] = ids;
    }
  }
  if (random.OneIn(2) || (layout.drop == Drop::kLightest && !call.in.contains("packed"))) {
    call.in["weights"] = RandomWeights(random, random.FloatType(), {tokens, slots});
  }
  return call;
}

}  // namespace moed::test
