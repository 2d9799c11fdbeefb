// The MoE blocks of transformers 5.27, each named after one model that has it.
#pragma once

#include "moed/models/config/block.h"

namespace moed::internal::blocks {

extern const Block kAfmoe, kAria, kAxk1, kAxk2, kBailing, kCohere2, kDbrx, kDeepseekV2, kDeepseekV3,
    kDeepseekV4, kDoge, kDots3, kErgo, kErnie, kErnieVl, kExaone, kFlint, kGemma4, kGlm5, kGptOss,
    kGranite, kHunyuan, kHyV3, kHyV4, kInkling, kInkling2, kJamba, kJetMoe, kKimiLinear, kKolibri,
    kLaguna, kLfm2, kLlama4, kLongcat, kMinimaxM3, kMistralLarge4, kMixtral, kMuseSpark, kNemotron,
    kNllb, kOlmoe, kPrivacyFilter, kQwen2, kQwen3, kQwen3Vl, kStep, kSwitch, kTalker, kZaya;

}  // namespace moed::internal::blocks
