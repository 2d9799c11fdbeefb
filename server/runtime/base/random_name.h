#pragma once

#include <sys/random.h>

#include <cstdlib>
#include <string>

#include "absl/strings/escaping.h"

namespace moed::server {

// That many bytes from the kernel's secure generator, in hexadecimal.
inline std::string RandomName(size_t bytes) {
  std::string random(bytes, '\0');
  // getrandom does not fail for up to 256 bytes. If it ever did, aborting is safer than a name that
  // can be guessed.
  if (getrandom(random.data(), bytes, 0) != static_cast<ssize_t>(bytes)) std::abort();
  return absl::BytesToHexString(random);
}

}  // namespace moed::server
