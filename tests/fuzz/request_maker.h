// Turns a fuzzer's bytes into requests that are nearly right. Mutated wire bytes would hardly ever
// keep shapes, dtypes and options consistent enough to reach a kernel.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "moed/v1/moe.pb.h"

namespace moed::fuzz {

// Reads the input a byte for each decision. Past its end every byte is 0, the plainest choice.
class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  uint8_t Byte() { return next_ < bytes_.size() ? bytes_[next_++] : 0; }
  int Below(int bound) { return Byte() % bound; }
  bool OneIn(int odds) { return Byte() >= 256 - 256 / odds; }
  // Whether to get something wrong. A request has about a hundred chances.
  bool Mischief() { return Byte() == 255; }
  template <class T>
  T Among(std::initializer_list<T> values) {
    return values.begin()[Below(static_cast<int>(values.size()))];
  }
  std::span<const uint8_t> Rest() const { return bytes_.subspan(next_); }

 private:
  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
};

constexpr int kBufferBytes = 1 << 16;
// Of the model that the server has.
constexpr int kModelWidth = 64;

// Slices name `handle`, a buffer of kBufferBytes.
v1::ExchangeRequest MakeRequest(Choices& choices, const std::string& handle);

}  // namespace moed::fuzz
