#pragma once

#include <optional>

#include "moed/kernels/core/op.h"

namespace moed {

enum class Drop : uint8_t {
  kLast,
  kLightest,  // by signed weight; NaN is lightest, and of equal weights the later choice goes
};
constexpr auto NamesOf(Drop /*kind*/) { return std::array{"last", "lightest"}; }

struct LayoutOptions {
  static constexpr std::string_view kName = "Layout";

  int num_experts = 0;
  // Local expert j is first_expert + j * expert_stride. By default there are as many as fit.
  int first_expert = 0;
  std::optional<int> local_experts;
  int expert_stride = 1;
  int align = 1;
  std::optional<int> rows;  // fixes R
  bool truncate = false;    // drop what does not fit in `rows`, last rows first
  std::optional<int> expert_capacity;
  Drop drop = Drop::kLast;
  bool pad_to_capacity = false;  // expert_capacity must then be a multiple of align
  bool merge_duplicates = false;
  // Consecutive shares of all E experts, of which the first E % ranks hold one more. They are for
  // rank_counts and token_ranks, which count every id in [0, E), local or not, dropped or not.
  int ranks = 0;
  // With a mask and no `rows`: the most entries that are set, which stands for T * K in R's bound.
  std::optional<int> max_choices;
  // Permute and Dispatch leave the padding of their rows, weights and scales unwritten, not zero.
  bool skip_padding = false;

  // For DeepGEMM's contiguous GEMMs. `align` must be DeepGEMM's own, or it silently mixes experts.
  static constexpr LayoutOptions DeepGemm(int num_experts, int align = 128) {
    return {.num_experts = num_experts, .align = align, .skip_padding = true};
  }
  // For its masked GEMMs, which take `capacity` rows of each expert and Plan's `counts`.
  static constexpr LayoutOptions DeepGemmMasked(int num_experts, int capacity) {
    return {.num_experts = num_experts,
            .expert_capacity = capacity,
            .pad_to_capacity = true,
            .skip_padding = true};
  }

  static void Visit(auto& self, auto&& visit) {
    visit("num_experts", self.num_experts);
    visit("first_expert", self.first_expert);
    visit("local_experts", self.local_experts);
    visit("expert_stride", self.expert_stride);
    visit("align", self.align);
    visit("rows", self.rows);
    visit("truncate", self.truncate);
    visit("expert_capacity", self.expert_capacity);
    visit("drop", self.drop);
    visit("pad_to_capacity", self.pad_to_capacity);
    visit("merge_duplicates", self.merge_duplicates);
    visit("ranks", self.ranks);
    visit("max_choices", self.max_choices, Scope::kLibrary);
    visit("skip_padding", self.skip_padding, Scope::kLibrary);
  }
  bool operator==(const LayoutOptions&) const = default;
};

// Gives each choice a row, ordered by local expert, then token, then slot.
struct Plan {
  static constexpr std::string_view kName = "plan";

  struct Options {
    LayoutOptions layout;

    static void Visit(auto& self, auto&& visit) { visit("layout", self.layout); }
    bool operator==(const Options&) const = default;
  };

  // Exactly one of ids, packed and mask.
  struct Inputs {
    Tensor ids;         // [T, K]
    Tensor packed;      // [T, K] I32, which also gives the weights unless `weights` does
    Tensor mask;        // [T, E] BOOL; K is then E
    Tensor weights;     // [T, K]
    Tensor expert_map;  // [E]

    static void Visit(auto& self, auto&& visit) {
      visit("ids", self.ids, Role::kIndices);
      visit("packed", self.packed, Role::kIndices);
      visit("mask", self.mask, Role::kMask);
      visit("weights", self.weights, Role::kWeights);
      visit("expert_map", self.expert_map, Role::kIndices);
    }
  };

  // All I32 but token_ranks.
  struct Outputs {
    Tensor counts;        // [L]
    Tensor offsets;       // [L + 1]
    Tensor num_rows;      // [1]
    Tensor num_dropped;   // [1]
    Tensor slot_rows;     // [T, K]
    Tensor row_tokens;    // [R]
    Tensor row_experts;   // [R]
    Tensor ends;          // [L]
    Tensor expert_rows;   // [T, L]
    Tensor row_slots;     // [R]
    Tensor tile_experts;  // [R / align]; -1 for a tile without a real row
    Tensor tile_limits;   // [R / align]: min(the tile's end, its expert's `ends`); -1 likewise
    Tensor num_tiles;     // [1]: num_rows / align
    Tensor rank_counts;   // [ranks]
    Tensor token_ranks;   // [T, ranks] BOOL

    static void Visit(auto& self, auto&& visit) {
      visit("counts", self.counts, Role::kIndices);
      visit("offsets", self.offsets, Role::kIndices);
      visit("num_rows", self.num_rows, Role::kRowCount);
      visit("num_dropped", self.num_dropped, Role::kIndices);
      visit("slot_rows", self.slot_rows, Role::kIndices);
      visit("row_tokens", self.row_tokens, Role::kIndices);
      visit("row_experts", self.row_experts, Role::kIndices);
      visit("ends", self.ends, Role::kIndices | Role::kOnRequest);
      visit("expert_rows", self.expert_rows, Role::kIndices | Role::kOnRequest);
      visit("row_slots", self.row_slots, Role::kIndices | Role::kOnRequest);
      visit("tile_experts", self.tile_experts, Role::kIndices | Role::kOnRequest);
      visit("tile_limits", self.tile_limits, Role::kIndices | Role::kOnRequest);
      visit("num_tiles", self.num_tiles, Role::kIndices | Role::kOnRequest);
      visit("rank_counts", self.rank_counts, Role::kIndices | Role::kOnRequest);
      visit("token_ranks", self.token_ranks, Role::kOnRequest);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  // Shrinks the shapes that were sized at R's bound to the `num_rows` that a run gave, unless
  // layout.rows fixed R. What remains of each tensor is the start of its bytes.
  static void Trim(const Options& options, int64_t num_rows, Outputs& outputs);
  static void Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
