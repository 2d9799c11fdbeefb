#pragma once

#include <grpc/grpc.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "moed/server/transport/spinning.h"

namespace moed::server {

// The threads that poll a completion queue, which is what reads the server's sockets. The thread
// that gets an event makes sure that another is polling, and then handles the event itself.
class Pollers {
 public:
  // What a thread has just done.
  enum class Last : uint8_t { kNothing, kSmallRequest, kLargeRequest };
  // `may_block` is false when there is no other thread to poll meanwhile.
  using Handler = std::function<Last(const grpc_event& event, bool may_block)>;

  Pollers(grpc_completion_queue* queue, size_t max_threads, Spinning& spinning, Handler handler);
  // False if the system has no thread to give.
  bool Start();
  // Shuts the queue down, and waits until its last event has been handled.
  ~Pollers();

 private:
  static constexpr int kCrowd = 8;

  using Threads = std::list<std::thread>;

  struct Sleeper {
    std::condition_variable woken;
    bool needed = false;
  };

  void Work(Threads::iterator self);
  grpc_event Poll(Last last);
  bool SpinningPays(Last last, Clock::time_point since) const;
  // Whether many threads are in the handler, so that throughput matters more than latency.
  bool crowded() const { return handling_ >= kCrowd; }
  int WantedPollers() const;
  void Recruit();
  Last Handle(const grpc_event& event);
  bool SleepWhileOthersPoll();  // false when the thread has not been needed for long
  // These two need the mutex.
  bool AddPoller();
  bool StartThread();

  grpc_completion_queue* const queue_;
  const size_t max_threads_;
  Spinning& spinning_;
  const Handler handler_;

  std::mutex mutex_;
  std::atomic<int> polling_ = 0;  // changed under the mutex
  std::atomic<Clock::time_point> last_handled_ = Clock::time_point::min();
  std::atomic<int> handling_ = 0;
  std::list<Sleeper*> sleepers_;  // the last is woken first, since its caches are warm
  Threads threads_;
  std::thread last_ended_;
  std::condition_variable thread_ended_;
  bool stopping_ = false;
};

}  // namespace moed::server
