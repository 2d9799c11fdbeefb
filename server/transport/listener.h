#pragma once

#include <sys/eventfd.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/server/transport/connections.h"
#include "moed/server/transport/sockets.h"

namespace moed::server {

// Accepts connections for gRPC. Its own listener stops for good when descriptors run out, has no
// limit on connections, and cannot say who has connected to a Unix socket.
class Listener {
 public:
  using Adopt = std::function<void(int listening_socket, int connection)>;

  // Each address is HOST:PORT or unix:PATH.
  static absl::StatusOr<std::unique_ptr<Listener>> Bind(const std::vector<std::string>& addresses);
  // Stops accepting, and removes the Unix sockets.
  ~Listener();

  // With the chosen ports.
  const std::vector<std::string>& addresses() const { return addresses_; }
  // The listener's thread passes each new TCP or Unix connection to the function for that kind,
  // which then owns it.
  void Start(Connections& connections, Adopt adopt_tcp, Adopt adopt_unix);

 private:
  void Accept(Connections& connections, const Adopt& adopt_tcp, const Adopt& adopt_unix);

  std::vector<std::string> addresses_;
  std::vector<FileDescriptor> tcp_sockets_;
  std::vector<std::unique_ptr<UnixSocket>> unix_sockets_;
  const FileDescriptor stop_{eventfd(0, EFD_CLOEXEC)};
  std::thread thread_;
};

}  // namespace moed::server
