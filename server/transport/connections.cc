#include "moed/server/transport/connections.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace moed::server {
namespace {

// Linux's tcp_info has more fields than glibc's, and the two headers cannot be included together.
struct LongerTcpInfo {
  std::array<std::byte, 128> earlier_fields;
  uint64_t bytes_received;
};

ino_t InodeOf(int descriptor) {
  struct stat file = {};
  return fstat(descriptor, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

// The peer's name as gRPC spells it, with an IPv6 address escaped and its scope as a number.
std::string PeerOfSocket(int socket) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (getpeername(socket, address, &size) != 0) return "";
  if (storage.ss_family == AF_UNIX) return absl::StrCat("fd:", socket);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  absl::string_view ip = host.data();
  if (storage.ss_family == AF_INET || absl::ConsumePrefix(&ip, "::ffff:")) {
    return absl::StrCat("ipv4:", ip, ":", port.data());
  }
  const uint32_t scope = reinterpret_cast<const sockaddr_in6&>(storage).sin6_scope_id;
  return absl::StrCat("ipv6:%5B", ip.substr(0, ip.find('%')),
                      scope == 0 ? "" : absl::StrCat("%25", scope), "%5D:", port.data());
}

}  // namespace

ClientSocket::ClientSocket(int socket) : socket_(socket), inode_(InodeOf(socket)) {}

bool ClientSocket::IsOpen() const { return inode_ != 0 && InodeOf(socket_) == inode_; }

void ClientSocket::Cut() const {
  if (IsOpen()) shutdown(socket_, SHUT_RDWR);
}

uint64_t ClientSocket::ReceivedBytes() const {
  LongerTcpInfo info{};
  socklen_t size = sizeof(info);
  if (IsOpen()) getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.bytes_received;
}

bool Connections::Admit(int socket) {
  std::string peer = PeerOfSocket(socket);
  if (peer.empty()) return false;  // it has already left
  const std::lock_guard lock(mutex_);
  if (by_peer_.size() >= limit_) ForgetClosed();
  if (by_peer_.size() >= limit_ && !RemoveIdlest()) return false;
  by_peer_[std::move(peer)] = std::make_shared<ClientSocket>(socket);
  return true;
}

void Connections::CutIdlest() {
  const std::lock_guard lock(mutex_);
  ForgetClosed();
  RemoveIdlest();
}

std::shared_ptr<ClientSocket> Connections::Find(const std::string& peer) const {
  const std::lock_guard lock(mutex_);
  const auto found = by_peer_.find(peer);
  return found != by_peer_.end() ? found->second : std::make_shared<ClientSocket>(-1);
}

void Connections::ForgetClosed() {
  std::erase_if(by_peer_, [](const auto& entry) { return !entry.second->IsOpen(); });
}

bool Connections::RemoveIdlest() {
  const auto idlest = std::ranges::min_element(by_peer_, {}, [](const auto& entry) {
    return std::pair(entry.second->calls > 0, entry.second->last_used.load());
  });
  if (idlest == by_peer_.end() || idlest->second->calls > 0) return false;
  idlest->second->Cut();
  by_peer_.erase(idlest);
  return true;
}

// If this connection has closed and a new one has reused its descriptor, the answer may be wrong.
// That is harmless, because the call that asked has lost its connection.
std::optional<uid_t> UserOfUnixPeer(const std::string& peer) {
  absl::string_view number = peer;
  int connection = -1;
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  if (absl::ConsumePrefix(&number, "fd:") && absl::SimpleAtoi(number, &connection) &&
      getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0) {
    return credentials.uid;
  }
  return std::nullopt;
}

}  // namespace moed::server
