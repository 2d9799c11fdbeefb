#include "moed/models/weights/tensor_index.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "moed/kernels/core/status_macros.h"
#include "moed/models/errors.h"
#include "moed/models/read_file.h"
#include "nlohmann/json.hpp"

namespace moed::internal {
namespace {

constexpr char kSingleFile[] = "/model.safetensors";
constexpr char kIndexFile[] = "/model.safetensors.index.json";

// A link whose target is gone counts, so that the error names it.
bool IsListed(const std::string& path) {
  std::error_code unreadable;
  return std::filesystem::exists(std::filesystem::symlink_status(path, unreadable));
}

// From each tensor's name to its file's.
using WeightMap = std::map<std::string, std::string>;

absl::StatusOr<WeightMap> ParseWeightMap(const std::string& text) {
  if (text.starts_with(kLfsPointer)) return Invalid("is ", kLfsAdvice);
  const nlohmann::json index = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (index.is_discarded()) return Invalid("is not JSON");
  const auto entries = index.find("weight_map");
  if (entries == index.end() || !entries->is_object() || entries->empty()) {
    return Invalid("has no weight_map from tensors to files");
  }
  WeightMap files;
  for (const auto& entry : entries->items()) {
    if (!entry.value().is_string()) return Invalid("gives no file for tensor ", entry.key());
    const std::filesystem::path file =
        std::filesystem::path(entry.value().get<std::string>()).lexically_normal();
    if (file.empty() || file.is_absolute() || *file.begin() == "..") {
      return Invalid("names the file \"", file.string(), "\", which is not in its folder");
    }
    files[entry.key()] = file;
  }
  return files;
}

}  // namespace

absl::Status TensorIndex::Open(const std::string& folder) {
  if (IsListed(folder + kIndexFile)) return AddShards(folder);
  if (IsListed(folder + kSingleFile)) return AddFile(folder + kSingleFile);
  return absl::NotFoundError(folder +
                             ": has neither model.safetensors nor model.safetensors.index.json");
}

absl::Status TensorIndex::AddFile(const std::string& path) {
  MOED_ASSIGN_OR_RETURN(File opened, File::Open(path));
  const File& file = files_.emplace_back(std::move(opened));
  MOED_ASSIGN_OR_RETURN(StoredTensors stored, ReadSafetensorsHeader(file));
  for (auto& [name, tensor] : stored) {
    const auto [place, is_new] = tensors_.emplace(name, IndexedTensor{std::move(tensor), &file});
    if (!is_new) {
      return Invalid(path, ": has tensor ", name, ", and so has ", place->second.file->path());
    }
  }
  return absl::OkStatus();
}

absl::Status TensorIndex::AddShards(const std::string& folder) {
  const std::string index = folder + kIndexFile;
  MOED_ASSIGN_OR_RETURN(const std::string text, ReadFile(index, /*max_mib=*/256));
  MOED_ASSIGN_OR_RETURN(const WeightMap homes, Within(index, ParseWeightMap(text)));
  std::set<std::string> paths;
  for (const auto& [name, file] : homes) paths.insert(absl::StrCat(folder, "/", file));

  // When transformers saves one file over shards, it removes them but leaves their index.
  if (IsListed(folder + kSingleFile) && std::ranges::none_of(paths, IsListed)) {
    return AddFile(folder + kSingleFile);
  }
  for (const std::string& path : paths) {
    const absl::Status status = AddFile(path);
    if (absl::IsNotFound(status)) {
      return absl::NotFoundError(path + ": is missing, but model.safetensors.index.json names it");
    }
    MOED_RETURN_IF_ERROR(status);
  }
  for (const auto& [name, file] : homes) {
    const std::string path = absl::StrCat(folder, "/", file);
    const auto found = tensors_.find(name);
    if (found == tensors_.end() || found->second.file->path() != path) {
      return Invalid(path, ": has no tensor ", name, ", but the index says that it does");
    }
  }
  return absl::OkStatus();
}

}  // namespace moed::internal
