#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "moed/client/cpp/transport/server.h"
#include "moed/client/cpp/transport/survey.h"

namespace moed::transport {

// How to choose the server for a call that names no buffer.
enum class Choice : uint8_t {
  kNextInTurn,
  kHome,  // the same server as the last such call while it serves, so that buffers stay together
};

// Tries the candidates in order, and again those that were interrupted, until one answers or
// another attempt would not be safe.
absl::Status TryEach(const std::vector<Server*>& candidates, const Message& request,
                     const Terms& terms, absl::FunctionRef<absl::Status(Server&)> attempt);
// Waits before another attempt. It is an error if the call's time runs out meanwhile.
absl::Status PauseAfter(const absl::Status& failure, absl::Duration pause, const Terms& terms);

// All that the copies of a client share: which server gets a call, and what follows a failure.
class Servers {
 public:
  static std::shared_ptr<Servers> Make(std::string address, const ClientOptions& options);

  const std::string& address() const { return address_; }
  std::vector<Endpoint*> endpoints() const;
  TaskPool& task_pool() { return task_pool_; }
  Survey& survey() { return *survey_; }
  Terms TermsFor(const CallOptions& options) const;

  // Makes attempts until one is answered, or no server is left, or another would not be safe.
  // A `preferred` server stands in for the home.
  absl::Status Try(const Message& request, Choice choice, const Terms& terms,
                   absl::FunctionRef<absl::Status(Server&)> attempt, Server* preferred = nullptr);
  absl::Status CheckHealth(const Terms& terms);

  void Remember(const std::string& handle, Server& holder);
  void Forget(const std::string& handle);

 private:
  Servers(std::string address, const ClientOptions& options);

  bool HoldsBuffers(const Server& server);
  std::vector<Server*> Candidates(const std::string& handle, Choice choice, Server* first);
  // Turns the UNAVAILABLE of a call into NOT_FOUND where its buffer has gone with the server.
  absl::Status Explain(const Message& request, const absl::Status& failure, const Terms& terms);

  const std::string address_;
  const absl::Duration timeout_;
  std::vector<std::shared_ptr<Server>> servers_;
  std::atomic<size_t> turn_ = 0;
  std::atomic<Server*> home_;
  std::mutex mutex_;
  std::map<std::string, Server*> holders_;
  std::unique_ptr<Survey> survey_;
  TaskPool task_pool_;  // last, so that its calls end before anything that they use
};

}  // namespace moed::transport
