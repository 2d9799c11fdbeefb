// Checkpoints for a server to load, and calls of their layers.
#pragma once

#include <string>

#include "moed/tests/server/op_case.h"

namespace moed::test {

// A folder of tests/cases/layers, which has transformers' answer for layer 1.
struct LayerCase {
  std::string Path(const std::string& file) const;
  std::string model() const { return Path("model"); }
  reference::HostTensor x() const;
  reference::HostTensor want() const;
  OpCase Call(const std::string& more_text = "") const;

  const char* name;
  double tolerance;
};

constexpr LayerCase kDeepSeek{"deepseek-v3-fp8", 7e-2};  // with a dense layer and a shared expert
constexpr LayerCase kQwen{"qwen3-moe", 1e-2};            // in several files
constexpr LayerCase kLayerCases[] = {
    kDeepSeek, {"gpt-oss-mxfp4", 2e-2},   {"granite", 1e-2}, {"mixtral", 1e-2},
    kQwen,     {"deepseek-v3-int4", 2e-2}};

// A Mixtral in BF16, whose tokens each choose two of four experts.
struct MadeModel {
  static constexpr int kExperts = 4;

  // Returns the folder, which it makes.
  std::string WriteTo(const std::string& folder) const;
  OpCase Call(int layer, int tokens, uint64_t seed) const;

  int layers = 2;
  int hidden = 32;
  int inner = 32;
  bool hollow = false;        // its weights are a hole in the file, and so take no disk
  bool foreign_gate = false;  // makes it an Ernie 4.5 with the same weights, which needs choices
};

}  // namespace moed::test
