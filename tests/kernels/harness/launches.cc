#include "moed/tests/kernels/harness/launches.h"

#include <cxxabi.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "absl/strings/str_replace.h"

namespace moed::test {
namespace {

std::vector<std::string>* recording = nullptr;

// By the address with which host code launches the kernel. It is filled before main starts.
std::map<const void*, const char*>& MangledNames() {
  static auto& names = *new std::map<const void*, const char*>();
  return names;
}

std::string ShortName(const char* mangled) {
  char* const demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  std::string name = absl::StrReplaceAll(demangled == nullptr ? mangled : demangled,
                                         {{"void ", ""},
                                          {"moed::", ""},
                                          {"internal::", ""},
                                          {"(anonymous namespace)::", ""},
                                          {" >", ">"}});
  std::free(demangled);
  return name.substr(0, name.rfind('('));  // without the parameters
}

}  // namespace

std::set<std::string> AllKernels() {
  std::set<std::string> names;
  for (const auto& [kernel, mangled] : MangledNames()) names.insert(ShortName(mangled));
  return names;
}

char* LaunchRecorder::Arena(size_t bytes) { return FindDevice(DeviceKind::kCpu)->Arena(bytes); }

absl::Status LaunchRecorder::Copy(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return absl::OkStatus();
}

absl::Status LaunchRecorder::Execute(Mode /*mode*/, const Work& work) {
  launched_.clear();
  recording = &launched_;
  absl::Status status = work({.device = DeviceKind::kCuda});
  recording = nullptr;
  return status;
}

#if MOED_WITH_CUDA
// The linker puts these in the place of the CUDA runtime's functions; see CMakeLists.txt.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*,
                                   void*, void*, int*);
int __real_cudaFuncSetAttribute(const void*, int, int);
int __real_cudaLaunchKernelExC(const void*, const void*, void**);

void __wrap___cudaRegisterFunction(void** module, const char* kernel, char* function,
                                   const char* name, int limit, void* thread, void* block,
                                   void* block_size, void* grid_size, int* warp_size) {
  MangledNames()[kernel] = name;
  __real___cudaRegisterFunction(module, kernel, function, name, limit, thread, block, block_size,
                                grid_size, warp_size);
}

int __wrap_cudaFuncSetAttribute(const void* kernel, int attribute, int value) {
  return recording != nullptr ? 0 : __real_cudaFuncSetAttribute(kernel, attribute, value);
}

int __wrap_cudaLaunchKernelExC(const void* config, const void* kernel, void** arguments) {
  if (recording == nullptr) return __real_cudaLaunchKernelExC(config, kernel, arguments);
  recording->push_back(ShortName(MangledNames().at(kernel)));
  return 0;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
#endif

}  // namespace moed::test
