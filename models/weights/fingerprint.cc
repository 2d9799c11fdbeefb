#include "moed/models/weights/fingerprint.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/config/config_text.h"
#include "moed/models/weights/parallel.h"

namespace moed::internal {
namespace {

// A sample is made of windows, each of which costs a seek on a cold disk. The tensors share
// kAllWindows, but each gets one at least, and a stack one for each expert: a fine-tune may have
// trained only a few of them.
constexpr uint64_t kWindowBytes = 1024;
constexpr uint64_t kAllWindows = 8192;
constexpr uint64_t kMaxWindowsOfStack = 1024;
constexpr int kSamplingThreads = 16;

// FNV-1a, since absl's hashes differ from one process to the next.
uint64_t Mix(std::string_view bytes, uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

absl::StatusOr<uint64_t> HashTensor(const std::string& name, const IndexedTensor& tensor,
                                    uint64_t windows, std::string& buffer) {
  uint64_t hash = Mix(absl::StrCat(name, " ", tensor.dtype, " ", absl::StrJoin(tensor.shape, ",")));
  if (tensor.shape.size() >= 3) {
    windows = std::max(windows, std::min(tensor.shape.front(), kMaxWindowsOfStack));
  }
  windows = std::min(windows, (tensor.bytes + kWindowBytes - 1) / kWindowBytes);
  for (uint64_t window = 0; window < windows; ++window) {
    const uint64_t begin = tensor.bytes * window / windows;
    const uint64_t span = tensor.bytes * (window + 1) / windows - begin;
    buffer.resize(std::min(span, kWindowBytes));
    MOED_RETURN_IF_ERROR(tensor.file->ReadAt(tensor.offset + begin + (span - buffer.size()) / 2,
                                             std::as_writable_bytes(std::span(buffer))));
    hash = Mix(buffer, hash);
  }
  return hash;
}

}  // namespace

std::string StableHash(std::string_view text) {
  return absl::StrCat(absl::Hex(Mix(text), absl::kZeroPad16));
}

absl::StatusOr<std::string> FingerprintOf(std::string_view config, const TensorIndex& index) {
  std::vector<const TensorIndex::Tensors::value_type*> tensors;
  for (const auto& named : index.tensors()) tensors.push_back(&named);
  std::vector<uint64_t> hashes(tensors.size());
  const auto sample = [&](size_t i, std::string& buffer) -> absl::Status {
    const uint64_t windows = std::max<uint64_t>(kAllWindows / tensors.size(), 1);
    MOED_ASSIGN_OR_RETURN(hashes[i],
                          HashTensor(tensors[i]->first, tensors[i]->second, windows, buffer));
    return absl::OkStatus();
  };
  MOED_RETURN_IF_ERROR(ForEachInParallel<std::string>(tensors.size(), kSamplingThreads, sample));

  std::string text = ToStrictJson(config);
  std::erase_if(text, absl::ascii_isspace);
  return StableHash(text + absl::StrJoin(hashes, " "));
}

}  // namespace moed::internal
