#pragma once

#include <sys/eventfd.h>

#include <functional>
#include <list>
#include <string>
#include <thread>

#include "moed/server/transport/sockets.h"

namespace moed::server {

// Answers GET /metrics, from one thread that never waits for a client. prometheus-cpp's own server
// gives each connection one of a few threads, and Debian builds it without IPv6.
class MetricsHttp {
 public:
  MetricsHttp(TcpSockets listening, std::function<std::string()> make_page);
  ~MetricsHttp();

  const std::string& address() const { return listening_.address; }

 private:
  struct Visitor {
    FileDescriptor socket;
    std::string request;
    std::string response;  // empty until the request is complete
    size_t sent = 0;
  };

  void Serve();
  void AwaitAndAnswer();
  void Accept(int socket);
  // False when the visit is over.
  bool Advance(Visitor& visitor) const;
  std::string ResponseTo(const std::string& request) const;

  const TcpSockets listening_;
  const std::function<std::string()> make_page_;
  const FileDescriptor stop_{eventfd(0, EFD_CLOEXEC)};
  bool stopped_ = false;
  std::list<Visitor> visitors_;  // the newest first
  std::thread thread_;
};

}  // namespace moed::server
