// The format: the header's size in 8 little-endian bytes, a JSON header that gives each tensor's
// dtype, shape and byte range, and the tensors' bytes.

#include "moed/models/safetensors.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/errors.h"
#include "moed/models/read_file.h"
#include "nlohmann/json.hpp"

namespace moed {
namespace {

using internal::Invalid;
using internal::kLfsPointer;
using internal::Within;

constexpr size_t kSizeBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

// A list of whole numbers from 0 up, or nullopt for anything else.
using Sizes = std::optional<std::vector<uint64_t>>;

struct Description {
  std::optional<std::string> dtype;
  Sizes shape;
  Sizes range;
};

// Collects the descriptions as the parser meets them. A parsed tree would hide a repeated name, and
// would take many times the header's size. Depth 1 has the names, 2 the fields and 3 the sizes.
class HeaderReader : public nlohmann::json::json_sax_t {
 public:
  std::map<std::string, Description> descriptions;
  std::optional<std::string> repeated;

  bool key(std::string& text) override {
    if (depth_ == 2) field_ = text;
    if (depth_ != 1) return true;
    const auto [place, is_new] = descriptions.try_emplace(text);
    if (!is_new) repeated = text;
    tensor_ = &place->second;
    field_.clear();
    return is_new;
  }
  bool string(std::string& text) override {
    if (depth_ == 2 && field_ == "dtype") tensor_->dtype = text;
    return Other();
  }
  bool number_unsigned(uint64_t size) override {
    if (Sizes* list = List(); depth_ == 3 && list != nullptr && list->has_value()) {
      (*list)->push_back(size);
      return true;
    }
    return Other();
  }
  bool start_array(size_t /*size*/) override {
    Other();
    if (Sizes* list = List(); depth_ == 2 && list != nullptr) list->emplace();
    ++depth_;
    return true;
  }
  bool start_object(size_t /*size*/) override {
    Other();
    ++depth_;
    return true;
  }
  bool end_array() override { return --depth_ >= 0; }
  bool end_object() override { return --depth_ >= 0; }
  bool null() override { return Other(); }
  bool boolean(bool /*value*/) override { return Other(); }
  bool number_integer(int64_t /*value*/) override { return Other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return Other(); }
  bool binary(binary_t& /*value*/) override { return Other(); }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  Sizes* List() const {
    if (field_ == "shape") return &tensor_->shape;
    return field_ == "data_offsets" ? &tensor_->range : nullptr;
  }
  // A value that is not a size makes its list invalid, and so does a value in place of the list.
  bool Other() {
    if (Sizes* list = List()) list->reset();
    return true;
  }

