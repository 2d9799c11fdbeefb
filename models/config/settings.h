#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace moed::internal {

// The limit stops us from reading a whole weights file that was given by mistake for a config.
constexpr int kMaxConfigMib = 64;

// Typed access to one object of a config.json, as one layer sees it. Reading never fails on the
// spot: the first problem is kept in status(), so that a model's rules read as straight code.
class Settings {
 public:
  // The names that one setting goes by. Those that are present must agree.
  using Keys = std::initializer_list<const char*>;

  static absl::StatusOr<Settings> Parse(std::string_view text);
  Settings() = default;  // to be assigned to

  // Moves into the nested object `key`, if there is one.
  bool Enter(const char* key);

  // `fallback` stands for an absent key. Null is nullopt, false, or for text the fallback.
  std::optional<double> Number(Keys keys, double fallback);
  std::optional<int> Count(Keys keys, int fallback);
  bool Flag(Keys keys, bool fallback);
  std::string Text(Keys keys, const std::string& fallback = "");

  // The entries of a list that is not one for each layer, as text. Null gives none.
  std::optional<std::vector<std::string>> List(const char* key) const;

  // Whether the key holds something other than null, false, or an empty list or object.
  bool IsSet(const char* key) const;
  // The objects in the object or list `key`, each with a status of its own.
  std::vector<Settings> Members(const char* key) const;

  // Records that the config is malformed.
  void Reject(const std::string& problem);
  // Records that moed cannot follow the config's router.
  void Refuse(const std::string& reason);

  // Which entry to take from a list with one for each layer. It must not be negative.
  void set_layer(std::optional<int> layer) { layer_ = layer; }
  std::optional<int> layer() const { return layer_; }
  const absl::Status& status() const { return status_; }
  bool refused() const { return refused_; }  // status() came from Refuse

 private:
  struct Entry {
    const char* key = nullptr;
    const nlohmann::json* value = nullptr;  // null when the key is absent
  };

  explicit Settings(std::shared_ptr<const nlohmann::json> root);

  Entry Find(Keys keys);
  const nlohmann::json* FindForLayer(const char* key);
  const nlohmann::json* PickLayer(const char* key, const nlohmann::json& list);
  void RefuseLayerOverride(const char* key);
  void RejectType(Entry entry, const char* expected);

  std::shared_ptr<const nlohmann::json> root_;
  const nlohmann::json* object_ = nullptr;
  std::string path_;  // of object_, such as "text_config."
  std::optional<int> layer_;
  absl::Status status_;
  bool refused_ = false;
};

}  // namespace moed::internal
