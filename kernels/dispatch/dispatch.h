#pragma once

#include "moed/kernels/core/op.h"
#include "moed/kernels/permute/permute.h"
#include "moed/kernels/route/route.h"

namespace moed {

// Route, Plan, Permute and optionally Quantize, with the bits of the separate calls.
struct Dispatch {
  static constexpr std::string_view kName = "dispatch";

  // Without a layout, the default one is used.
  struct Options : Route::Options, RowOptions {
    static void Visit(auto& self, auto&& visit) {
      Route::Options::Visit(self, visit);
      RowOptions::Visit(self, visit);
    }
    bool operator==(const Options&) const = default;
  };

  struct Inputs : Route::Inputs, RowInputs {
    static void Visit(auto& self, auto&& visit) {
      Route::Inputs::Visit(self, visit);
      RowInputs::Visit(self, visit);
    }
  };

  struct Outputs : Route::Outputs, RowOutputs {
    static void Visit(auto& self, auto&& visit) {
      Route::Outputs::Visit(self, visit);
      RowOutputs::Visit(self, visit);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  // As Permute::Trim.
  static void Trim(const Options& options, int64_t num_rows, Outputs& outputs);
  static void Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
