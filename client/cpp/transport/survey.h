#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "moed/client/cpp/transport/layer_map.h"

namespace moed::transport {

// What a client knows of the model on each of its servers. It may be out of date, so every Forward
// is checked against its answer, and a failure has the servers asked again.
class Survey {
 public:
  // `task_pool` is for the servers that a balanced address stands for.
  Survey(std::vector<std::shared_ptr<Server>> listed, TaskPool& task_pool);
  ~Survey() { closing_.request_stop(); }

  // With only one server there is nothing to choose, and so no need to ask before a call.
  bool has_choice() const { return has_names_ || listed_.size() > 1; }

  // These two return as MapLayer does. Find asks the servers only if what is known gives no map.
  absl::StatusOr<SharedMap> Find(int layer, const Terms& terms);
  absl::StatusOr<SharedMap> Refresh(int layer, const Terms& terms);
  // Makes the next Find ask the servers.
  void Doubt();

  // Refuses an answer from another checkpoint than the client's first one came from.
  absl::Status CheckSameCheckpoint(const Server& server, const std::string& fingerprint);

 private:
  struct Entry : Member {
    bool is_known = false;               // its last answer is final, unless it is replaced
    bool is_new = true;                  // it has neither answered nor failed
    std::optional<absl::Time> asked_at;  // while its answer is awaited
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;

  // These need the mutex.
  absl::StatusOr<SharedMap> MapOf(int layer);
  void StartAsking(bool everyone);
  void StartListing();

  // These run on the survey's threads.
  void Ask(Entry& entry);
  void List();

  const std::vector<std::shared_ptr<Server>> listed_;
  TaskPool& task_pool_;
  bool has_names_ = false;
  absl::StatusCode code_if_missing_ = absl::StatusCode::kFailedPrecondition;

  std::mutex mutex_;
  std::condition_variable answered_;
  std::vector<Entries> entries_;  // for each listed address
  std::optional<absl::Time> listing_since_;
  bool surveyed_ = false;
  absl::Time next_update_ = absl::InfinitePast();
  std::map<int, SharedMap> maps_;
  std::string fingerprint_;

  std::stop_source closing_;
  TaskPool threads_{64};  // last, so that they stop first
};

}  // namespace moed::transport
