#include "moed/tests/kernels/harness/image.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::test {
namespace {

constexpr size_t kGuardBytes = 256;

absl::Status During(std::string_view step, const absl::Status& status) {
  return {status.code(), absl::StrCat(std::string(step), ": ", status.message())};
}

void SubtractGarbage(HostTensor& counters) {
  uint64_t garbage = 0;
  std::memset(&garbage, reference::kUnwrittenByte, sizeof(garbage));
  for (int64_t i = 0; i < counters.size(); ++i) counters.SetBits(i, counters.Index(i) - garbage);
}

}  // namespace

Image::Image(const Staging& staging)
    : staging_(staging), random_(staging.seed), size_(kGuardBytes) {
  Add("the status word", sizeof(StatusWord), sizeof(StatusWord)).writable = true;
}

Image::Region& Image::Add(std::string_view name, size_t bytes, size_t alignment) {
  const int shift = staging_.misaligned ? random_.Pick({0, 0, 1, 1, 2, 3, 4, 7}) : 0;
  const size_t offset = size_ + shift * alignment;
  size_ = RoundUp(offset + bytes + kGuardBytes, kGuardBytes);
  return regions_.emplace_back(Region{std::string(name), offset, bytes});
}

void Image::AddInput(std::string_view name, Tensor& tensor) {
  Region& region = Add(name, tensor.bytes(), SizeOf(tensor.dtype));
  region.tensor = &tensor;
  region.input = tensor.data;
}

void Image::AddOutput(std::string_view name, Tensor& tensor) {
  Region& region = Add(name, tensor.bytes(), SizeOf(tensor.dtype));
  region.tensor = &tensor;
  region.writable = true;
}

absl::StatusOr<Result> Image::Run(Device& device, size_t workspace_bytes,
                                  const Device::Work& call) {
  Add("the workspace", workspace_bytes, kWorkspaceAlignment).writable = true;
  std::string shifts;
  for (const Region& region : regions_) {
    if (region.offset % kGuardBytes == 0) continue;
    absl::StrAppend(&shifts, " ", region.name, "+", region.offset % kGuardBytes);
  }
  Result results[2];
  for (const Mode mode : {Mode::kDirect, Mode::kIndirect}) {
    absl::StatusOr<Result> result = RunOnce(device, mode, call);
    if (!result.ok()) return During(device.Name(mode) + shifts, result.status());
    results[static_cast<int>(mode)] = *std::move(result);
  }
  absl::Status same = reference::Compare(results[0].out, results[1].out);
  if (results[0].status != results[1].status) same.Update(absl::DataLossError("the fault"));
  if (same.ok()) return std::move(results[0]);
  return During(absl::StrCat("the run ", device.Name(Mode::kIndirect), " differs from the one ",
                             device.Name(Mode::kDirect), shifts),
                same);
}

absl::StatusOr<Result> Image::RunOnce(Device& device, Mode mode, const Device::Work& call) {
  char* const arena = device.Arena(size_);
  if (arena == nullptr) return absl::ResourceExhaustedError("no memory for the arena");
  for (const Region& region : regions_) {
    if (region.tensor != nullptr) region.tensor->data = arena + region.offset;
  }
  // Kept between calls, since fresh pages cost more than most calls do.
  static std::string before;
  static std::string after;
  Prepare(mode, before);
  after.resize(size_);
  MOED_RETURN_IF_ERROR(device.Copy(arena, before.data(), size_));
  MOED_RETURN_IF_ERROR(device.Execute(mode, [&](Context context) {
    context.overlap_previous = staging_.overlap_previous;
    context.overlap_next = staging_.overlap_next;
    if (staging_.status_word) {
      context.status = reinterpret_cast<StatusWord*>(arena + regions_.front().offset);
    }
    context.workspace = arena + regions_.back().offset;
    context.workspace_bytes = regions_.back().bytes;
    for (int i = 0; i < staging_.launches; ++i) MOED_RETURN_IF_ERROR(call(context));
    return absl::OkStatus();
  }));
  MOED_RETURN_IF_ERROR(device.Copy(after.data(), arena, size_));
  MOED_RETURN_IF_ERROR(CheckUntouched(before, after));
  return Read(after);
}

void Image::Prepare(Mode mode, std::string& bytes) const {
  bytes.assign(size_, reference::kUnwrittenByte);
  std::memset(&bytes[regions_.front().offset], 0, sizeof(StatusWord));
  if (mode == Mode::kIndirect) {
    std::memset(&bytes[regions_.back().offset], 0xFF, regions_.back().bytes);
  }
  for (const Region& region : regions_) {
    if (region.input != nullptr) std::memcpy(&bytes[region.offset], region.input, region.bytes);
  }
}

absl::Status Image::CheckUntouched(const std::string& before, const std::string& after) const {
  const auto check = [&](const Region& region, size_t begin, size_t end) {
    if (std::memcmp(&before[begin], &after[begin], end - begin) == 0) return absl::OkStatus();
    const char* changed = std::mismatch(&before[begin], &before[end], &after[begin]).first;
    return absl::DataLossError(absl::StrCat("byte ", changed - &before[region.offset], " of ",
                                            region.writable ? "" : "the input ", region.name,
                                            ", which has ", region.bytes, ", was written"));
  };
  // Each region answers for the half of a gap that is nearer to it.
  size_t begin = 0;
  for (const Region& region : regions_) {
    const size_t past = region.offset + region.bytes;
    const size_t end = RoundUp(past, kGuardBytes) + kGuardBytes / 2;
    MOED_RETURN_IF_ERROR(check(region, begin, region.writable ? region.offset : past));
    MOED_RETURN_IF_ERROR(check(region, past, end));
    begin = end;
  }
  return absl::OkStatus();
}

Result Image::Read(const std::string& bytes) const {
  Result result;
  std::memcpy(&result.status, &bytes[regions_.front().offset], sizeof(StatusWord));
  for (const Region& region : regions_) {
    if (region.tensor == nullptr || !region.writable) continue;
    HostTensor& tensor = result.out[region.name] =
        HostTensor(Tensor(&bytes[region.offset], region.tensor->dtype, region.tensor->shape));
    if (region.name == "expert_load") SubtractGarbage(tensor);
  }
  return result;
}

}  // namespace moed::test
