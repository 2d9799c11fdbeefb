#include "moed/server/transport/metrics_http.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <new>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace moed::server {
namespace {

// Past either of these limits, the oldest connection is dropped. One response may have many
// megabytes.
constexpr size_t kMostVisitors = 64;
constexpr int kMostUnsentPages = 8;
constexpr size_t kMostHttpRequestBytes = 16 << 10;

std::string HttpResponse(const char* status, const std::string& body, bool with_body) {
  return absl::StrCat("HTTP/1.1 ", status,
                      "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
                      "\r\nConnection: close\r\nContent-Length: ",
                      body.size(), "\r\n\r\n", with_body ? body : "");
}

}  // namespace

MetricsHttp::MetricsHttp(TcpSockets listening, std::function<std::string()> make_page)
    : listening_(std::move(listening)),
      make_page_(std::move(make_page)),
      thread_(&MetricsHttp::Serve, this) {}

MetricsHttp::~MetricsHttp() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void MetricsHttp::Serve() {
  while (!stopped_) {
    try {
      AwaitAndAnswer();
    } catch (const std::bad_alloc&) {
      visitors_.clear();
    }
  }
}

void MetricsHttp::AwaitAndAnswer() {
  std::vector<pollfd> watched = {{stop_.get(), POLLIN}};
  for (const Visitor& visitor : visitors_) {
    watched.push_back({visitor.socket.get(), POLLIN});
    if (!visitor.response.empty()) watched.back().events = POLLOUT;
  }
  for (const FileDescriptor& socket : listening_.sockets) watched.push_back({socket.get(), POLLIN});
  if (poll(watched.data(), watched.size(), -1) < 0) return;
  auto event = watched.begin();
  stopped_ = event++->revents != 0;
  int unsent_pages = 0;
  for (auto visitor = visitors_.begin(); visitor != visitors_.end(); ++event) {
    const bool stays = (event->revents == 0 || Advance(*visitor)) &&
                       (visitor->response.empty() || ++unsent_pages <= kMostUnsentPages);
    visitor = stays ? std::next(visitor) : visitors_.erase(visitor);
  }
  for (; event != watched.end(); ++event) {
    if (event->revents != 0) Accept(event->fd);
  }
}

void MetricsHttp::Accept(int socket) {
  FileDescriptor accepted(accept4(socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (accepted) {
    visitors_.push_front({std::move(accepted)});
    if (visitors_.size() > kMostVisitors) visitors_.pop_back();
  } else if (errno == EMFILE && !visitors_.empty()) {
    visitors_.pop_back();
  } else {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));  // until a descriptor is free
  }
}

bool MetricsHttp::Advance(Visitor& visitor) const {
  if (visitor.response.empty()) {
    std::array<char, 4096> block;
    const ssize_t size = recv(visitor.socket.get(), block.data(), block.size(), 0);
    if (size <= 0) return size < 0 && errno == EAGAIN;
    visitor.request.append(block.data(), size);
    if (!absl::StrContains(visitor.request, "\n\r\n") &&
        !absl::StrContains(visitor.request, "\n\n")) {
      return visitor.request.size() < kMostHttpRequestBytes;
    }
    visitor.response = ResponseTo(visitor.request);
  }
  const ssize_t sent = send(visitor.socket.get(), &visitor.response[visitor.sent],
                            visitor.response.size() - visitor.sent, MSG_NOSIGNAL);
  if (sent < 0) return errno == EAGAIN;
  visitor.sent += sent;
  return visitor.sent < visitor.response.size();
}

std::string MetricsHttp::ResponseTo(const std::string& request) const {
  const std::pair<std::string, std::string> line = absl::StrSplit(request, absl::ByAnyChar(" ?"));
  const auto& [method, path] = line;
  const bool with_body = method != "HEAD";
  if (with_body && method != "GET") return HttpResponse("501 Not Implemented", "", with_body);
  if (path != "/metrics" && path != "/metrics/") {
    return HttpResponse("404 Not Found", "See /metrics.\n", with_body);
  }
  return HttpResponse("200 OK", make_page_(), with_body);
}

}  // namespace moed::server
