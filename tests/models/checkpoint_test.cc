#include "moed/models/checkpoint.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <set>

#include "absl/strings/str_replace.h"
#include "moed/models/model_options.h"
#include "moed/tests/models/draft.h"

namespace moed::model_tests {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

// Copies the tensors whose names start with `from`.
void CopyTensors(Draft& draft, const std::string& from, const std::string& to) {
  for (const auto& [name, tensor] : DraftTensors(draft.tensors)) {
    if (name.starts_with(from)) draft.tensors[to + name.substr(from.size())] = tensor;
  }
}

std::string FingerprintIn(const Folder& folder) {
  return Value(Value(Checkpoint::Open(folder.Path(""))).Fingerprint());
}

absl::Status Discard(size_t /*position*/, size_t /*offset*/, std::span<const std::byte> /*bytes*/) {
  return absl::OkStatus();
}

TEST(Checkpoint, DescribesALayer) {
  const Checkpoint checkpoint = Value(Checkpoint::Open(CaseModel("deepseek-v3-fp8")));
  EXPECT_EQ(checkpoint.model_type(), "deepseek_v3");
  EXPECT_THAT(checkpoint.moe_layers(), ElementsAre(1));
  const CheckpointLayer layer = Value(checkpoint.Layer(1));
  EXPECT_EQ(layer.index, 1);
  EXPECT_EQ(layer.prefix, "model.layers.1.mlp");
  EXPECT_EQ(layer.format, "fp8");
  EXPECT_EQ(layer.needs_choices, "");
  EXPECT_EQ(layer.num_experts, 8);
  EXPECT_EQ(layer.shared_inner_size, 256);
  EXPECT_EQ(layer.options.router, Value(LoadModelConfig(checkpoint.folder())).router);
  LayerWeights::Visit(layer.offsets, [&](std::string_view name, const Tensor& tensor, Role) {
    const auto offset = reinterpret_cast<size_t>(tensor.data);
    EXPECT_EQ(offset % CheckpointLayer::kAlignment, 0) << name;
    EXPECT_LE(offset + tensor.bytes(), layer.bytes) << name;
  });
}

TEST(Checkpoint, SkipsLayersForMultiTokenPredictionAndOtherModalities) {
  Draft draft = Draft::OfCase("deepseek-v3-fp8");
  for (const std::string other :
       {"model.layers.2.", "mtp.layers.0.", "model.mtp.layers.0.", "talker.model.layers.0."}) {
    CopyTensors(draft, "model.layers.1.", other);
  }
  CopyTensors(draft, "model.layers.0.", "model.visual.layers.5.");
  EXPECT_THAT(Value(draft.Open()).moe_layers(), ElementsAre(1));
  EXPECT_TRUE(IsInvalid(draft.Check(2), "layer 2 is out of range"));
  CopyTensors(draft, "model.layers.1.", "draft.layers.1.");
  EXPECT_TRUE(IsInvalid(draft.Check(), "under both draft.layers.N and model.layers.N"));
}

TEST(Checkpoint, FindsTheLanguageModelInAWrapper) {
  Draft draft = Draft::OfCase("mixtral");
  const LoadedLayer plain(Value(draft.Open()), 1);
  draft.config = {{"model_type", "llava"}, {"text_config", draft.config}};
  CopyTensors(draft, "model.layers.", "model.language_model.layers.");
  std::erase_if(draft.tensors,
                [](const auto& named) { return named.first.starts_with("model.layers."); });
  const LoadedLayer wrapped(Value(draft.Open()), 1);
  EXPECT_EQ(wrapped.layer.prefix, "model.language_model.layers.1.block_sparse_moe");
  EXPECT_TRUE(wrapped.block == plain.block);
}

TEST(Checkpoint, IgnoresWhatAnEarlierSaveLeft) {
  const Draft fresh = Draft::OfCase("mixtral");
  const Draft stale = Draft::OfCase("granite");
  const std::string want = Value(Value(fresh.Open()).Fingerprint());
  const Folder sharded;
  stale.Save(sharded);
  fresh.Save(sharded, 2);
  sharded.Write("consolidated.safetensors", "not even safetensors");
  EXPECT_EQ(FingerprintIn(sharded), want);

  const Folder single;
  stale.Save(single, 1);
  fs::remove(single.Path("0"));
  fresh.Save(single);
  EXPECT_EQ(FingerprintIn(single), want);
}

// Restores the environment when it goes.
class Variables {
 public:
  void Set(const char* name, const std::string& value) {
    if (const char* old = std::getenv(name)) before_.emplace(name, old);
    before_.emplace(name, "");
    setenv(name, value.c_str(), 1);
  }
  ~Variables() {
    for (const auto& [name, value] : before_) {
      value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
    }
  }

