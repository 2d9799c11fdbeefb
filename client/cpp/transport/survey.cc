#include "moed/client/cpp/transport/survey.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace moed::transport {
namespace {

// How long a call waits for a silent server, when the others hold the whole layer.
constexpr absl::Duration kStragglerGrace = absl::Milliseconds(500);
// While calls are made: how often a name is looked up, and a server that failed is asked again.
constexpr absl::Duration kRelistInterval = absl::Seconds(5);
constexpr absl::Duration kReaskInterval = absl::Milliseconds(250);
constexpr auto kSurveyTick = std::chrono::milliseconds(20);

bool HoldTheSame(const v1::Model* a, const v1::Model* b) {
  if (a == nullptr || b == nullptr) return a == b;
  return a->fingerprint() == b->fingerprint() && a->holding() == b->holding() &&
         a->shard() == b->shard() && a->shards() == b->shards() && a->loaded() == b->loaded();
}

}  // namespace

Survey::Survey(std::vector<std::shared_ptr<Server>> listed, TaskPool& task_pool)
    : listed_(std::move(listed)), task_pool_(task_pool), entries_(listed_.size()) {
  for (size_t i = 0; i < listed_.size(); ++i) {
    const Endpoint& endpoint = listed_[i]->endpoint;
    has_names_ |= endpoint.is_balanced();
    // A name gains the addresses of servers as they become ready.
    if (endpoint.address().starts_with("dns:")) code_if_missing_ = absl::StatusCode::kUnavailable;
    if (!endpoint.is_balanced()) entries_[i] = {std::make_shared<Entry>(Entry{{listed_[i]}})};
  }
}

absl::StatusOr<SharedMap> Survey::Find(int layer, const Terms& terms) {
  std::unique_lock lock(mutex_);
  if (surveyed_) {
    if (const absl::Time now = absl::Now(); now >= next_update_) {
      next_update_ = now + kRelistInterval;
      StartListing();
      StartAsking(/*everyone=*/false);
    }
    if (absl::StatusOr<SharedMap> map = MapOf(layer); map.ok()) return map;
  }
  lock.unlock();
  return Refresh(layer, terms);
}

