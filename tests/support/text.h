#pragma once

#include <string>

#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"

namespace moed::test {

// A message in text format, on one line. Current protobuf makes DebugString vary on purpose.
inline std::string OneLine(const google::protobuf::Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  if (printer.PrintToString(message, &text) && text.ends_with(' ')) text.pop_back();
  return text;
}

}  // namespace moed::test
