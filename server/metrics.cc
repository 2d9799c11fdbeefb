#include "moed/server/metrics.h"

#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/rpc/info_requests.h"
#include "moed/server/runtime/layers/served_model.h"
#include "moed/server/runtime/runtime.h"
#include "moed/server/transport/metrics_http.h"
#include "moed/server/version.h"

namespace moed::server {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;

constexpr int kStatusCodes = static_cast<int>(absl::StatusCode::kUnauthenticated) + 1;
// Clients choose how many load counters there are, so the size of a scrape needs a cap.
constexpr size_t kMaxLoadSeries = 1 << 17;

// Builds the answer to one request for the metrics.
class Scrape {
 public:
  using Labels = std::vector<ClientMetric::Label>;

  void Begin(MetricType type, const char* name, const char* help) {
    families_.push_back({name, help, type});
  }

  // These two add to the family that was begun last.
  void Add(auto value, Labels labels = {}) {
    ClientMetric& metric = families_.back().metric.emplace_back();
    metric.label = std::move(labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }
  void AddHistogram(const prometheus::Histogram& histogram, Labels labels) {
    ClientMetric metric = histogram.Collect();
    metric.label = std::move(labels);
    if (metric.histogram.sample_count > 0) families_.back().metric.push_back(std::move(metric));
  }

  void Gauge(const char* name, const char* help, auto value) {
    Begin(MetricType::Gauge, name, help);
    Add(value);
  }
  void Counter(const char* name, const char* help, auto value) {
    Begin(MetricType::Counter, name, help);
    Add(value);
  }

  std::vector<MetricFamily> Take() && { return std::move(families_); }

 private:
  std::vector<MetricFamily> families_;
};

struct SecondsHistogram : prometheus::Histogram {
  SecondsHistogram()
      : Histogram({2e-6, 5e-6, 1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02,
                   0.05, 0.1, 0.5, 2, 10}) {}

  // A stage that the call did not reach has no time.
  void Add(Clock::duration time) {
    if (time.count() > 0) Observe(std::chrono::duration<double>(time).count());
  }
};

struct MethodMetrics {
  std::string name;
  std::array<std::atomic<uint64_t>, kStatusCodes> calls{};
  SecondsHistogram total;
  std::array<SecondsHistogram, kStageNames.size()> stages;
};

void AddPools(const RuntimeUse& use, Scrape& scrape) {
  const auto add = [&](MetricType type, const char* name, const char* help, auto member) {
    scrape.Begin(type, name, help);
    scrape.Add(use.device_pool.*member, {{"pool", "device"}});
    scrape.Add(use.pinned_pool.*member, {{"pool", "pinned"}});
  };
  add(MetricType::Gauge, "moed_pool_reserved_bytes", "Memory that a pool holds.",
      &PoolUse::reserved_bytes);
  add(MetricType::Gauge, "moed_pool_used_bytes", "The part that lanes and calls hold.",
      &PoolUse::used_bytes);
  add(MetricType::Counter, "moed_pool_allocations_total", "Times that a pool took memory.",
      &PoolUse::allocations);
  scrape.Gauge("moed_host_bytes", "What counts against max_host_bytes.", use.host_bytes);
}

void AddGraphs(const GraphUse& graphs, Scrape& scrape) {
  scrape.Begin(MetricType::Counter, "moed_launches_total", "Ops that reached the device.");
  scrape.Add(graphs.eager_runs, {{"mode", "eager"}});
  scrape.Add(graphs.captures, {{"mode", "capture"}});
  scrape.Add(graphs.replays, {{"mode", "replay"}});
  scrape.Counter("moed_failed_captures_total", "Captures that failed.", graphs.failed_captures);
  scrape.Gauge("moed_graphs", "Graphs that are cached.", graphs.cached);
}

void AddBuffers(const BufferUse& use, Scrape& scrape) {
  scrape.Gauge("moed_buffers", "Handles from CreateBuffer and ExportBuffer.", use.buffers);
  scrape.Gauge("moed_buffer_bytes", "Memory of the buffers.", use.buffer_bytes);
  scrape.Gauge("moed_regions", "Handles from ImportBuffer.", use.regions);
  scrape.Gauge("moed_region_bytes", "Memory of the regions.", use.region_bytes);
  scrape.Counter("moed_expired_handles_total", "Handles whose lease ran out.", use.expired_handles);
}

void AddLimits(const Limits& limits, Scrape& scrape) {
  using google::protobuf::FieldDescriptor;
  scrape.Begin(MetricType::Gauge, "moed_limit", "A limit, named as in GetInfo.");
  const v1::Limits message = LimitsMessage(limits);
  const auto& reflection = *v1::Limits::GetReflection();
  for (int i = 0; i < v1::Limits::descriptor()->field_count(); ++i) {
    const FieldDescriptor* field = v1::Limits::descriptor()->field(i);
    scrape.Add(field->type() == FieldDescriptor::TYPE_UINT64 ? reflection.GetUInt64(message, field)
                                                             : reflection.GetInt32(message, field),
               {{"name", std::string(field->name())}});
  }
}

void AddLoad(LoadCounters& load, Scrape& scrape) {
  scrape.Begin(MetricType::Counter, "moed_expert_load_total", "Choices of an expert.");
  absl::StatusOr<std::vector<LoadCounter>> counters =
      load.Read("", LoadCounters::AfterReading::kKeep);
  if (!counters.ok()) return;
  std::ranges::stable_partition(*counters, &LoadCounter::is_layers);  // so that the cap spares them
  size_t series = 0;
  for (const LoadCounter& counter : *counters) {
    if ((series += counter.totals.size()) > kMaxLoadSeries) return;
    for (size_t expert = 0; expert < counter.totals.size(); ++expert) {
      if (counter.is_layers() && !counter.held[expert]) continue;
      scrape.Add(counter.totals[expert],
                 {{"counter", counter.name}, {"expert", absl::StrCat(expert)}});
    }
  }
}

void AddModel(const ServedModel& model, const MergeUse& merging, Scrape& scrape) {
  scrape.Begin(MetricType::Gauge, "moed_model_info", "Always 1.");
  scrape.Add(1, {{"type", model.checkpoint().model_type()},
                 {"fingerprint", model.fingerprint()},
                 {"shard", absl::StrCat(model.shard().index, "/", model.shard().count)}});
  scrape.Gauge("moed_weight_bytes", "Memory of the layers' weights.", model.residents().bytes);
  scrape.Gauge("moed_loaded_weight_bytes", "The part that has been read.", model.loaded_bytes());
  scrape.Counter("moed_batches_total", "Times that the device ran a layer.", merging.batches);
  scrape.Counter("moed_batched_calls_total", "The Forward calls in them.", merging.calls);
  scrape.Begin(MetricType::Counter, "moed_forward_tokens_total", "Tokens that a layer answered.");
  for (const ServedModel::Layer& layer : model.layers()) {
    scrape.Add(layer.tokens.load(), {{"layer", absl::StrCat(layer.stored.index)}});
  }
}

class Collector {
 public:
  Collector(Runtime& runtime, const ServedModel* model, const Handlers& handlers)
      : runtime_(runtime), model_(model) {
    for (const Handlers::Method& method : handlers.methods()) {
      methods_.emplace_back().name = method.name;
    }
  }

