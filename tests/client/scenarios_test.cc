// Runs scenarios.json, the one table of cases for this client and Python's.
//
// A case starts its servers, makes a client, and takes its steps. A step that calls is made `times`
// times, and `fails` counts the codes other than OK that it must end with. With `only`, the call is
// another client's, to that one server. The address 0.0.0.0 stands for another host: it is not
// loopback by its text, though it leads to the test's own server.
//
// With a `model`, each server also gets its flags in `each`. A Forward's answer must be close to
// that of a whole server, and have the same bits as the case's first answer to that request, unless
// it starts `anew`.

#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <list>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/read_file.h"
#include "moed/tests/client/pools.h"
#include "moed/tests/client/requests.h"
#include "moed/v1/buffers.pb.h"
#include "nlohmann/json.hpp"

namespace moed::client_tests {
namespace {

using nlohmann::json;
using testing::ElementsAre;

const json& Table() {
  static const json table = json::parse(std::ifstream(SourcePath("tests/client/scenarios.json")));
  return table;
}

std::vector<std::string> CaseNames() {
  std::vector<std::string> names;
  for (const auto& item : Table().items()) names.push_back(item.key());
  return names;
}

v1::RouteRequest TopTwo() {
  auto request = WithOptions<v1::RouteRequest>(R"({"router": {"top_k": 2}})");
  *request.mutable_logits() = F32Tensor({1, 4}, {0, 3, 1, 2});
  return request;
}

v1::ForwardRequest ForwardRequestOf(const json& step, v1::ForwardRequest request, int first_token,
                                    int tokens) {
  request.set_layer(step.value("layer", 1));
  request.set_routed_only(step.value("routed_only", false));
  v1::Tensor& x = *request.mutable_x();
  const size_t row_bytes = x.data().size() / x.shape(0);
  x = RawTensor(x.dtype(), {tokens, x.shape(1)},
                x.data().substr(first_token * row_bytes, tokens * row_bytes));
  if (!step.contains("ids")) return request;
  std::vector<int32_t> ids;
  for (int token = first_token; token < first_token + tokens; ++token) {
    for (const int id : step.at("ids").at(token)) ids.push_back(id);
  }
  const std::array shape = {tokens, static_cast<int>(ids.size()) / tokens};
  *request.mutable_ids() = I32Tensor(shape, ids);
  *request.mutable_weights() = F32Tensor(shape, std::vector<float>(ids.size(), 0.5));
  return request;
}

// Copies the model with its shapes and config, but with the last bit of each BF16 weight flipped.
std::string FineTune(const std::string& model, const Scratch& scratch) {
  std::string bytes = Value(ReadFile(CaseFile(model, "model/model.safetensors")));
  uint64_t header = 0;
  std::memcpy(&header, bytes.data(), sizeof(header));
  for (size_t i = sizeof(header) + header; i < bytes.size(); i += 2) bytes[i] ^= 1;
  std::filesystem::create_directory(scratch.Path("tuned"));
  scratch.Write("tuned/model.safetensors", bytes);
  scratch.Write("tuned/config.json", Value(ReadFile(CaseFile(model, "model/config.json"))));
  return scratch.Path("tuned");
}

class Scenario : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const json& scenario = Table().at(GetParam());
    std::vector<std::string> flags = {kNoDrain, "--log-level=debug"};
    for (const std::string flag : scenario.value("flags", json::array())) flags.push_back(flag);
    // Inline, so that uploads fill the socket.
    ClientOptions options = {.always_inline = true, .insecure = scenario.value("insecure", false)};
    options.connect_timeout = absl::Seconds(scenario.value("connect_timeout", 3.0));
    if (scenario.value("token", false)) {
      options.token_file = scratch_.Write("token", "secret");
      flags.push_back("--token-file=" + options.token_file);
    }
    names_ = {{"{nowhere}", "unix:" + scratch_.Path("nowhere")},
              {"{placement}", SourcePath("tests/cases/placements/granite-v1.json")}};
    model_ = scenario.value("model", "");
    if (!model_.empty()) whole_ = ServeModel(model_, scratch_.Path("whole"));
    for (int i = 0; i < scenario.at("servers"); ++i) {
      const std::string path = scratch_.Path(absl::StrCat(i));
      servers_.push_back(model_.empty()
                             ? Value(ServerProcess::Start(path, flags))
                             : ServeModel(model_, path, Expand(scenario.at("each").at(i))));
      ASSERT_NE(servers_.back(), nullptr);
      const std::string& tcp = servers_.back()->tcp_address();
      names_[absl::StrCat("{path", i, "}")] = path;
      names_[absl::StrCat("{unix", i, "}")] = "unix:" + path;
      names_[absl::StrCat("{tcp", i, "}")] = tcp;
      names_[absl::StrCat("{port", i, "}")] = tcp.substr(tcp.find(':') + 1);
    }
    client_ = std::make_unique<Client>(
        absl::StrReplaceAll(scenario.at("address").get<std::string>(), names_), options);
    stream_ = std::make_unique<Stream>(*client_);
  }

