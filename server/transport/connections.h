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
  // Closes the connection. gRPC does not do that while a write is pending, however long the client
  // leaves the socket full.
  void Cut() const;
  // The bytes received so far. Linux counts them only for TCP, so this is 0 for a Unix socket.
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

  // Adds a new connection. At the limit it closes the one that has been idle for longest, and
  // returns false if every connection has a call.
  bool Admit(int socket);
  // Ends the connection that has been without a call for longest, if there is one.
  void CutIdlest();
  // Finds a socket by gRPC's name for its peer, such as "ipv4:127.0.0.1:40123". For an unknown name
  // it returns a closed socket, never null.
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
