#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace moed::internal {

// Typed access to one object of a config.json, as one layer sees it. Reading never fails on the
// spot: the first problem is kept in status(), so that a model's rules read as straight code.
class Settings {
 public:
  // The names that one setting goes by. Those that are present must agree.
  using Keys = std::initializer_list<const char*>;

  static absl::StatusOr<Settings> Parse(std::string_view text, std::optional<int> layer);

  // Moves into the nested object `key`, if there is one.
  bool Enter(const char* key);

  // `fallback` stands for an absent key. Null is nullopt, false, or for text the fallback.
  std::optional<double> Number(Keys keys, double fallback);
  std::optional<int> Count(Keys keys, int fallback);
  bool Flag(Keys keys, bool fallback);
  std::string Text(Keys keys, const std::string& fallback = "");

  // Records that the config is malformed, or that moed cannot follow it.
  void Reject(const std::string& problem);
  void Refuse(const std::string& reason);

  std::optional<int> layer() const { return layer_; }
  const absl::Status& status() const { return status_; }

 private:
  struct Entry {
    const char* key = nullptr;
    const nlohmann::json* value = nullptr;  // null when the key is absent
  };

  Settings(std::shared_ptr<const nlohmann::json> root, std::optional<int> layer);

  Entry Find(Keys keys);
  const nlohmann::json* FindForLayer(const char* key);
  const nlohmann::json* PickLayer(const char* key, const nlohmann::json& list);
  void RefuseLayerOverride(const char* key);
  void RejectType(Entry entry, const char* expected);

  std::shared_ptr<const nlohmann::json> root_;
  const nlohmann::json* object_;
  std::string path_;  // of object_, such as "text_config."
  std::optional<int> layer_;
  absl::Status status_;
};

}  // namespace moed::internal