  int depth_ = 0;
  Description* tensor_ = nullptr;
  std::string field_;
};

// `start` is the file's first bytes, as many as kLfsPointer has.
absl::StatusOr<uint64_t> HeaderSize(std::string_view start, uint64_t file_size) {
  if (file_size == 0) return Invalid("is empty, expected a safetensors file");
  if (file_size <= kSizeBytes) return Invalid("is cut short after ", file_size, " bytes");
  if (start.starts_with(kLfsPointer)) {
    return Invalid("is not a safetensors file but ", internal::kLfsAdvice);
  }
  uint64_t size = 0;
  std::memcpy(&size, start.data(), kSizeBytes);
  const char first = start[kSizeBytes];
  if (size > kMaxHeaderBytes || (first != '{' && !absl::ascii_isspace(first))) {
    return Invalid("is not a safetensors file");
  }
  if (size > file_size - kSizeBytes) {
    return Invalid("is cut short: its header needs ", size, " bytes, but ", file_size - kSizeBytes,
                   " follow");
  }
  return size;
}

// Its offset counts from the start of the data.
absl::StatusOr<StoredTensor> CheckDescription(const std::string& name, Description description) {
  auto& [dtype, shape, range] = description;
  if (!dtype) return Invalid("tensor ", name, " has no dtype");
  if (!shape) return Invalid("tensor ", name, " has no shape of whole numbers from 0 up");
  if (!range || range->size() != 2 || range->front() > range->back()) {
    return Invalid("tensor ", name, " has no data_offsets of the form [begin, end]");
  }
  const uint64_t bytes = range->back() - range->front();
  if (const DTypeInfo* known = FindDType(*dtype)) {
    uint64_t bits = known->bits;
    for (const uint64_t size : *shape) {
      if (__builtin_mul_overflow(bits, size, &bits)) bits = std::numeric_limits<uint64_t>::max();
    }
    if (bits % 8 != 0 || bits / 8 != bytes) {
      return Invalid("tensor ", name, " has ", bytes, " bytes, which is not the size of ", *dtype,
                     " [", absl::StrJoin(*shape, ", "), "]");
    }
  }
  return StoredTensor{*std::move(dtype), *std::move(shape), range->front(), bytes};
}

absl::Status CheckCoverage(const StoredTensors& tensors, uint64_t data_size) {
  std::vector<const StoredTensors::value_type*> ordered;
  for (const auto& named : tensors) ordered.push_back(&named);
  std::ranges::sort(ordered, {}, [](const auto* named) {
    return std::tie(named->second.offset, named->second.bytes);
  });
  uint64_t covered = 0;
  for (const auto* named : ordered) {
    const auto& [name, tensor] = *named;
    const uint64_t end = tensor.offset + tensor.bytes;
    if (end > data_size) {
      return Invalid("is cut short: tensor ", name, " ends at byte ", end,
                     " of the data, which has ", data_size);
    }
    if (tensor.offset != covered) {
      return Invalid("tensor ", name, " starts at byte ", tensor.offset, " of the data, expected ",
                     covered, ": no gaps or overlaps are allowed");
    }
    covered = end;
  }
  if (covered == data_size) return absl::OkStatus();
  return Invalid("has ", data_size - covered, " bytes after its last tensor");
}

absl::StatusOr<StoredTensors> ParseHeader(std::string_view text, uint64_t file_size) {
  HeaderReader header;
  const bool is_object =
      text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size())).starts_with('{');
  if (!is_object || !nlohmann::json::sax_parse(text, &header)) {
    if (header.repeated) return Invalid("has two tensors named ", *header.repeated);
    return Invalid("has a header that is not valid JSON");
  }
  header.descriptions.erase("__metadata__");
  StoredTensors tensors;
  for (auto& [name, description] : header.descriptions) {
    MOED_ASSIGN_OR_RETURN(tensors[name], CheckDescription(name, std::move(description)));
  }
  const uint64_t data_start = kSizeBytes + text.size();
  MOED_RETURN_IF_ERROR(CheckCoverage(tensors, file_size - data_start));
  for (auto& [name, tensor] : tensors) tensor.offset += data_start;
  return tensors;
}

absl::StatusOr<std::string> ReadText(const File& file, uint64_t offset, size_t size) {
  std::string text(size, '\0');
  MOED_RETURN_IF_ERROR(file.ReadAt(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

}  // namespace

DType StoredDtype(std::string_view name) {
  return name == "F8_E8M0" ? DType::kU8 : DTypeNamed(name);
}

absl::StatusOr<StoredTensors> ParseSafetensors(std::string_view bytes) {
  MOED_ASSIGN_OR_RETURN(const uint64_t size, HeaderSize(bytes, bytes.size()));
  return ParseHeader(bytes.substr(kSizeBytes, size), bytes.size());
}

absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const File& file) {
  MOED_ASSIGN_OR_RETURN(const std::string start,
                        ReadText(file, 0, std::min(file.size(), kLfsPointer.size())));
  MOED_ASSIGN_OR_RETURN(const uint64_t size, Within(file.path(), HeaderSize(start, file.size())));
  MOED_ASSIGN_OR_RETURN(const std::string text, ReadText(file, kSizeBytes, size));
  return Within(file.path(), ParseHeader(text, file.size()));
}

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  SafetensorsFile opened;
  if (std::error_code unreadable; !std::filesystem::is_regular_file(path, unreadable)) {
    MOED_ASSIGN_OR_RETURN(std::string content, ReadFile(path));
    const auto bytes = std::make_shared<const std::string>(std::move(content));
    MOED_ASSIGN_OR_RETURN(opened.tensors_, Within(path, ParseSafetensors(*bytes)));
    opened.start_ = {bytes, bytes->data()};
    return opened;
  }
  MOED_ASSIGN_OR_RETURN(const File file, File::Open(path));
  MOED_ASSIGN_OR_RETURN(opened.tensors_, ReadSafetensorsHeader(file));
  void* start = mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, path);
  opened.start_.reset(static_cast<char*>(start),
                      [size = file.size()](char* mapped) { munmap(mapped, size); });
  return opened;
}

}  // namespace moed
