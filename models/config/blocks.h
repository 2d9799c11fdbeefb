// The MoE blocks of transformers 5.17, each named after one model that has it.
#pragma once

#include "moed/models/config/block.h"

namespace moed::internal::blocks {

extern const Block kAfmoe, kAria, kAxk1, kAxk2, kCohere2, kDbrx, kDeepseekV2, kDeepseekV3,
    kDeepseekV4, kDoge, kErnie, kErnieVl, kExaone, kGemma4, kGlm5, kGptOss, kGranite, kHunyuan,
    kHyV3, kHyV4, kInkling, kJamba, kJetMoe, kKimiLinear, kLaguna, kLfm2, kLlama4, kLongcat,
    kMinimaxM3, kMixtral, kNemotron, kNllb, kOlmoe, kPrivacyFilter, kQwen2, kQwen3, kQwen3Vl, kStep,
    kSwitch, kTalker, kZaya;

}  // namespace moed::internal::blocks
