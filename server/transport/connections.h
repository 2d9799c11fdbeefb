// The sockets of the connections that gRPC has adopted, for what its API cannot do with them.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "moed/server/runtime/base/job.h"

namespace moed::server {

// Safe from any thread, also after gRPC has closed the socket.
class ClientSocket {
 public:
  explicit ClientSocket(int socket);

  bool IsOpen() const;
  // gRPC itself closes none while a write to it is pending, however long the client leaves it full.
  void Cut() const;
  // Linux counts them for TCP alone. Otherwise this is 0.
  uint64_t ReceivedBytes() const;

  std::atomic<int> calls = 0;         // of moed.v1.Moe, that have been admitted and not ended
  std::atomic<int> public_calls = 0;  // of health and reflection
  std::atomic<Clock::time_point> last_used = Clock::now();

 private:
  const int socket_;
  const ino_t inode_;
};

// Safe from any thread.
class Connections {
 public:
  explicit Connections(int limit) : limit_(limit) {}

  // At the limit, it replaces the idlest. False if each of them has a call.
  bool Admit(int socket);
  // Ends the connection that has been without a call for longest, if there is one.
  void CutIdlest();
  // By gRPC's name for it, such as "ipv4:127.0.0.1:40123". Never null: an unknown one is closed.
  std::shared_ptr<ClientSocket> Find(const std::string& peer) const;

 private:
  // These two need the mutex.
  void ForgetClosed();
  bool RemoveIdlest();

  const size_t limit_;
  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<ClientSocket>> by_peer_;
};

// The user at the other end of a Unix socket, from gRPC's name for that peer.
std::optional<uid_t> UserOfUnixPeer(const std::string& peer);

}  // namespace moed::server
