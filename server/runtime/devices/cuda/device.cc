// An NVIDIA GPU as a device, through the CUDA runtime.
#include "moed/server/runtime/devices/device.h"

#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "moed/server/runtime/devices/cuda/calls.h"
#include "moed/server/runtime/devices/cuda/stream.h"

namespace moed::server {
namespace {

constexpr int kOldestMajorVersion = 8;
// Smaller allocations share a block of this size, all of which an IPC handle would show.
constexpr size_t kIpcBlockBytes = 2 << 20;

class CudaBuffer final : public Memory {
 public:
  CudaBuffer(std::span<std::byte> bytes, const std::string& uuid)
      : memory_(bytes.data()), size_(bytes.size()), uuid_(uuid) {}

  std::span<std::byte> bytes() const override { return {memory_.get(), size_}; }
  bool on_host() const override { return false; }

  absl::StatusOr<Region> Export() override {
    cudaIpcMemHandle_t handle{};
    MOED_RETURN_IF_ERROR(CheckCuda(cudaIpcGetMemHandle(&handle, memory_.get()), "exporting"));
    return CudaIpcRegion{std::string(handle.reserved, sizeof(handle.reserved)), 0, size_, uuid_};
  }

 private:
  const CudaOwned<std::byte, cudaFree> memory_;
  const size_t size_;
  const std::string& uuid_;
};

using OpenedAllocation = CudaOwned<std::byte, cudaIpcCloseMemHandle>;

class IpcMemory final : public Memory {
 public:
  IpcMemory(OpenedAllocation allocation, const CudaIpcRegion& region)
      : allocation_(std::move(allocation)),
        bytes_(allocation_.get() + region.offset, region.size) {}

  std::span<std::byte> bytes() const override { return bytes_; }
  bool on_host() const override { return false; }

