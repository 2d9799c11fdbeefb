#include "moed/kernels/core/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <latch>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace moed {
namespace {

bool RunsEachTaskOnce(ThreadPool& pool, int tasks) {
  std::vector<std::atomic<int>> runs(tasks);
  pool.Run(tasks, [&](int64_t task) { ++runs.at(task); });
  return std::all_of(runs.begin(), runs.end(), [](const auto& count) { return count == 1; });
}

TEST(ThreadPoolTest, RunsEachTaskOnce) {
  for (const int threads : {0, 1, 5}) {
    ThreadPool pool(threads);
    EXPECT_GE(pool.threads(), std::max(threads, 1));
    for (const int tasks : {0, 1, 3, 1000}) EXPECT_TRUE(RunsEachTaskOnce(pool, tasks)) << tasks;
  }
}

TEST(ThreadPoolTest, ServesManyCallersAtOnce) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int tasks = 0; tasks < 200; ++tasks) ASSERT_TRUE(RunsEachTaskOnce(pool, tasks));
    });
  }
}

// The pool posts only 64 jobs at a time.
TEST(ThreadPoolTest, ServesMoreCallersThanItCanPost) {
  constexpr int kCallers = 70;
  ThreadPool pool(2);
  std::latch all_inside(kCallers);
  std::vector<std::jthread> callers(kCallers);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      std::atomic<int64_t> sum = 0;
      pool.Run(100, [&](int64_t task) {
        if (task == 0) all_inside.count_down();
        all_inside.wait();
        sum += task;
      });
      EXPECT_EQ(sum, 4950);
    });
  }
}

// No task ends until each thread has one, and the workers' outlast the time that a caller spins.
TEST(ThreadPoolTest, WakesAllItsWorkersAndWaitsForThem) {
  constexpr int kThreads = 6;
  ThreadPool pool(kThreads);
  const std::thread::id caller = std::this_thread::get_id();
  for (int round = 0; round < 100; ++round) {
    std::this_thread::sleep_for(std::chrono::microseconds(3 * round));
    std::latch all_inside(kThreads);
    std::atomic<int> done = 0;
    pool.Run(kThreads, [&](int64_t) {
      all_inside.arrive_and_wait();
      if (std::this_thread::get_id() != caller) {
        std::this_thread::sleep_for(std::chrono::microseconds(3 * round));
      }
      ++done;
    });
    ASSERT_EQ(done, kThreads);
  }
}

}  // namespace
}  // namespace moed
