#include "moed/models/config/quantization.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::internal {
namespace {

void RefuseIfSet(Settings& settings, const char* key, const char* what) {
  if (settings.IsSet(key)) settings.Reject(absl::StrCat(key, ": is set, but moed does not ", what));
}

void CheckFp8Block(Settings& settings, const char* key) {
  const std::vector<std::string> sizes = settings.List(key).value_or(std::vector<std::string>());
  if (sizes.empty() || sizes == std::vector<std::string>{"128", "128"}) return;
  if (sizes == std::vector<std::string>{"128x128"}) return;
  settings.Reject(absl::StrCat(key, ": is not [128, 128], the only FP8 blocks that moed reads"));
}

// Transforms of weights are folded in, and those of attention are the caller's.
absl::Status CheckTransforms(Settings settings) {
  if (!settings.Enter("transform_config")) return settings.status();
  for (const Settings& group : settings.Members("config_groups")) {
    for (Settings& use : group.Members("apply")) {
      const std::string location = use.Text({"location"});
      if (location == "input" || location == "output") {
        use.Reject("location: is " + location + ", but moed does not transform activations");
      }
      MOED_RETURN_IF_ERROR(use.status());
    }
  }
  return absl::OkStatus();
}

absl::Status ReadCompressedTensors(Settings& settings, QuantizationConfig& config) {
  RefuseIfSet(settings, "moe_sparsity_config", "read pruned layers");
  if (Settings sparsity = settings; sparsity.Enter("sparsity_config")) {
    if (const std::string format = sparsity.Text({"format"}, "dense"); format != "dense") {
      sparsity.Reject("format: is " + format + ", but moed reads only dense weights");
    }
    MOED_RETURN_IF_ERROR(sparsity.status());
  }
  int int4_groups = 0;
  int ordered = 0;
  int asymmetric = 0;
  for (Settings& group : settings.Members("config_groups")) {
    if (group.Enter("weights")) {
      CheckFp8Block(group, "block_structure");
      const std::string type = group.Text({"type"}, "int");
      if (type != "int" && type != "float") {
        group.Reject("type: is " + type + ", but moed reads only int and float weights");
      } else if (type == "int" && group.Count({"num_bits"}, 8) == 4) {
        ++int4_groups;
        ordered += group.List("actorder") == std::vector<std::string>{"group"} ? 1 : 0;
        asymmetric += group.Flag({"symmetric"}, true) ? 0 : 1;
      }
    }
    MOED_RETURN_IF_ERROR(group.status());
  }
  config.activation_order = ordered > 0 && ordered == int4_groups;
  config.zero_points = asymmetric > 0 && asymmetric == int4_groups;
  return CheckTransforms(settings);
}

Packing GptqPacking(Settings& settings) {
  RefuseIfSet(settings, "rotation", "rotate activations");
  RefuseIfSet(settings, "adapter", "add adapters");
  std::string format = settings.Text({"checkpoint_format", "format"}, "gptq");
  if (settings.Flag({"is_marlin_format"}, false)) format = "marlin";
  if (format != "gptq" && format != "gptq_v2") {
    settings.Reject("checkpoint_format: is " + format + ", but moed reads only gptq and gptq_v2");
  }
  return format == "gptq" ? Packing::kGptq : Packing::kGptqV2;
}

Packing AwqPacking(Settings& settings) {
  const std::string version = absl::AsciiStrToLower(settings.Text({"version"}, "gemm"));
  if (version != "gemm") {
    settings.Reject("version: is " + version + ", but moed reads only AWQ's gemm version");
  }
  if (settings.Text({"backend"}) == "llm-awq") {
    settings.Reject("backend: is llm-awq, but moed reads only AutoAWQ's packing");
  }
  return Packing::kAwq;
}

}  // namespace

absl::StatusOr<QuantizationConfig> ReadQuantization(Settings settings, const char* method) {
  std::string name = absl::AsciiStrToLower(settings.Text({"quant_method"}, method));
  std::ranges::replace(name, '_', '-');
  QuantizationConfig config;
  if (name == "fp8") {
    CheckFp8Block(settings, "weight_block_size");
    config.fp8_blocks = settings.IsSet("weight_block_size");
  } else if (name == "gptq" || name == "awq") {
    config.packing = name == "gptq" ? GptqPacking(settings) : AwqPacking(settings);
    const double size = settings.Number({"group_size", "q_group_size"}, 0).value_or(0);
    config.group_size = static_cast<int>(std::clamp(size, 0.0, 1e9));
    config.activation_order = name == "gptq" && settings.Flag({"desc_act"}, false);
  } else if (name.empty() || name == "compressed-tensors" || name.starts_with("modelopt")) {
    MOED_RETURN_IF_ERROR(ReadCompressedTensors(settings, config));
  } else if (name != "mxfp4" && name != "fbgemm-fp8") {
    settings.Reject("quant_method: is " + settings.Text({"quant_method"}) +
                    ", but moed reads only fp8, fbgemm_fp8, mxfp4, compressed-tensors, gptq, awq "
                    "and modelopt checkpoints");
  }
  MOED_RETURN_IF_ERROR(settings.status());
  return config;
}

}  // namespace moed::internal
