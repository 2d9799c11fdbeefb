// Quantized checkpoints with tensors that are lost, or have another shape or dtype.
#include <cstring>

#include "moed/tests/models/draft.h"
#include "moed/tests/reference/random.h"

namespace moed::model_tests {
namespace {

// Changes one tensor, or those of every expert that have the same last name.
void Spoil(Draft& draft, reference::Random& random) {
  const std::string chosen =
      std::next(draft.tensors.begin(), random.Int(0, static_cast<int>(draft.tensors.size()) - 1))
          ->first;
  const std::string ending = random.OneIn(3) ? chosen : chosen.substr(chosen.rfind('.'));
  const int change = random.Int(0, 5);
  const char* dtype = random.Pick({"U8", "I8", "I32", "I64", "F16", "F32", "F8_E4M3", "F8_E8M0"});
  const int axis = random.Int(0, 1);
  const uint64_t size = random.Pick({0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 96, 128});
  for (auto [name, tensor] : DraftTensors(draft.tensors)) {
    if (!name.ends_with(ending)) continue;
    std::vector<uint64_t>& shape = tensor.shape;
    if (change == 0) tensor.dtype = dtype;
    if (change == 1) std::ranges::reverse(shape);
    if (change == 2) shape.resize(size % 5, 1);
    if (change == 3 && !shape.empty()) shape[axis % shape.size()] = size;
    draft.tensors[name] = Noise(tensor.dtype, shape, random.Bits());
    if (change == 4) draft.tensors.erase(name);
  }
}

// A layer that loads must have been written whole, and be one that Forward takes.
absl::Status LoadWhole(const Draft& draft) {
  const absl::StatusOr<Checkpoint> checkpoint = draft.Open();
  const absl::StatusOr<CheckpointLayer> layer =
      checkpoint.ok() ? checkpoint->Layer(1) : checkpoint.status();
  if (!layer.ok()) return layer.status();
  std::string written(layer->bytes, '\0');
  const auto write = [&](size_t /*position*/, size_t offset, std::span<const std::byte> bytes) {
    if (offset + bytes.size() > written.size()) return absl::OutOfRangeError("beyond the block");
    std::memset(&written[offset], 1, bytes.size());
    return absl::OkStatus();
  };
  if (absl::Status status = checkpoint->Read({&*layer, 1}, {write}, 1); !status.ok()) return status;
  const LayerWeights weights = layer->WeightsAt(written.data());
  LayerWeights::Visit(weights, [](const char* name, const Tensor& tensor, Role) {
    EXPECT_EQ(BytesOf(tensor).find('\0'), std::string::npos) << name;
  });
  const Forward::Inputs inputs = {.x = {DType::kF32, {1, layer->hidden_size}}, .layer = weights};
  EXPECT_EQ(Forward::Describe({layer->options}, inputs).status(), absl::OkStatus());
  return absl::OkStatus();
}

TEST(SpoiledFormats, LoadWholeOrNameATensor) {
  reference::Random random(1);
  int refused = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(SourcePath("tests/cases/quantized"))) {
    const Draft good = Draft::OfCase(entry.path().filename());
    ASSERT_EQ(LoadWhole(good), absl::OkStatus()) << entry;
    for (int round = 0; round < 25; ++round) {
      Draft draft = good;
      Spoil(draft, random);
      const absl::Status status = LoadWhole(draft);
      EXPECT_TRUE(status.ok() || IsInvalid(status, ": tensor ")) << entry << " " << status;
      refused += status.ok() ? 0 : 1;
    }
  }
  EXPECT_GT(refused, 50);
}

}  // namespace
}  // namespace moed::model_tests
