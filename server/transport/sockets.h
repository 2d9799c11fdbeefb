// Listening sockets. None of them blocks.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/server/runtime/base/file_descriptor.h"

namespace moed::server {

struct TcpSockets {
  std::vector<FileDescriptor> sockets;  // one for each address of the host's name
  std::string address;                  // with the chosen port
};

// `address` is HOST:PORT. 0.0.0.0 and [::] both mean every address of either family. The error
// blames `flag`.
absl::StatusOr<TcpSockets> ListenOnTcp(const std::string& address, const char* flag);

class UnixSocket {
 public:
  // Replaces the socket of a killed server, but not that of a running one, nor any other file.
  static absl::StatusOr<std::unique_ptr<UnixSocket>> Listen(const std::string& address);
  // Removes its file, unless another server's has taken that place.
  ~UnixSocket();

  int get() const { return socket_.get(); }

 private:
  UnixSocket(FileDescriptor socket, std::string path);

  const FileDescriptor socket_;
  const std::string path_;
  const std::pair<dev_t, ino_t> file_;
};

}  // namespace moed::server
