#include "moed/models/config/settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/models/config/config_text.h"
#include "moed/models/errors.h"
#include "nlohmann/json.hpp"

namespace moed::internal {
namespace {

using nlohmann::json;

// Lists and objects are neither printed nor compared: that recurses as deep as the file nests.
std::string Show(const json& value) {
  return value.is_primitive() ? value.dump() : absl::StrCat("an ", value.type_name());
}

bool SameScalar(const json& a, const json& b) { return a.is_primitive() && a == b; }

bool IsCount(const json& value) {
  if (!value.is_number()) return false;
  const double number = value.get<double>();
  // Half the range, so that two counts can be added.
  constexpr int kLargest = std::numeric_limits<int>::max() / 2;
  return number >= 0 && number <= kLargest && number == std::floor(number);
}

}  // namespace

Settings::Settings(std::shared_ptr<const json> root)
    : root_(std::move(root)), object_(root_.get()) {}

absl::StatusOr<Settings> Settings::Parse(std::string_view text) {
  if (text.starts_with(kLfsPointer)) return Invalid("is ", kLfsAdvice);
  auto root = std::make_shared<json>();
  try {
    *root = json::parse(ToStrictJson(text));
  } catch (const json::exception& error) {
    const std::string message = error.what();  // "[json.exception.NAME] CAUSE"
    return absl::InvalidArgumentError("not JSON in UTF-8:" +
                                      message.substr(message.find(']') + 1, 200));
  }
  if (!root->is_object()) {
    return absl::InvalidArgumentError("holds " + Show(*root) + ", expected a JSON object");
  }
  return Settings(std::move(root));
}

bool Settings::Enter(const char* key) {
  const auto nested = object_->find(key);
  if (nested == object_->end() || nested->is_null()) return false;
  if (!nested->is_object()) {
    RejectType({key, &*nested}, "an object");
    return false;
  }
  object_ = &*nested;
  absl::StrAppend(&path_, key, ".");
  return true;
}

std::optional<double> Settings::Number(Keys keys, double fallback) {
  const Entry entry = Find(keys);
  if (entry.value == nullptr) return fallback;
  if (entry.value->is_null()) return std::nullopt;
  if (entry.value->is_number()) {
    const double number = entry.value->get<double>();
    if (std::abs(number) <= std::numeric_limits<float>::max()) return number;
  }
  RejectType(entry, "a finite number");
  return fallback;
}

std::optional<int> Settings::Count(Keys keys, int fallback) {
  const Entry entry = Find(keys);
  if (entry.value == nullptr) return fallback;
  if (entry.value->is_null()) return std::nullopt;
  if (IsCount(*entry.value)) return entry.value->get<int>();
  RejectType(entry, "a whole number from 0 to 2^30");
  return fallback;
}

bool Settings::Flag(Keys keys, bool fallback) {
  const Entry entry = Find(keys);
  if (entry.value == nullptr) return fallback;
  if (entry.value->is_boolean()) return entry.value->get<bool>();
  if (!entry.value->is_null()) RejectType(entry, "true or false");
  return false;
}

std::string Settings::Text(Keys keys, const std::string& fallback) {
  const Entry entry = Find(keys);
  if (entry.value == nullptr || entry.value->is_null()) return fallback;
  if (entry.value->is_string()) return entry.value->get<std::string>();
  RejectType(entry, "a string");
  return fallback;
}

std::optional<std::vector<std::string>> Settings::List(const char* key) const {
  const auto list = object_->find(key);
  if (list == object_->end()) return std::nullopt;
  std::vector<std::string> entries;
  for (const json& entry : *list) {
    entries.push_back(entry.is_string() ? entry.get<std::string>() : Show(entry));
  }
  return entries;
}

bool Settings::IsSet(const char* key) const {
  const auto value = object_->find(key);
  return value != object_->end() && !value->empty() && !SameScalar(*value, false);
}

std::vector<Settings> Settings::Members(const char* key) const {
  std::vector<Settings> members;
  const auto holder = object_->find(key);
  if (holder == object_->end()) return members;
  for (const auto& item : holder->items()) {
    if (!item.value().is_object()) continue;
    Settings& member = members.emplace_back(Settings(root_));
    member.object_ = &item.value();
    member.path_ = absl::StrCat(path_, key, ".", item.key().substr(0, 64), ".");
  }
  return members;
}

void Settings::Reject(const std::string& problem) {
  status_.Update(absl::InvalidArgumentError(path_ + problem));
}

void Settings::Refuse(const std::string& reason) {
  refused_ = refused_ || status_.ok();
  Reject(reason);
}

Settings::Entry Settings::Find(Keys keys) {
  Entry found;
  for (const char* key : keys) {
    const json* value = FindForLayer(key);
    if (value == nullptr) continue;
    if (found.value == nullptr || found.value->is_null()) {
      found = {key, value};
    } else if (!value->is_null() && !SameScalar(*value, *found.value)) {
      Reject(absl::StrCat(found.key, ": is ", Show(*found.value), ", but ", key, " is ",
                          Show(*value), "; they name the same setting, so remove one"));
    }
  }
  return found;
}

const json* Settings::FindForLayer(const char* key) {
  RefuseLayerOverride(key);
  const auto value = object_->find(key);
  if (value == object_->end()) return nullptr;
  return value->is_array() && !value->empty() ? PickLayer(key, *value) : &*value;
}

const json* Settings::PickLayer(const char* key, const json& list) {
  if (layer_.has_value()) {
    if (static_cast<size_t>(*layer_) < list.size()) return &list[*layer_];
    Reject(absl::StrCat(key, ": lists ", list.size(), " layers, but layer is ", *layer_));
  } else if (!std::all_of(list.begin(), list.end(),
                          [&](const json& value) { return SameScalar(value, list.front()); })) {
    Reject(absl::StrCat(key, ": differs between layers; give a layer from 0 to ", list.size() - 1));
  }
  return &list.front();
}

// No router in transformers reads per_layer_config, so there is no behaviour to follow.
void Settings::RefuseLayerOverride(const char* key) {
  const auto layers = object_->find("per_layer_config");
  if (layers == object_->end()) return;
  for (const json& overrides : *layers) {
    if (overrides.contains(key)) Refuse(absl::StrCat("per_layer_config: overrides ", key));
  }
}

void Settings::RejectType(Entry entry, const char* expected) {
  Reject(absl::StrCat(entry.key, ": is ", Show(*entry.value), ", expected ", expected));
}

}  // namespace moed::internal
