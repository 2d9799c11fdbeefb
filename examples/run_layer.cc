// Loads a checkpoint's first MoE layer and runs it on the CPU, in this process. docs/library.md
// quotes this file.

#include <cstdlib>
#include <cstring>
#include <iostream>
#include <vector>

#include "moed/kernels/kernels.h"
#include "moed/models/checkpoint.h"

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: moed_run_layer CHECKPOINT\n";
    return EXIT_FAILURE;
  }

  // value() ends the program with the error's message.
  const moed::Checkpoint checkpoint = moed::Checkpoint::Open(argv[1]).value();
  const moed::CheckpointLayer layer = checkpoint.Layer(checkpoint.moe_layers().front()).value();
  auto* block = static_cast<std::byte*>(std::aligned_alloc(layer.kAlignment, layer.bytes));
  const auto write = [&](size_t /*position*/, size_t offset, std::span<const std::byte> bytes) {
    std::memcpy(block + offset, bytes.data(), bytes.size());
    return absl::OkStatus();
  };
  absl::Status status = checkpoint.Read({&layer, 1}, {write}, /*threads=*/8);

  constexpr int64_t kTokens = 16;
  const moed::Shape shape = {kTokens, layer.hidden_size};
  const std::vector<float> tokens(kTokens * layer.hidden_size, 1);
  std::vector<float> answer(tokens.size());

  const moed::Forward::Options options = {.layer = layer.options};
  const moed::Forward::Inputs inputs = {.x = {tokens.data(), moed::DType::kF32, shape},
                                        .layer = layer.WeightsAt(block)};
  const moed::Forward::Outputs outputs = {.x = {answer.data(), moed::DType::kF32, shape}};

  std::vector<std::byte> scratch(
      moed::WorkspaceBytes<moed::Forward>(options, inputs, outputs).value());
  moed::ThreadPool threads;
  const moed::Context context = {
      .threads = &threads, .workspace = scratch.data(), .workspace_bytes = scratch.size()};
  if (status.ok()) status = moed::Run<moed::Forward>(options, inputs, outputs, context);
  std::free(block);

  if (!status.ok()) {
    std::cerr << status << "\n";
    return EXIT_FAILURE;
  }
  std::cout << "Layer " << layer.index << " ran " << kTokens << " tokens of " << layer.hidden_size
            << " values.\n";
}
