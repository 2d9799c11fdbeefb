// A short kernel spends much of its time deciding among options. A preset names the values that
// some arguments have in a common call:
//
//   struct Common {
//     static MOED_HOST_DEVICE void Fix(Stage& stage, auto& fix) {
//       fix(stage.format, Format::kFp8E4M3);
//       fix(stage.y, Present());
//     }
//   };
//
// The host launches a kernel's instance for it where Matches<Common>(stage), and that instance
// works on Fixed<Common>(stage), so the compiler drops the other paths from the one source.
#pragma once

#include "moed/kernels/core/host_device.h"

namespace moed::internal {

// For a pointer that is not null.
struct Present {};

template <class T>
struct OtherThan {
  T value;
};

struct AnyCall {
  static MOED_HOST_DEVICE void Fix(auto&...) {}
};

struct PresetMatcher {
  MOED_HOST_DEVICE void operator()(const auto& field, auto value) { all = all && field == value; }
  MOED_HOST_DEVICE void operator()(const auto& field, Present) { all = all && field != nullptr; }
  template <class T>
  MOED_HOST_DEVICE void operator()(const T& field, OtherThan<T> other) {
    all = all && field != other.value;
  }
  bool all = true;
};

struct PresetSetter {
  MOED_HOST_DEVICE void operator()(auto& field, auto value) { field = value; }
  MOED_HOST_DEVICE void operator()(auto& field, Present) {
#ifdef __CUDA_ARCH__
    __builtin_assume(field != nullptr);
#endif
  }
  template <class T>
  MOED_HOST_DEVICE void operator()(T& field, OtherThan<T> other) {
#ifdef __CUDA_ARCH__
    __builtin_assume(field != other.value);
#endif
  }
};

template <class Preset, class Arguments>
bool Matches(Arguments arguments) {
  PresetMatcher matcher;
  Preset::Fix(arguments, matcher);
  return matcher.all;
}

template <class Preset, class Arguments>
__device__ __forceinline__ Arguments Fixed(Arguments arguments) {
  PresetSetter setter;
  Preset::Fix(arguments, setter);
  return arguments;
}

}  // namespace moed::internal
