// moebench: times each op beside its floor. docs/performance.md has the method.
#include <benchmark/benchmark.h>

#include <cstdio>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "moed/bench/layers.h"
#include "moed/bench/workloads.h"

namespace moed::bench {
namespace {

constexpr std::array kTokenCounts = {1, 16, 128, 1024, 4096, 16384};
constexpr std::array kLayerTokenCounts = {1, 16, 128, 1024, 4096};

void PrintUsage() {
  puts(
      "moebench [--device=cpu|cuda:N] [--threads=N] [--overlap] [--benchmark_...]\n"
      "  --device   default: cuda:0 where there is one, else cpu\n"
      "  --threads  CPU threads; default all\n"
      "  --overlap  let each call's launch overlap the call before, as Context::overlap_next does\n"
      "Cases are named like permute/deepseek-v3/even/T:4096 and "
      "forward/qwen3-moe/bf16/even/T:16.\n");
  benchmark::PrintDefaultHelp();
}

struct Flags {
  std::string device = "auto";
  int threads = 0;
  bool overlap = false;
};

Flags ParseFlags(std::span<char*> arguments) {
  Flags flags;
  for (const char* argument : arguments) {
    absl::string_view rest = argument;
    if (rest == "--overlap") {
      flags.overlap = true;
    } else if (absl::ConsumePrefix(&rest, "--device=")) {
      flags.device = std::string(rest);
    } else if (!absl::ConsumePrefix(&rest, "--threads=") ||
               !absl::SimpleAtoi(rest, &flags.threads) || flags.threads < 0) {
      throw std::runtime_error(absl::StrCat("cannot read ", argument, "; see --help"));
    }
  }
  return flags;
}

std::unique_ptr<Rig> MakeRig(const Flags& flags) {
  if (flags.device == "cpu") return MakeCpuRig(flags.threads);
  absl::string_view rest = flags.device;
  int ordinal = 0;
  if (rest != "auto" &&
      !(absl::ConsumePrefix(&rest, "cuda:") && absl::SimpleAtoi(rest, &ordinal))) {
    throw std::runtime_error(
        absl::StrCat("--device is ", flags.device, "; expected cpu or cuda:N"));
  }
  try {
#if MOED_WITH_CUDA
    return MakeCudaRig(ordinal, flags.overlap);
#else
    throw std::runtime_error("this build has no CUDA kernels");
#endif
  } catch (const std::runtime_error& error) {
    if (flags.device == "auto") return MakeCpuRig(flags.threads);
    throw std::runtime_error(absl::StrCat("--device=", flags.device, ": ", error.what()));
  }
}

// A case is one iteration, whose time is the stopwatch's median.
class Runner {
 public:
  explicit Runner(Rig& rig) : stopwatch_(rig), layer_stopwatch_(rig) {}

  void Register(const Case& spec, const Workload& workload) {
    Register(absl::StrCat(workload.name, "/", spec.model->name), spec.skewed, spec.tokens,
             [this, spec, &workload] {
               if (batch_spec_ != spec) batch_.emplace(stopwatch_.rig(), batch_spec_ = spec);
               return workload.time(stopwatch_, *batch_, spec);
             });
  }

  void Register(const LayerShape& shape, bool skewed, int tokens) {
    Register(absl::StrCat("forward/", shape.name), skewed, tokens, [this, &shape, skewed, tokens] {
      return layer_stopwatch_.Time(shape, skewed, tokens);
    });
  }

 private:
  static void Register(const std::string& work, bool skewed, int tokens,
                       const std::function<Timing()>& time) {
    const std::string name = absl::StrCat(work, "/", skewed ? "skewed" : "even", "/T:", tokens);
    const auto run = [time](benchmark::State& state) {
      for ([[maybe_unused]] auto iteration : state) {
        const Timing timing = time();
        state.SetIterationTime(timing.seconds);
        state.counters["floor_us"] = timing.floor_seconds * 1e6;
        state.counters["of_floor"] = timing.floor_seconds / timing.seconds;
        state.counters["GB/s"] = static_cast<double>(timing.bytes) / timing.seconds * 1e-9;
      }
    };
    benchmark::RegisterBenchmark(name.c_str(), run)
        ->UseManualTime()
        ->Iterations(1)
        ->Unit(benchmark::kMicrosecond);
  }

  Stopwatch stopwatch_;
  LayerStopwatch layer_stopwatch_;
  Case batch_spec_{};
  std::optional<Batch> batch_;
};

void Main(std::span<char*> arguments) {
  const std::unique_ptr<Rig> rig = MakeRig(ParseFlags(arguments));
  benchmark::AddCustomContext("device", rig->Name());
  Runner runner(*rig);
  for (const Model& model : kModels) {
    for (const bool skewed : {false, true}) {
      for (const int tokens : kTokenCounts) {
        for (const Workload& workload : Workloads()) {
          if (model.hidden % workload.hidden_multiple != 0) continue;
          runner.Register({&model, skewed, tokens}, workload);
        }
      }
    }
  }
  for (const LayerShape& shape : kLayerShapes) {
    for (const bool skewed : {false, true}) {
      for (const int tokens : kLayerTokenCounts) runner.Register(shape, skewed, tokens);
    }
  }
  if (benchmark::RunSpecifiedBenchmarks() == 0) throw std::runtime_error("no case matches");
}

}  // namespace
}  // namespace moed::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv, moed::bench::PrintUsage);
  try {
    moed::bench::Main({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    fprintf(stderr, "moebench: %s\n", error.what());
    return 1;
  }
  benchmark::Shutdown();
}
