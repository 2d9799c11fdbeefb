// The rules that moed and moectl share for their command lines, on top of CLI11.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "CLI/App.hpp"
#include "CLI/Config.hpp"
#include "CLI/Formatter.hpp"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace moed::flags {

// Refuses the values for which `accepts(value)` is false. It may also rewrite or store a value.
template <typename Accepts>
CLI::Validator Expecting(const std::string& expected, Accepts accepts) {
  return {[=](std::string& value) {
            return accepts(value) ? "" : absl::StrCat("is ", value, ", expected ", expected);
          },
          ""};
}

// Pass it to `transform`. CLI11 alone would read a number such as 010 as octal.
inline CLI::Validator Between(int least, int most) {
  return Expecting(absl::StrCat("a whole number from ", least, " to ", most), [=](auto& value) {
    int number = 0;
    if (!absl::SimpleAtoi(value, &number) || number < least || number > most) return false;
    value = absl::StrCat(number);
    return true;
  });
}

inline size_t EditDistance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

// The end of an error message, which suggests the closest name if a typo could explain `given`.
inline std::string Advice(const std::string& given, const std::vector<std::string>& names) {
  const auto distance = [&](const std::string& name) {
    return name.starts_with(given) ? 1 : EditDistance(given, name);
  };
  const std::string& closest = *std::ranges::min_element(names, {}, distance);
  const bool is_close = distance(closest) <= given.size() / 3;
  return is_close ? absl::StrCat("; did you mean ", closest, "?") : "; see --help";
}

// Makes the last of a repeated flag win. Call it before adding the options.
inline void SetUp(CLI::App& app, const std::string& version) {
  app.option_defaults()->take_last();
  app.allow_extras()->set_version_flag("--version", absl::StrCat(app.get_name(), " ", version));
}

// Returns the text that --help or --version has asked for, or else an empty one.
inline absl::StatusOr<std::string> Parse(CLI::App& app, std::span<const std::string> arguments) {
  std::vector<std::string> names;
  for (const CLI::Option* option : app.get_options()) names.push_back(option->get_name());
  // An unset variable in a script must not turn protection off, as `--insecure=$UNSET` would. Nor
  // may a flag that has lost its value take the next flag as one.
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string name = arguments[i].substr(0, arguments[i].find('='));
    const CLI::Option* option = name.starts_with("--") ? app.get_option_no_throw(name) : nullptr;
    if (option == nullptr) continue;
    const bool has_next = i + 1 < arguments.size() && !arguments[i + 1].empty() &&
                          !arguments[i + 1].starts_with("--");
    const bool needs_next = arguments[i] == name && option->get_items_expected() > 0;
    if (arguments[i] == name + "=" || (needs_next && !has_next)) {
      return absl::InvalidArgumentError(name + " needs a value");
    }
  }
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    return app.help();
  } catch (const CLI::CallForVersion&) {
    return app.version() + "\n";
  } catch (const CLI::ParseError& error) {
    if (app.remaining().empty()) return absl::InvalidArgumentError(error.what());
  }
  if (app.remaining().empty()) return "";
  const std::string extra = app.remaining().front();
  const std::string name = extra.substr(0, extra.find('='));
  return absl::InvalidArgumentError(
      name.starts_with('-') ? absl::StrCat("unknown flag ", name, Advice(name, names))
                            : absl::StrCat("unexpected argument \"", extra, "\"; see --help"));
}

}  // namespace moed::flags