 private:
  std::map<std::string, std::string> before_;
};

TEST(Checkpoint, FindsAHubNameInTheCache) {
  const Folder home;
  const std::string repository = ".cache/huggingface/hub/models--lab--tiny-1.5";
  const fs::path snapshot = home.Path(repository + "/snapshots/abc");
  fs::create_directories(snapshot);
  fs::create_directories(home.Path(repository + "/refs"));
  home.Write(repository + "/refs/main", "abc\n");
  for (const auto& entry : fs::directory_iterator(CaseModel("qwen3-moe"))) {
    fs::create_symlink(fs::absolute(entry.path()), snapshot / entry.path().filename());
  }
  Variables variables;
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"}) {
    variables.Set(name, "");
  }
  // Each wins over those before it, which by then lead nowhere.
  for (const auto& [name, below] : {std::pair("HOME", ""),
                                    {"XDG_CACHE_HOME", ".cache"},
                                    {"HF_HOME", ".cache/huggingface"},
                                    {"HF_HUB_CACHE", ".cache/huggingface/hub"}}) {
    variables.Set(name, home.Path(below));
    EXPECT_TRUE(fs::equivalent(Value(Checkpoint::Open("lab/tiny-1.5")).folder(), snapshot)) << name;
    EXPECT_EQ(Value(LoadModelConfig("lab/tiny-1.5")).num_experts, 16) << name;
    variables.Set(name, home.Path("nowhere"));
  }
  EXPECT_TRUE(HasError(Checkpoint::Open("lab/tiny-1.5").status(), absl::StatusCode::kNotFound,
                       "cache at " + home.Path("nowhere")));
}

TEST(Checkpoint, ReadsSeveralLayersWithProgress) {
  const Checkpoint checkpoint = Value(Checkpoint::Open(CaseModel("gpt-oss-mxfp4")));
  const std::vector<LoadedLayer> alone = {{checkpoint, 1, 1}, {checkpoint, 0, 1}};
  ASSERT_FALSE(alone[0].block == alone[1].block);
  const std::vector<CheckpointLayer> layers = {alone[0].layer, alone[1].layer};
  std::vector<std::string> blocks(2, std::string(layers[0].bytes, '\xFF'));
  std::atomic<uint64_t> written = 0;
  std::vector<uint64_t> done;
  uint64_t total = 0;
  const LayerSink sink = {[&](size_t position, size_t offset, std::span<const std::byte> bytes) {
                            std::memcpy(&blocks[position][offset], bytes.data(), bytes.size());
                            written += bytes.size();
                            return absl::OkStatus();
                          },
                          [&](uint64_t now, uint64_t all) {
                            done.push_back(now);
                            total = all;
                            return absl::OkStatus();
                          }};
  ASSERT_EQ(checkpoint.Read(layers, sink, 4), absl::OkStatus());
  EXPECT_TRUE(blocks[0] == alone[0].block && blocks[1] == alone[1].block);
  EXPECT_TRUE(std::ranges::is_sorted(done));
  EXPECT_EQ(done.back(), total);
  EXPECT_EQ(written, total);
}

