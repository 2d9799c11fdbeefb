#pragma once

#include <algorithm>
#include <map>
#include <utility>

#include "moed/bench/batch.h"

namespace moed::bench {

struct Timing {
  double seconds;
  double floor_seconds;
  int64_t bytes;  // of every input and output, once
};

// Times an op beside its floor: a plain copy that moves as many bytes. The rows that it reads and
// writes rotate through more memory than any cache holds; the small tensors stay in place.
class Stopwatch {
 public:
  explicit Stopwatch(Rig& rig) : rig_(rig), sources_(rig, true), targets_(rig, false) {}

  Rig& rig() { return rig_; }

  // An input without data is a row input. With one, the outputs rotate too.
  template <class Op>
  Timing Time(Batch& batch, const typename Op::Options& options, typename Op::Inputs inputs) {
    typename Op::Outputs outputs = OrThrow(Op::Describe(options, inputs));
    OrThrow(KeepOutputs(outputs));
    Tensor* rows = nullptr;
    int64_t bytes = 0;
    Op::Inputs::Visit(inputs, [&](auto, Tensor& tensor, Role) {
      if (tensor && tensor.data == nullptr) rows = &tensor;
      bytes += tensor.bytes();
    });
    int64_t target_stride = 0;
    Op::Outputs::Visit(outputs, [&](auto, const Tensor& tensor, Role) {
      target_stride += Spaced(tensor.bytes());
      bytes += tensor.bytes();
    });

    const int64_t source_stride = rows == nullptr ? 0 : Spaced(rows->bytes());
    const Rotation rotation(bytes, rows != nullptr);
    std::byte* sources = sources_.Reserve(rotation.sets * source_stride);
    std::byte* targets = targets_.Reserve(rotation.sets * target_stride);
    Context context = rig_.context();
    context.workspace_bytes = OrThrow(WorkspaceBytes<Op>(options, inputs, outputs));
    Tensor workspace(DType::kU8, {static_cast<int64_t>(context.workspace_bytes)});
    batch.Place(workspace);
    context.workspace = workspace.data;

    const double seconds = rig_.SecondsPerLaunch(rotation.launches, [&](int launch) {
      const int set = launch % rotation.sets;
      if (rows != nullptr) rows->data = sources + set * source_stride;
      std::byte* next = targets + set * target_stride;
      Op::Outputs::Visit(outputs, [&](auto, Tensor& tensor, Role) {
        tensor.data = std::exchange(next, next + Spaced(tensor.bytes()));
      });
      OrThrow(Run<Op>(options, inputs, outputs, context));
    });
    return {seconds, Floor(bytes, rows != nullptr), bytes};
  }

 private:
  struct Rotation {
    Rotation(int64_t bytes, bool rotates) {
      constexpr int64_t kRotatedBytes = 300'000'000;
      constexpr int64_t kMostSets = 4096;
      sets = rotates ? std::min(CeilDiv(kRotatedBytes, bytes), kMostSets) : 1;
      // Enough that starting a graph is lost in the total.
      launches = RoundUp(std::clamp<int64_t>(10 * kRotatedBytes / bytes, 2, 400), sets);
    }
    int sets;
    int launches;
  };

  static int64_t Spaced(int64_t bytes) { return RoundUp(bytes, 512); }

  double Floor(int64_t bytes, bool rotates) {
    const auto [known, added] = floors_.try_emplace({bytes, rotates});
    if (!added) return known->second;
    const Rotation rotation(bytes, rotates);
    const int64_t stride = Spaced(bytes / 2);
    const std::byte* sources = sources_.Reserve(rotation.sets * stride);
    std::byte* targets = targets_.Reserve(rotation.sets * stride);
    return known->second = rig_.SecondsPerLaunch(rotation.launches, [&](int launch) {
      const int64_t at = launch % rotation.sets * stride;
      rig_.LaunchCopy(targets + at, sources + at, bytes / 2);
    });
  }

  Rig& rig_;
  Arena sources_;
  Arena targets_;
  std::map<std::pair<int64_t, bool>, double> floors_;
};

}  // namespace moed::bench