absl::StatusOr<SharedMap> Survey::Refresh(int layer, const Terms& terms) {
  std::unique_lock lock(mutex_);
  StartListing();
  StartAsking(/*everyone=*/true);
  // What other calls ask later is not waited for, or a busy client might never get on.
  const absl::Time start = absl::Now();
  while (true) {
    absl::Time last_asked = absl::InfinitePast();
    std::string silent;
    if (listing_since_.has_value() && *listing_since_ <= start) {
      last_asked = *listing_since_;
      silent = "the name server";
    }
    for (const Entries& entries : entries_) {
      for (const auto& entry : entries) {
        if (!entry->asked_at.has_value() || (*entry->asked_at > start && !entry->is_new)) continue;
        silent = entry->server->endpoint.address();
        last_asked = std::max(last_asked, *entry->asked_at);
      }
    }
    const absl::Time now = absl::Now();
    const absl::Duration grace = std::min(kStragglerGrace, terms.timeout / 2);
    if (silent.empty() || now >= std::min(last_asked + grace, terms.deadline)) {
      absl::StatusOr<SharedMap> map = MapOf(layer);
      if (silent.empty() || (map.ok() && *map != nullptr)) {
        surveyed_ = true;
        return map;
      }
      if (now >= terms.deadline) {
        return absl::DeadlineExceededError(
            absl::StrCat("no answer from ", silent, " within ", absl::FormatDuration(terms.timeout),
                         map.ok() ? "" : "; ", map.status().message()));
      }
    }
    if (terms.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
    answered_.wait_for(lock, kSurveyTick);
  }
}

void Survey::Doubt() {
  const std::lock_guard lock(mutex_);
  surveyed_ = false;
}

absl::Status Survey::CheckSameCheckpoint(const Server& server, const std::string& fingerprint) {
  const std::lock_guard lock(mutex_);
  if (fingerprint_.empty()) fingerprint_ = fingerprint;
  if (fingerprint == fingerprint_) return absl::OkStatus();
  return OtherCheckpoint(server, fingerprint, fingerprint_);
}

absl::StatusOr<SharedMap> Survey::MapOf(int layer) {
  if (const auto known = maps_.find(layer); known != maps_.end()) return known->second;
  std::vector<const Member*> members;
  for (const Entries& entries : entries_) {
    for (const auto& entry : entries) members.push_back(entry.get());
  }
  absl::StatusOr<SharedMap> map = MapLayer(members, layer, fingerprint_, code_if_missing_);
  if (map.ok() && *map != nullptr) maps_[layer] = *map;
  return map;
}

void Survey::StartAsking(bool everyone) {
  const absl::Time now = absl::Now();
  for (const Entries& entries : entries_) {
    for (const auto& entry : entries) {
      if (entry->asked_at.has_value() || (entry->is_known && !everyone)) continue;
      // Its endpoint is already trying to reach it.
      if (entry->server->endpoint.is_down() && !everyone) {
        next_update_ = std::min(next_update_, now + kReaskInterval);
        continue;
      }
      entry->asked_at = now;
      threads_.Post([this, entry] { Ask(*entry); });
    }
  }
}

void Survey::StartListing() {
  if (!has_names_ || listing_since_.has_value()) return;
  listing_since_ = absl::Now();
  threads_.Post([this] { List(); });
}

void Survey::Ask(Entry& entry) {
  Endpoint& endpoint = entry.server->endpoint;
  const Terms terms =
      TermsWithin(std::max(endpoint.options().timeout, absl::Minutes(1)), closing_.get_token());
  v1::GetInfoResponse info;
  absl::Status status = endpoint.Call(v1::GetInfoRequest(), info, terms);
  // The connection may be to a server that has since gone.
  if (WasInterrupted(status)) status = endpoint.Call(v1::GetInfoRequest(), info, terms);
  std::unique_ptr<v1::Model> model;
  if (status.ok() && info.has_model()) model.reset(info.release_model());

  const std::lock_guard lock(mutex_);
  if (!HoldTheSame(entry.model.get(), model.get())) maps_.clear();
  entry.model = std::move(model);
  entry.is_known = status.ok() && (entry.model == nullptr || entry.model->loaded());
  entry.is_new = false;
  entry.failure = std::move(status);
  entry.asked_at.reset();
  if (!entry.is_known) next_update_ = std::min(next_update_, absl::Now() + kReaskInterval);
  answered_.notify_all();
}

// gRPC would send a call to any server of a balanced address, but it has to go to one that holds
// its experts. So each of them becomes a server of its own.
void Survey::List() {
  for (size_t i = 0; i < listed_.size(); ++i) {
    const Endpoint& name = listed_[i]->endpoint;
    if (!name.is_balanced()) continue;
    ClientOptions options = OptionsForMembersOf(name);
    options.always_inline = true;  // an address may be a proxy's, which balances connections
    const std::vector<std::string> addresses = Resolve(name.address());

    Entries entries;  // declared first, so that servers which are dropped end after the lock
    const std::lock_guard lock(mutex_);
    for (const std::string& address : addresses) {
      const auto known = std::ranges::find(entries_[i], address, [](const auto& entry) {
        return entry->server->endpoint.address();
      });
      entries.push_back(known != entries_[i].end()
                            ? *known
                            : std::make_shared<Entry>(Entry{{std::make_shared<Server>(
                                  address, options, /*has_peers=*/true, task_pool_)}}));
    }
    // A failed look-up drops no server. Some names only gRPC can resolve.
    if (entries.empty() && entries_[i].empty()) {
      entries = {std::make_shared<Entry>(Entry{{listed_[i]}})};
    }
    if (entries.empty() || std::ranges::is_permutation(entries, entries_[i])) continue;
    entries_[i].swap(entries);
    maps_.clear();
  }
  const std::lock_guard lock(mutex_);
  StartAsking(/*everyone=*/false);
  listing_since_.reset();
  answered_.notify_all();
}

}  // namespace moed::transport