  void TearDown() override {
    for (const auto& server : servers_) server->Signal(SIGCONT);
  }

  void Take(const json& step) {
    std::map<std::string, int> failures;
    for (int i = 0; i < step.value("times", 1); ++i) {
      const absl::Status status = Do(step);
      if (status.ok()) continue;
      ++failures[absl::StatusCodeToString(status.code())];
      EXPECT_THAT(std::string(status.message()),
                  testing::HasSubstr(absl::StrReplaceAll(step.value("words", ""), names_)));
    }
    const json fails = step.value("fails", json::object());
    EXPECT_TRUE(fails == "any" ? !failures.empty() : fails == json(failures)) << json(failures);
  }

 private:
  Client Direct(int server) const {
    return Client(servers_.at(server)->unix_address(), {.always_inline = true});
  }

  std::vector<std::string> Expand(std::vector<std::string> flags) const {
    for (std::string& flag : flags) absl::StrReplaceAll(names_, &flag);
    return flags;
  }

  int ServerOf(const json& step) const {
    if (step.at("server") != "counting") return step.at("server");
    const auto has_calls = [](const v1::LoadCounter& counter) { return counter.calls() > 0; };
    return std::ranges::any_of(Value(Direct(0).GetLoad()).counters(), has_calls) ? 0 : 1;
  }

  static CallOptions OptionsOf(const json& step) {
    return {.timeout = absl::Seconds(step.value("timeout", 30.0))};
  }

  absl::Status Call(const json& step, const google::protobuf::Message& request,
                    google::protobuf::Message& response) {
    if (step.value("stream", false)) return stream_->Call(request, response, OptionsOf(step));
    return (step.contains("only") ? Direct(step.at("only")) : *client_)
        .Call(request, response, OptionsOf(step));
  }

  absl::Status Do(const json& step) {
    const std::string verb = step.at("do");
    if (verb == "route") return Route(step);
    if (verb == "forward") return Forward(step);
    if (verb == "ran") return Ran(step);
    if (verb == "upload") {
      v1::SortChunksRequest request = Swap(std::string(32 << 20, 'x'));
      request.add_want("slot_rows");
      v1::SortChunksResponse response;
      return Call(step, request, response);
    }
    if (verb == "plan") return Plan(step);
    if (verb == "weigh") return Weigh();
    if (verb == "load") return Load(step);
    if (verb == "buffer") return CreateBuffer(step);
    if (verb == "shared") return CreateShared(step);
    if (verb == "use_buffers") {
      v1::RouteRequest request = TopTwo();
      *request.mutable_logits() = buffers_.front().Tensor(v1::DTYPE_F32, {1, 4});
      (*request.mutable_into())["ids"] = buffers_.back().Slice(256);
      return client_->Route(request).status();
    }
    return DoAtServer(verb, ServerOf(step), step);
  }