 private:
  const OpenedAllocation allocation_;
  const std::span<std::byte> bytes_;
};

// Only the driver API knows an allocation's size. The function is looked up at run time, so that
// the program starts without a driver.
absl::StatusOr<size_t> BytesToEndOfAllocation(const std::byte* memory) {
  constexpr const char* kName = "cuMemGetAddressRange";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t error =
      cudaGetDriverEntryPointByVersion(kName, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t error = cudaGetDriverEntryPoint(kName, &function, cudaEnableDefault);
#endif
  MOED_RETURN_IF_ERROR(CheckCuda(error, kName));
  const auto get_range = reinterpret_cast<decltype(&cuMemGetAddressRange)>(function);
  const auto address = reinterpret_cast<CUdeviceptr>(memory);
  CUdeviceptr base = 0;
  size_t size = 0;
  if (get_range == nullptr || get_range(&base, &size, address) != CUDA_SUCCESS) {
    return absl::InternalError("region.cuda_ipc: the driver cannot tell the allocation's size");
  }
  return base + size - address;
}

class CudaDevice final : public Device {
 public:
  CudaDevice(int index, const cudaDeviceProp& properties, OwnedStream zeroing)
      : index_(index), zeroing_(std::move(zeroing)) {
    info_.kind = DeviceKind::kCuda;
    info_.name = absl::StrCat("cuda:", index);
    info_.description = absl::StrCat(properties.name, ", sm_", properties.major, properties.minor);
    info_.uuid.assign(properties.uuid.bytes, sizeof(properties.uuid.bytes));
    info_.memory_bytes = properties.totalGlobalMem;
    info_.buffer_granularity = kIpcBlockBytes;
    info_.has_graphs = true;
  }

  const DeviceInfo& info() const override { return info_; }
  // cudaSetDevice worked when the device was opened, so it can now fail only for a lost GPU, which
  // the next call reports.
  void Activate() override { CheckCuda(cudaSetDevice(index_), "selecting the GPU").IgnoreError(); }

  absl::StatusOr<std::byte*> Allocate(MemoryKind kind, size_t bytes) override {
    return AllocateWithCuda(kind == MemoryKind::kPinned, bytes);
  }

  void Free(MemoryKind kind, std::byte* memory) override {
    CheckCuda(kind == MemoryKind::kPinned ? cudaFreeHost(memory) : cudaFree(memory), "freeing")
        .IgnoreError();
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override { return NewCudaStream(); }

  absl::StatusOr<uint64_t> FreeBytes() override {
    size_t free = 0;
    size_t total = 0;
    MOED_RETURN_IF_ERROR(CheckCuda(cudaMemGetInfo(&free, &total), "asking for the free memory"));
    return free;
  }

  absl::StatusOr<std::unique_ptr<Memory>> NewResident(size_t bytes) override {
    MOED_ASSIGN_OR_RETURN(std::byte* const memory, AllocateWithCuda(false, bytes));
    return std::make_unique<CudaBuffer>(std::span(memory, bytes), info_.uuid);
  }

  absl::StatusOr<std::unique_ptr<Memory>> NewBuffer(size_t bytes) override {
    const size_t whole = RoundUp(bytes, kIpcBlockBytes);
    MOED_ASSIGN_OR_RETURN(std::byte* const memory, AllocateWithCuda(false, whole));
    auto buffer = std::make_unique<CudaBuffer>(std::span(memory, bytes), info_.uuid);
    MOED_RETURN_IF_ERROR(CheckCuda(cudaMemsetAsync(memory, 0, whole, zeroing_.get()), "zeroing"));
    MOED_RETURN_IF_ERROR(CheckCuda(cudaStreamSynchronize(zeroing_.get()), "zeroing"));
    return buffer;
  }

  absl::StatusOr<std::unique_ptr<Memory>> OpenIpc(const CudaIpcRegion& region) override {
    cudaIpcMemHandle_t handle{};
    if (region.ipc_handle.size() != sizeof(handle)) {
      return absl::InvalidArgumentError(absl::StrCat("region.cuda_ipc.ipc_handle: has ",
                                                     region.ipc_handle.size(), " bytes; expected ",
                                                     sizeof(handle)));
    }
    if (region.device_uuid != info_.uuid) {
      return absl::FailedPreconditionError(
          "region.cuda_ipc.device_uuid: is not that of the server's GPU, which GetInfo gives");
    }
    std::memcpy(&handle, region.ipc_handle.data(), sizeof(handle));
    void* base = nullptr;
    MOED_RETURN_IF_ERROR(
        CheckCuda(cudaIpcOpenMemHandle(&base, handle, cudaIpcMemLazyEnablePeerAccess),
                  "region.cuda_ipc.ipc_handle: is not another process's live allocation",
                  absl::StatusCode::kInvalidArgument));
    OpenedAllocation allocation(static_cast<std::byte*>(base));
    MOED_ASSIGN_OR_RETURN(const size_t whole, BytesToEndOfAllocation(allocation.get()));
    if (!FitsIn(region.offset, region.size, whole)) {
      return absl::InvalidArgumentError(absl::StrCat("region.cuda_ipc.size: ", region.size,
                                                     " bytes at offset ", region.offset,
                                                     " pass the allocation's end at ", whole));
    }
    return std::make_unique<IpcMemory>(std::move(allocation), region);
  }

  absl::Status Pin(std::span<std::byte> pages, bool writable) override {
    constexpr const char* kAction = "region.shared_memory: cannot be pinned for the GPU";
    const unsigned flags = cudaHostRegisterMapped | (writable ? 0 : cudaHostRegisterReadOnly);
    MOED_RETURN_IF_ERROR(CheckCuda(cudaHostRegister(pages.data(), pages.size(), flags), kAction,
                                   absl::StatusCode::kFailedPrecondition));
    void* on_device = nullptr;
    CheckCuda(cudaHostGetDevicePointer(&on_device, pages.data(), 0), kAction).IgnoreError();
    if (on_device == pages.data()) return absl::OkStatus();
    Unpin(pages);
    return absl::FailedPreconditionError(absl::StrCat(kAction, " at the host's address"));
  }

  void Unpin(std::span<std::byte> pages) override {
    CheckCuda(cudaHostUnregister(pages.data()), "unpinning").IgnoreError();
  }

 private:
  const int index_;
  const OwnedStream zeroing_;
  DeviceInfo info_;
};

absl::Status CheckPresent(int index) {
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) != cudaSuccess || driver_version == 0) {
    if (!HasDeviceFile()) return absl::NotFoundError("no GPU: no NVIDIA driver is installed");
    return absl::FailedPreconditionError(
        "there is a GPU in /dev, but the driver's libcuda.so.1 is not on the library path");
  }
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorNoDevice || !HasDeviceFile()) {
    MOED_RETURN_IF_ERROR(CheckCuda(error, "no GPU", absl::StatusCode::kNotFound));
  }
  MOED_RETURN_IF_ERROR(CheckCuda(error,
                                 absl::StrCat("starting CUDA ", CUDART_VERSION / 1000,
                                              " on a driver for CUDA ", driver_version / 1000),
                                 absl::StatusCode::kFailedPrecondition));
  if (index >= 0 && index < count) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("no GPU with index ", index, ": CUDA sees ", count));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index) {
  MOED_RETURN_IF_ERROR(CheckPresent(index));
  cudaDeviceProp properties{};
  MOED_RETURN_IF_ERROR(
      CheckCuda(cudaGetDeviceProperties(&properties, index), "describing the GPU"));
  // With unified addressing, pinned memory has one address for the host and the GPU.
  if (properties.major < kOldestMajorVersion || properties.unifiedAddressing == 0 ||
      properties.canMapHostMemory == 0) {
    return absl::FailedPreconditionError(absl::StrCat(
        "no GPU that can run the kernels: ", properties.name, " is sm_", properties.major,
        properties.minor, ", but they need sm_80 or later with unified addressing"));
  }
  MOED_RETURN_IF_ERROR(CheckCuda(cudaSetDevice(index), "opening the GPU"));
  MOED_ASSIGN_OR_RETURN(OwnedStream zeroing, NewOwnedStream());
  return std::make_unique<CudaDevice>(index, properties, std::move(zeroing));
}

}  // namespace moed::server
