#include "moed/tests/server/buffer_calls.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/base/random_name.h"
#include "moed/tests/reference/answer.h"
#include "moed/tests/server/expectations.h"

namespace moed::test {
namespace {

using reference::HostTensor;
using reference::kUnwrittenByte;

template <class Response, class Request>
absl::StatusOr<Response> Call(const Connection& connection, const std::string& text,
                              Request request = {}) {
  MOED_RETURN_IF_ERROR(MergeText(text, request));
  const std::string type(Request::descriptor()->name());
  Response response;
  MOED_RETURN_IF_ERROR(connection.Call(type.substr(0, type.rfind("Request")), request, response));
  return response;
}

template <class T>
T Expected(absl::StatusOr<T> result) {
  EXPECT_OK(result.status());
  return std::move(result).value_or(T());
}

std::string FormOf(const HostTensor& tensor) {
  return absl::StrCat("shape: [", absl::StrJoin(tensor.shape(), ", "), "] dtype: DTYPE_",
                      std::string(NameOf(tensor.dtype())));
}

// Adds `room` bytes for a tensor, one element past a multiple of 256, and gives their offset.
size_t AddRoom(std::string& image, DType dtype, size_t room) {
  const size_t offset = RoundUp(image.size() + 1, 256) + SizeOf(dtype);
  image.resize(offset + room, kUnwrittenByte);
  return offset;
}

}  // namespace

std::string Slice(const std::string& handle, uint64_t offset, std::optional<uint64_t> size) {
  return absl::StrCat("handle: \"", handle, "\" offset: ", offset,
                      size.has_value() ? absl::StrCat(" size: ", *size) : "");
}

std::string Into(const std::string& name, const std::string& slice) {
  return absl::StrCat(" into { key: \"", name, "\" value { ", slice, " } } ");
}

std::string InBuffer(const std::string& name, const std::string& form, const std::string& slice) {
  return absl::StrCat(" ", name, " { ", form, " buffer { ", slice, " } } ");
}

absl::StatusOr<v1::Buffer> BufferCalls::Create(const std::string& text) const {
  MOED_ASSIGN_OR_RETURN(
      const auto response,
      (Call<v1::CreateBufferResponse, v1::CreateBufferRequest>(connection_, text)));
  return response.buffer();
}

absl::StatusOr<v1::Buffer> BufferCalls::Import(const std::string& text) const {
  MOED_ASSIGN_OR_RETURN(
      const auto response,
      (Call<v1::ImportBufferResponse, v1::ImportBufferRequest>(connection_, text)));
  return response.buffer();
}

absl::StatusOr<v1::ExportBufferResponse> BufferCalls::Export(const std::string& handle) const {
  return Call<v1::ExportBufferResponse, v1::ExportBufferRequest>(connection_,
                                                                 "handle: \"" + handle + "\"");
}

absl::Status BufferCalls::Write(const std::string& slice, const std::string& data) const {
  v1::WriteBufferRequest request;
  request.set_data(data);
  return Call<v1::WriteBufferResponse>(connection_, "slice { " + slice + " }", std::move(request))
      .status();
}

absl::StatusOr<std::string> BufferCalls::Read(const std::string& slice) const {
  MOED_ASSIGN_OR_RETURN(auto response, (Call<v1::ReadBufferResponse, v1::ReadBufferRequest>(
                                           connection_, "slice { " + slice + " }")));
  return std::move(*response.mutable_data());
}

absl::Status BufferCalls::Delete(const std::string& handle) const {
  return Call<v1::DeleteBufferResponse, v1::DeleteBufferRequest>(connection_,
                                                                 "handle: \"" + handle + "\"")
      .status();
}

std::string BufferCalls::NewHandle(uint64_t size) const {
  return Expected(Create(absl::StrCat("size: ", size))).handle();
}

std::string BufferCalls::NewHandleWith(const std::string& data) const {
  std::string handle = NewHandle(data.size());
  EXPECT_OK(Write(Slice(handle), data));
  return handle;
}

std::string BufferCalls::ImportedHandle(const std::string& text) const {
  return Expected(Import(text)).handle();
}

std::string BufferCalls::Bytes(const std::string& slice) const { return Expected(Read(slice)); }

absl::Status BufferCalls::RunWithin(const std::string& handle, const OpCase& call,
                                    const reference::Tensors& expected) const {
  OpCase placed{call.method, call.text};
  std::string image;
  for (const auto& [name, tensor] : call.inputs) {
    const size_t offset = AddRoom(image, tensor.dtype(), tensor.bytes().size());
    image.replace(offset, tensor.bytes().size(), tensor.bytes());
    placed.text += InBuffer(name, FormOf(tensor), Slice(handle, offset));
  }
  std::map<std::string, std::pair<size_t, size_t>> rooms;
  for (const auto& [name, tensor] : expected) {
    const size_t untrimmed = name == "y" ? 384 << 10 : 32 << 10;
    const size_t room = tensor.bytes().size() + untrimmed;
    rooms[name] = {AddRoom(image, tensor.dtype(), room), room};
    if (name == "expert_load")
      image.replace(rooms[name].first, room, room, '\0');  // it is added to
    placed.text += Into(name, Slice(handle, rooms[name].first, room));
  }
  MOED_RETURN_IF_ERROR(Write(Slice(handle), image));
  MOED_ASSIGN_OR_RETURN(const MessagePointer response, Respond(connection_, placed));
  MOED_ASSIGN_OR_RETURN(const std::string after, Read(Slice(handle, 0, image.size())));
  MOED_ASSIGN_OR_RETURN(const reference::Tensors got, TensorsOf(*response, after));
  if (got.size() != expected.size()) return absl::DataLossError("an output is missing");
  MOED_RETURN_IF_ERROR(reference::Compare(expected, got));
  for (const auto& [name, room] : rooms) {
    const std::string_view written = std::string_view(after).substr(room.first, room.second);
    if (written.find(std::string(8, kForeignByte)) != std::string::npos) {
      return absl::DataLossError(name + " shows the bytes of another call");
    }
    image.replace(room.first, room.second, written);
  }
  return after == image ? absl::OkStatus() : absl::DataLossError("other bytes have changed");
}

SharedObject::SharedObject(size_t size)
    : name_("/moed-test-" + server::RandomName(8)),
      owned_(true),
      file_(shm_open(name_.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600)) {
  EXPECT_EQ(ftruncate(file_, static_cast<off_t>(size)), 0);
  Map(size);
}

SharedObject::SharedObject(const v1::SharedMemory& exported)
    : name_(exported.name()), owned_(false), file_(shm_open(name_.c_str(), O_RDWR, 0)) {
  Map(exported.offset() + exported.size());
}

SharedObject::~SharedObject() {
  munmap(bytes_.data(), bytes_.size());
  close(file_);
  if (owned_) shm_unlink(name_.c_str());
}

std::string SharedObject::Region(uint64_t offset, std::optional<uint64_t> size) const {
  return absl::StrCat(" region { shared_memory { name: \"", name_, "\" offset: ", offset,
                      " size: ", size.value_or(bytes_.size() - offset), " } } ");
}

void SharedObject::Map(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  ASSERT_NE(pages, MAP_FAILED) << name_;
  bytes_ = {static_cast<char*>(pages), size};
}

}  // namespace moed::test