  absl::Status DoAtServer(const std::string& verb, int index, const json& step) {
    ServerProcess& server = *servers_.at(index);
    const Client direct = Direct(index);
    const auto info = [&] { return Value(direct.GetInfo()); };
    if (verb == "freeze") {
      server.Pause();
    } else if (verb == "thaw") {
      server.Resume();
    } else if (verb == "kill") {
      server.Stop(SIGKILL);
    } else if (verb == "restart") {
      server.Stop(SIGKILL);
      std::vector<std::string> flags = Expand(step.at("flags"));
      if (step.value("tuned", false)) flags.push_back("--model=" + FineTune(model_, scratch_));
      servers_[index] = ServeModel(model_, scratch_.Path(absl::StrCat(index)), flags);
    } else if (verb == "map") {
      return client_->MapBuffer(Value(direct.CreateBuffer(4096)).handle()).status();
    } else if (verb == "reach") {
      v1::RouteRequest request = TopTwo();
      request.set_load_counter("reached");
      EXPECT_TRUE(Eventually([&] {
        return client_->Route(request).ok() && !Value(direct.GetLoad()).counters().empty();
      }));
    } else if (verb == "called") {
      EXPECT_TRUE(Eventually(
          [&] { return absl::StrContains(server.err(), step.at("method").get<std::string>()); }));
    } else if (verb == "holds") {
      EXPECT_TRUE(Eventually([&] { return info().buffers().buffers() == step.at("buffers"); }));
    } else if (verb == "outlive") {  // waits until a handle that nobody renews has expired
      v1::CreateBufferRequest request;
      request.set_size(1);
      request.set_lease_seconds(step.at("lease"));
      v1::CreateBufferResponse response;
      EXPECT_EQ(direct.Call(request, response), absl::OkStatus());
      EXPECT_TRUE(Eventually([&] { return info().buffers().expired_handles() > 0; }));
    } else {
      ADD_FAILURE() << "unknown step";
    }
    return absl::OkStatus();
  }

  absl::Status Route(const json& step) {
    v1::RouteRequest request = TopTwo();
    request.set_load_counter(step.value("counter", ""));
    v1::RouteResponse response;
    absl::Status status = Call(step, request, response);
    if (status.ok()) {
      EXPECT_THAT(Value(ToInts(response.ids())), ElementsAre(1, 3));
    }
    return status;
  }

  absl::Status Forward(const json& step) {
    const v1::ForwardRequest all = CaseRequest(model_);
    const int tokens = step.contains("ids") ? static_cast<int>(step.at("ids").size())
                                            : step.value("tokens", all.x().shape(0));
    const int batch = step.value("one_by_one", false) ? 1 : tokens;
    v1::Tensor joined = EmptyTensor(all.x().dtype(), {tokens, all.x().shape(1)});
    for (int first = 0; first < std::max(tokens, 1); first += std::max(batch, 1)) {
      v1::ForwardRequest request = ForwardRequestOf(step, all, first, batch);
      if (step.value("into", false)) (*request.mutable_into())["x"] = buffers_.back().Slice();
      v1::ForwardResponse response;
      MOED_RETURN_IF_ERROR(Call(step, request, response));
      EXPECT_EQ(response.x().dtype(), request.x().dtype());
      EXPECT_THAT(response.x().shape(), ElementsAre(batch, all.x().shape(1)));
      EXPECT_FALSE(response.partial());
      joined.mutable_data()->append(response.x().data());
    }
    const v1::ForwardRequest request = ForwardRequestOf(step, all, 0, tokens);
    const v1::Tensor want = Value(Client(whole_->unix_address()).Forward(request)).x();
    EXPECT_LT(RelativeError(Value(ToFloats(joined)), Value(ToFloats(want))), 1e-2);
    if (step.value("anew", false)) answers_.clear();
    EXPECT_TRUE(answers_.emplace(request.SerializeAsString(), joined.data()).first->second ==
                joined.data());
    return absl::OkStatus();
  }

