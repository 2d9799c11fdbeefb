#include "moed/client/cpp/transport/stalled_sockets.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "moed/client/cpp/transport/address.h"

namespace moed::transport {
namespace {

constexpr absl::Duration kWatchTime = absl::Milliseconds(100);

// Empty for anything but a connected socket.
std::string PeerOf(int socket) {
  sockaddr_storage storage{};
  auto* const peer = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (getpeername(socket, peer, &size) != 0) return "";
  if (storage.ss_family != AF_UNIX) return IpAndPort(*peer, size);
  const std::string name(reinterpret_cast<const sockaddr_un*>(peer)->sun_path,
                         size - offsetof(sockaddr_un, sun_path));
  return name.starts_with('\0') ? name : name.substr(0, name.find('\0'));
}

// A Unix socket's peer has the name that the server bound, which need not be how we spell it.
std::vector<std::string> PeersAt(const std::string& address) {
  if (!IsUnixSocket(address)) return Resolve(address);
  const bool is_abstract = address.starts_with("unix-abstract:");
  const std::string path = std::string(is_abstract ? 1 : 0, '\0') +
                           absl::StrReplaceAll(address.substr(address.find(':') + 1),
                                               {{"%25", "%"}, {"%3F", "?"}, {"%23", "#"}});
  sockaddr_un name = {.sun_family = AF_UNIX, .sun_path = {}};
  const socklen_t size =
      offsetof(sockaddr_un, sun_path) + path.copy(name.sun_path, sizeof(name.sun_path));
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  std::vector<std::string> peers = {path};
  if (connect(probe, reinterpret_cast<sockaddr*>(&name), size) == 0) peers.push_back(PeerOf(probe));
  close(probe);
  return peers;
}

// The bytes that wait in a socket, if it can take no more.
std::optional<int> BacklogOfFull(int socket) {
  pollfd writable = {.fd = socket, .events = POLLOUT, .revents = 0};
  if (poll(&writable, 1, 0) != 0) return std::nullopt;
  int bytes = 0;
  ioctl(socket, SIOCOUTQ, &bytes);
  return bytes;
}

}  // namespace

void CutStalledSockets(const std::string& address) {
  const std::vector<std::string> peers = PeersAt(address);
  const auto leads_there = [&](int socket) {
    return std::ranges::count(peers, PeerOf(socket)) > 0;
  };
  std::vector<std::pair<int, std::optional<int>>> watched;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", unreadable)) {
    int number = -1;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &number)) continue;
    if (const auto backlog = leads_there(number) ? BacklogOfFull(number) : std::nullopt) {
      watched.emplace_back(number, backlog);
    }
  }
  absl::SleepFor(kWatchTime);
  for (const auto& [number, backlog] : watched) {
    if (!leads_there(number)) continue;
    // Work on a duplicate, because another thread may close this descriptor and reuse its number.
    const int copy = fcntl(number, F_DUPFD_CLOEXEC, 0);
    if (leads_there(copy) && BacklogOfFull(copy) == backlog) shutdown(copy, SHUT_RDWR);
    close(copy);
  }
}

}  // namespace moed::transport