  void Record(const Answer& answer, size_t received_bytes, size_t sent_bytes) {
    MethodMetrics& method = methods_[answer.method];
    ++method.calls.at(static_cast<size_t>(answer.status.code()));
    method.total.Add(answer.clock.total());
    for (size_t stage = 0; answer.status.ok() && stage < kStageNames.size(); ++stage) {
      method.stages[stage].Add(answer.clock[static_cast<Stage>(stage)]);
    }
    received_bytes_ += received_bytes;
    sent_bytes_ += sent_bytes;
  }

  std::vector<MetricFamily> Collect() const {
    const RuntimeUse use = runtime_.use();
    Scrape scrape;
    scrape.Begin(MetricType::Gauge, "moed_info", "Always 1.");
    scrape.Add(
        1,
        {{"version", kVersion}, {"device", runtime_.device().name}, {"server_id", runtime_.id()}});
    AddCalls(scrape);
    AddTimes(scrape);
    scrape.Gauge("moed_running_calls", "Calls that hold a lane.", use.calls.running);
    scrape.Gauge("moed_queued_calls", "Calls that wait for a lane or a batch.", use.calls.queued);
    scrape.Gauge("moed_open_exchanges", "Exchanges that are open.", use.open_exchanges);
    AddPools(use, scrape);
    AddGraphs(use.graphs, scrape);
    AddBuffers(use.buffers, scrape);
    AddLimits(runtime_.limits(), scrape);
    if (model_ != nullptr) AddModel(*model_, use.merging, scrape);
    AddLoad(runtime_.load_counters(), scrape);
    return std::move(scrape).Take();
  }

 private:
  void AddCalls(Scrape& scrape) const {
    scrape.Begin(MetricType::Counter, "moed_calls_total", "Calls, and messages on exchanges.");
    for (const MethodMetrics& method : methods_) {
      for (int code = 0; code < kStatusCodes; ++code) {
        const uint64_t calls = method.calls[code];
        if (calls == 0 && code != 0) continue;
        scrape.Add(calls,
                   {{"method", method.name},
                    {"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
      }
    }
    scrape.Counter("moed_received_bytes_total", "Bytes of requests.", received_bytes_.load());
    scrape.Counter("moed_sent_bytes_total", "Bytes of responses.", sent_bytes_.load());
  }

  void AddTimes(Scrape& scrape) const {
    scrape.Begin(MetricType::Histogram, "moed_call_seconds", "From request to response.");
    for (const MethodMetrics& method : methods_) {
      scrape.AddHistogram(method.total, {{"method", method.name}});
    }
    scrape.Begin(MetricType::Histogram, "moed_stage_seconds", "The stages of successful calls.");
    for (const MethodMetrics& method : methods_) {
      for (size_t stage = 0; stage < kStageNames.size(); ++stage) {
        scrape.AddHistogram(method.stages[stage],
                            {{"method", method.name}, {"stage", std::string(kStageNames[stage])}});
      }
    }
  }

  Runtime& runtime_;
  const ServedModel* const model_;
  std::deque<MethodMetrics> methods_;
  std::atomic<uint64_t> received_bytes_ = 0;
  std::atomic<uint64_t> sent_bytes_ = 0;
};

class ExposedMetrics final : public Metrics {
 public:
  ExposedMetrics(TcpSockets listening, Runtime& runtime, const ServedModel* model,
                 const Handlers& handlers)
      : collector_(runtime, model, handlers), http_(std::move(listening), [this] {
          return prometheus::TextSerializer().Serialize(collector_.Collect());
        }) {}

  std::string address() const override { return http_.address(); }
  void Record(const Answer& answer, size_t received_bytes, size_t sent_bytes) override {
    collector_.Record(answer, received_bytes, sent_bytes);
  }

 private:
  Collector collector_;
  MetricsHttp http_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Metrics>> Metrics::Start(const std::string& address,
                                                        Runtime& runtime, const ServedModel* model,
                                                        const Handlers& handlers) {
  MOED_ASSIGN_OR_RETURN(TcpSockets listening, ListenOnTcp(address, "--metrics-listen"));
  return std::make_unique<ExposedMetrics>(std::move(listening), runtime, model, handlers);
}

}  // namespace moed::server