  absl::Status Ran(const json& step) {
    v1::GetLoadRequest request;
    request.set_name("layer/1");
    const Client client = step.contains("server") ? Direct(step.at("server")) : *client_;
    MOED_ASSIGN_OR_RETURN(const v1::GetLoadResponse load, client.GetLoad(request));
    EXPECT_EQ(json(load.counters(0).counts()), step.at("counts"));
    return absl::OkStatus();
  }

  absl::Status Plan(const json& step) {
    auto request = WithOptions<v1::PlanRequest>(R"({"layout": {"num_experts": 3}})");
    *request.mutable_ids() = step.at("bits") == 8
                                 ? RawTensor(v1::DTYPE_I8, {1, 3}, "\2\xFF\1")
                                 : RawTensor(v1::DTYPE_I16, {1, 3}, {"\2\0\xFF\xFF\1\0", 6});
    v1::PlanResponse response;
    absl::Status status = Call(step, request, response);
    EXPECT_THAT(Value(ToInts(response.slot_rows())), ElementsAre(1, -1, 0));
    return status;
  }

  absl::Status Weigh() {
    auto request = WithOptions<v1::DispatchRequest>(
        R"({"router": {"top_k": 1, "score": "sigmoid"}, "weigh_input": true})");
    *request.mutable_logits() = F32Tensor({1, 2}, {0, -1});
    *request.mutable_x() = F32Tensor({1, 1}, {8});
    const v1::DispatchResponse rows = Value(client_->Dispatch(request));
    EXPECT_THAT(Value(ToFloats(rows.y())), ElementsAre(testing::FloatNear(4, 1e-4)));
    EXPECT_FALSE(rows.has_weights() || rows.has_row_weights());
    request.add_want("weights");
    EXPECT_TRUE(Value(client_->Dispatch(request)).has_weights());
    return absl::OkStatus();
  }

  absl::Status Load(const json& step) {
    v1::GetLoadRequest request;
    request.set_name(step.value("counter", ""));
    request.set_reset(step.value("reset", false));
    const absl::StatusOr<v1::GetLoadResponse> load = client_->GetLoad(request, OptionsOf(step));
    if (!load.ok()) return load.status();
    EXPECT_EQ(load->counters_size(), 1);
    for (const v1::LoadCounter& counter : load->counters()) {
      EXPECT_EQ(json(counter.counts()), step.value("counts", json()));
      EXPECT_EQ(counter.calls(), counter.counts(1));
    }
    return absl::OkStatus();
  }

  absl::Status CreateBuffer(const json& step) {
    absl::StatusOr<Buffer> buffer = client_->CreateBuffer(
        4096, {.lease = absl::Seconds(step.value("lease", 600.0)), .call = OptionsOf(step)});
    if (!buffer.ok()) return buffer.status();
    buffers_.push_back(*std::move(buffer));
    return absl::OkStatus();
  }

  absl::Status CreateShared(const json& step) {
    const std::string orphan = absl::StrCat("/dev/shm/moed-shared-test-", getpid());
    if (step.value("orphan", false)) std::ofstream(orphan) << "left";
    absl::Status status =
        client_->CreateSharedBuffer(step.at("size"), {.call = OptionsOf(step)}).status();
    EXPECT_FALSE(std::filesystem::remove(orphan));
    return status;
  }

  Scratch scratch_;
  std::vector<std::unique_ptr<ServerProcess>> servers_;
  std::map<std::string, std::string> names_;
  std::string model_;
  std::unique_ptr<ServerProcess> whole_;
  std::map<std::string, std::string> answers_;  // the first to each request
  std::unique_ptr<Client> client_;
  std::unique_ptr<Stream> stream_;
  std::list<Buffer> buffers_;
};

TEST_P(Scenario, EndsAsTheTableSays) {
  for (const json& step : Table().at(GetParam()).at("steps")) {
    SCOPED_TRACE(step.dump());
    Take(step);
    if (HasFailure()) return;
  }
}

INSTANTIATE_TEST_SUITE_P(Table, Scenario, testing::ValuesIn(CaseNames()),
                         [](const auto& name) { return name.param; });

}  // namespace
}  // namespace moed::client_tests
