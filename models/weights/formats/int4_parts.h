// What compressed-tensors, GPTQ and AWQ share: 4-bit integers in I32 words, in groups along the
// inputs that each have a scale and a zero point.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "moed/models/weights/formats/planners.h"

namespace moed::internal {

constexpr int kWordNibbles = 8;

// Which nibble of a word holds each of eight neighbours.
using NibblePlaces = std::array<int, kWordNibbles>;
constexpr NibblePlaces kInOrder = {0, 1, 2, 3, 4, 5, 6, 7};

constexpr uint32_t NibbleOf(uint32_t word, int64_t place) { return word >> (4 * place) & 15; }

// Plans one stack. Its constructor checks the sizes, and the builder's status says whether they
// hold.
class Int4Parts {
 public:
  struct Layout {
    Naming values;
    bool packs_outputs = false;  // a word holds eight outputs of one input, and not the reverse
    Naming scales;
    bool groups_first = false;  // the tensors are [in, out] and [groups, out], before any packing
    int group_size = 0;         // the config's, which a short last group hides; 0 if there is none
  };

  Int4Parts(LayerBuilder& builder, const MatrixSource& source, const Layout& layout);

  // Values whose words hold eight inputs. `group_index` names the tensor that gives each input's
  // group, if there is one. It may scatter the groups only if `ordered`.
  void PlanValues(std::optional<Naming> group_index, bool ordered, ExpertMatrices& matrices);
  Tensor PlanScales();
  // Zero points in words of eight outputs. `addend` is added to each word first.
  Tensor PlanZeroPoints(Naming naming, const NibblePlaces& places = kInOrder, uint32_t addend = 0);

 private:
  void CheckBits();
  void FindGroups();
  Component Stored(Naming naming, DtypeNames dtypes, int64_t out, int64_t in) const;

  LayerBuilder& builder_;
  const MatrixSource& source_;
  Layout layout_;
  int64_t group_size_ = 1;
  int64_t stored_groups_ = 1;
  // The kernels take equal groups, so with a short last one each is cut into `splits_` of them.
  int64_t splits_ = 1;
  int64_t loaded_groups_ = 1;
};

}  // namespace moed::internal
