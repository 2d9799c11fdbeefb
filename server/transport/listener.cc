#include "moed/server/transport/listener.h"

#include <poll.h>
#include <sys/socket.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/transport/address.h"

namespace moed::server {
namespace {

void AcceptOne(int socket, Connections& connections, const Listener::Adopt& adopt) {
  const int connection = accept4(socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) {
    if (errno == EMFILE || errno == ENFILE) connections.CutIdlest();
    // Pausing keeps the listener from spinning on a socket that is still ready, and gives gRPC time
    // to close the connection that was cut.
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  } else if (connections.Admit(connection)) {
    adopt(socket, connection);
  } else {
    close(connection);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(
    const std::vector<std::string>& addresses) {
  if (addresses.empty()) return absl::InvalidArgumentError("--listen: names no address");
  auto listener = std::make_unique<Listener>();
  if (!listener->stop_) return absl::ResourceExhaustedError("--listen: " + LastSystemError());
  for (const std::string& address : addresses) {
    if (address.starts_with(kUnixScheme)) {
      MOED_ASSIGN_OR_RETURN(std::unique_ptr<UnixSocket> bound, UnixSocket::Listen(address));
      listener->unix_sockets_.push_back(std::move(bound));
      listener->addresses_.push_back(address);
      continue;
    }
    MOED_ASSIGN_OR_RETURN(TcpSockets bound, ListenOnTcp(address, "--listen"));
    for (FileDescriptor& socket : bound.sockets)
      listener->tcp_sockets_.push_back(std::move(socket));
    listener->addresses_.push_back(bound.address);
  }
  return listener;
}

Listener::~Listener() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Listener::Start(Connections& connections, Adopt adopt_tcp, Adopt adopt_unix) {
  thread_ = std::thread(&Listener::Accept, this, std::ref(connections), std::move(adopt_tcp),
                        std::move(adopt_unix));
}

void Listener::Accept(Connections& connections, const Adopt& adopt_tcp, const Adopt& adopt_unix) {
  std::vector<pollfd> watched;
  watched.reserve(tcp_sockets_.size() + unix_sockets_.size() + 1);
  for (const FileDescriptor& socket : tcp_sockets_) watched.push_back({socket.get(), POLLIN});
  for (const auto& socket : unix_sockets_) watched.push_back({socket->get(), POLLIN});
  watched.push_back({stop_.get(), POLLIN});
  while (watched.back().revents == 0) {
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    for (size_t i = 0; i + 1 < watched.size(); ++i) {
      if (watched[i].revents == 0) continue;
      AcceptOne(watched[i].fd, connections, i < tcp_sockets_.size() ? adopt_tcp : adopt_unix);
    }
  }
}

}  // namespace moed::server
