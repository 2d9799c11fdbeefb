#include "moed/models/hub.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "moed/models/read_file.h"

namespace moed::internal {
namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// In the order of huggingface_hub, which also expands a leading tilde.
std::string CacheFolder() {
  for (const auto& [name, below] : {std::pair("HF_HUB_CACHE", ""),
                                    {"HUGGINGFACE_HUB_CACHE", ""},
                                    {"HF_HOME", "/hub"},
                                    {"XDG_CACHE_HOME", "/huggingface/hub"}}) {
    const std::string folder = Variable(name);
    if (folder.starts_with("~/")) return Variable("HOME") + folder.substr(1) + below;
    if (!folder.empty()) return folder + below;
  }
  return Variable("HOME") + "/.cache/huggingface/hub";
}

bool IsHubName(const std::string& name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("-_./").find(c) != std::string_view::npos;
  };
  return !name.empty() && absl::ascii_isalnum(name.front()) && std::ranges::count(name, '/') <= 1 &&
         std::ranges::all_of(name, allowed);
}

}  // namespace

absl::StatusOr<std::string> FindModelPath(const std::string& model) {
  std::error_code unreadable;  // whoever opens the path reports it
  if (std::filesystem::exists(model, unreadable) || unreadable) return model;
  const std::string missing = model + ": No such file or directory";
  if (!IsHubName(model)) return absl::NotFoundError(missing);

  const std::string cache = CacheFolder();
  const std::string repository = cache + "/models--" + absl::StrReplaceAll(model, {{"/", "--"}});
  absl::StatusOr<std::string> revision = ReadFile(repository + "/refs/main", /*max_mib=*/1);
  if (absl::IsNotFound(revision.status())) {
    return absl::NotFoundError(absl::StrCat(missing, ", and the Hugging Face cache at ", cache,
                                            " has no such model; `hf download` fetches one"));
  }
  if (!revision.ok()) return revision.status();
  absl::StripAsciiWhitespace(&*revision);
  return repository + "/snapshots/" + *revision;
}

}  // namespace moed::internal