TEST(Checkpoint, AnErrorFromTheSinkEndsTheReading) {
  const Checkpoint checkpoint = Value(Checkpoint::Open(CaseModel("qwen3-moe")));
  const CheckpointLayer layer = Value(checkpoint.Layer(1));
  int calls = 0;
  const auto cancel = [&](auto...) {
    ++calls;
    return absl::CancelledError("enough");
  };
  EXPECT_EQ(checkpoint.Read({&layer, 1}, {Discard, cancel}, 3), absl::CancelledError("enough"));
  EXPECT_LE(std::exchange(calls, 0), 3);
  EXPECT_EQ(checkpoint.Read({&layer, 1}, {cancel}, 1), absl::CancelledError("enough"));
  EXPECT_EQ(calls, 1);
}

TEST(Checkpoint, AFileThatIsCutOrRewrittenWhileItIsReadIsAnError) {
  for (const bool cut : {true, false}) {
    const Folder folder;
    Draft::OfCase("mixtral").Save(folder);
    const std::string path = folder.Path("model.safetensors");
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(1));
    const Checkpoint checkpoint = Value(Checkpoint::Open(folder.Path("")));
    const CheckpointLayer layer = Value(checkpoint.Layer(1));
    const auto spoil = [&](uint64_t /*done*/, uint64_t /*total*/) {
      folder.Write("model.safetensors", std::string(cut ? 100 : fs::file_size(path), 'x'));
      return absl::OkStatus();
    };
    EXPECT_TRUE(HasError(checkpoint.Read({&layer, 1}, {Discard, spoil}, 1),
                         absl::StatusCode::kDataLoss, path + (cut ? ": was cut" : ": changed")));
  }
}

TEST(Fingerprint, DoesNotDependOnHowTheModelIsSaved) {
  const Draft draft = Draft::OfCase("qwen3-moe");
  const Folder folder;
  draft.Save(folder, 3);
  const std::string want = Value(Value(draft.Open()).Fingerprint());
  EXPECT_EQ(want.size(), 16);
  EXPECT_EQ(FingerprintIn(folder), want);
  folder.Write("config.json",
               "\xEF\xBB\xBF" + absl::StrReplaceAll(draft.config.dump(2), {{"\n", "\r\n"}}));
  EXPECT_EQ(FingerprintIn(folder), want);
}

TEST(Fingerprint, TellsAFineTuneFromItsBase) {
  Draft base = Draft::OfCase("granite");
  // With this many tensors, each gets the least sample.
  for (int i = 0; i < 5000; ++i) base.tensors["extra." + std::to_string(i)] = {"U8", {1}, "x"};
  std::set<std::string> fingerprints = {Value(Value(base.Open()).Fingerprint())};
  const auto is_new = [&](const Draft& tuned) {
    return fingerprints.insert(Value(Value(tuned.Open()).Fingerprint())).second;
  };
  // Training moves the lowest bit of some values, in all of a tensor or in one of its ten experts.
  const auto trained = [&](const std::string& name, size_t first_tenth, size_t tenths) {
    Draft tuned = base;
    std::string& data = tuned.tensors.at("model.layers.1." + name).data;
    const size_t tenth = data.size() / 10;
    for (size_t i = first_tenth * tenth; i < (first_tenth + tenths) * tenth; i += 64) data[i] ^= 1;
    return tuned;
  };
  EXPECT_TRUE(is_new(trained("self_attn.q_proj.weight", 0, 10)));
  EXPECT_TRUE(is_new(trained("block_sparse_moe.input_linear.weight", 7, 1)));
  base.config["num_experts_per_tok"] = 1;
  EXPECT_TRUE(is_new(base));
  base.tensors["extra.0"].shape = {1, 1};
  EXPECT_TRUE(is_new(base));
  EXPECT_FALSE(is_new(base));
}

}  // namespace
}  // namespace moed::model_tests
