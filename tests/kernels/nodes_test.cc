#include "moed/kernels/core/cpu/nodes.h"

#include <gmock/gmock.h>

#include <mutex>

#include "moed/kernels/core/cpu/parallel.h"
#include "moed/kernels/experts/expert_nodes.h"
#include "moed/tests/support/folder.h"

namespace moed::test {
namespace {

using internal::Nodes;
using testing::Each;
using testing::ElementsAre;

// Linux's list of a host on which the first of our CPUs is a node by itself, and the others are a
// second one. A third has only memory, and a fourth only a CPU that we may not use.
class NodesTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof(allowed_), &allowed_), 0);
    if (CPU_COUNT(&allowed_) < 2) GTEST_SKIP() << "skipped: needs two CPUs";
    const auto add = [&](const std::string& entry) {
      std::filesystem::create_directories(folder_.Path(entry));
    };
    std::string node = "node2";
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      const std::string name = "/cpu" + std::to_string(cpu);
      if (CPU_ISSET(cpu, &allowed_)) add(std::exchange(node, "node10") + name);
    }
    add("node0/cpulist");
    add("node1/cpu" + std::to_string(CPU_SETSIZE - 1));
    add("power");
  }

  Nodes Two() const { return {folder_.Path(""), allowed_}; }

  cpu_set_t allowed_{};
  Folder folder_;
};

TEST_F(NodesTest, OnlyNodesWithOurCpusCount) {
  EXPECT_EQ(Two().count(), 2);
  EXPECT_EQ(Nodes(folder_.Path("missing"), allowed_).count(), 1);
}

TEST_F(NodesTest, EachThreadRunsOnItsNode) {
  const Nodes nodes = Two();
  std::mutex mutex;
  std::array<std::vector<int>, 2> seen;
  nodes.OnEach([&](int node, int /*thread*/, int /*threads*/) {
    const std::lock_guard lock(mutex);
    seen.at(node).push_back(nodes.Current());
  });
  EXPECT_THAT(seen[0], ElementsAre(0));
  EXPECT_THAT(seen[1], testing::AllOf(testing::Not(testing::IsEmpty()), Each(1)));
}

TEST_F(NodesTest, SpreadingWritesEachPageOfTheExpertsAndNoOther) {
  constexpr int64_t kPage = 4096;
  constexpr int kExperts = 5;
  constexpr int kPages = 3 * kExperts;
  std::vector<uint8_t> bytes((kPages + 1) * kPage, 1);
  ExpertWeights weights;
  weights.down.values = {bytes.data(), DType::kU8, {kExperts, 3, kPage}};
  internal::SpreadOverNodes(weights, Two());
  for (int64_t page = 0; page <= kPages; ++page) {
    const std::span own(&bytes[page * kPage], kPage);
    EXPECT_EQ(std::ranges::count(own, 0) > 0, page < kPages) << page;
  }
}

TEST(NodeTasks, AThreadTakesItsOwnNodesTasksAndThenTheNexts) {
  internal::NodeTasks tasks(std::vector<int64_t>{2, 2, 5});
  std::vector<int64_t> taken;
  for (const int node : {2, 0, 1, 2, 2}) taken.push_back(tasks.Take(node));
  EXPECT_THAT(taken, ElementsAre(2, 0, 3, 4, 1));
}

TEST(NodeTasks, EachItemIsDoneOnce) {
  ThreadPool pool(4);
  for (const int64_t middle : {0, 1, 333, 1000}) {
    std::vector<int> done(1000);
    const auto work = [&](int begin, int end) {
      for (int item = begin; item < end; ++item) ++done[item];
    };
    internal::ParallelFor(&pool, 1000, 1 << 20, work, {middle, 1000});
    EXPECT_THAT(done, Each(1)) << middle;
  }
}

}  // namespace
}  // namespace moed::test
