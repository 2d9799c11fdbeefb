// moectl place, and the planner behind it.
#include <numeric>

#include "absl/strings/str_cat.h"
#include "moed/client/cli/planner.h"
#include "moed/tests/client/pools.h"
#include "moed/tests/client/requests.h"

namespace moed::client_tests {
namespace {

using cli::LayerLoad;
using cli::ShardRoom;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;
using Ids = std::vector<int>;

TEST(Planner, ASmallFastShardGetsTheBusiestExpertsOfAllLayers) {
  const std::vector<LayerLoad> loads = {{3, 10, {5, 40, 5, 50}}, {4, 10, {30, 20, 25, 25}}};
  const std::vector<ShardRoom> rooms = {{39, 20}, {1000, 1}};
  const auto planned = Value(cli::PlanPlacement(loads, rooms));
  EXPECT_THAT(planned, ElementsAre(LayerPlacement{3, 4, {{1, 3}, {0, 2}}},
                                   LayerPlacement{4, 4, {{0}, {1, 2, 3}}}));
  const cli::Outlook outlook = cli::OutlookOf(planned, loads, rooms);
  EXPECT_NEAR(outlook.shares[0], (0.9 + 0.3) / 2, 1e-9);
  EXPECT_NEAR(outlook.time, 10 * (0.1 + 0.7), 1e-9);
}

TEST(Planner, EqualShardsGetEqualWork) {
  const std::vector<LayerLoad> loads = {{0, 1, {8, 7, 6, 5, 4, 0}}};
  const auto planned = Value(cli::PlanPlacement(loads, {{{3}, {3}}}));
  EXPECT_THAT(planned.at(0).shards, UnorderedElementsAre(Ids{0, 1, 5}, Ids{2, 3, 4}));
  EXPECT_THAT(cli::PlaceByIndex(planned).at(0).shards, ElementsAre(Ids{0, 1, 2}, Ids{3, 4, 5}));
}

TEST(Planner, SpareRoomHoldsCopiesOfTheBusiestExperts) {
  const std::vector<LayerLoad> loads = {{0, 1, {10, 70, 10, 5, 5}}};
  const std::vector<ShardRoom> rooms = {{3}, {3}};
  const auto planned = Value(cli::PlanPlacement(loads, rooms));
  EXPECT_THAT(planned.at(0).shards, testing::Each(testing::Contains(1)));
  EXPECT_NEAR(cli::OutlookOf(planned, loads, rooms).time, 0.5, 1e-9);

  const std::vector<LayerLoad> top_one = {{0, 1, loads[0].counts, /*can_use_copies=*/false}};
  EXPECT_NEAR(cli::OutlookOf(Value(cli::PlanPlacement(top_one, rooms)), loads, rooms).time, 0.75,
              1e-9);
}

TEST(Planner, EveryPlanFitsAndHoldsEveryExpert) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<LayerLoad> loads(1 + random() % 3);
    const size_t experts = 1 + random() % 24;
    for (size_t layer = 0; layer < loads.size(); ++layer) {
      loads[layer] = {static_cast<int>(layer), 7, std::vector<int64_t>(experts)};
      for (int64_t& count : loads[layer].counts) count = (int64_t{1} << random() % 12) / 4;
    }
    std::vector<ShardRoom> rooms(1 + random() % 6);
    for (size_t place = experts * loads.size() + random() % 2 * (random() % 30); place > 0;
         --place) {
      rooms[random() % rooms.size()].bytes += 7;
    }
    rooms[0].speed = round % 2 == 0 ? 1 : 20;
    const ExpertPlacement placement = {"", Value(cli::PlanPlacement(loads, rooms))};
    ASSERT_EQ(Value(ExpertPlacement::Parse(placement.ToJson())), placement) << round;
    for (size_t shard = 0; shard < rooms.size(); ++shard) {
      size_t held = 0;
      for (const LayerPlacement& layer : placement.layers) held += layer.shards.at(shard).size();
      ASSERT_LE(held * 7, rooms[shard].bytes) << round;
    }
  }
}

class Place : public testing::Test {
 protected:
  // In each layer, expert 9 gets half of the choices, 8 a quarter, and 7 and 6 an eighth each.
  void SendLoad() { SendLoad(pool_); }
  void SendLoad(const Pool& pool) {
    *request_.mutable_x() = F32Tensor({1, 64}, std::vector<float>(64, 1));
    *request_.mutable_ids() = I32Tensor({1, 8}, {9, 9, 9, 9, 8, 8, 7, 6});
    *request_.mutable_weights() = F32Tensor({1, 8}, std::vector<float>(8, 1));
    for (const int layer : {0, 1}) {
      request_.set_layer(layer);
      answer_ = Value(ToFloats(Value(Client(pool.unix_addresses()).Forward(request_)).x()));
    }
  }

  Outcome Run(std::vector<std::string> flags) const {
    flags.insert(flags.begin(), {"place", "--server=" + pool_.unix_addresses(), "--out=" + path_});
    return RunMoectl(flags);
  }

  const Pool pool_{"granite", {{"--shard=0/2"}, {"--shard=1/2"}}};
  const Scratch scratch_;
  const std::string path_ = scratch_.Path("placement.json");
  v1::ForwardRequest request_;
  std::vector<float> answer_;
};

TEST_F(Place, ItBalancesARunningPoolInTheRoomThatItHas) {
  SendLoad();
  const Outcome outcome = Run({});
  ASSERT_TRUE(Succeeded(outcome));
  EXPECT_THAT(outcome.out,
              HasSubstr("2.00 times as fast as by index, and 2.00 times as fast as now"));

  const Pool placed("granite", {{"--shard=0/2", "--placement=" + path_},
                                {"--shard=1/2", "--placement=" + path_}});
  const v1::ForwardResponse response = Value(Client(placed.unix_addresses()).Forward(request_));
  EXPECT_LT(RelativeError(Value(ToFloats(response.x())), answer_), 1e-6);
  for (const int shard : {0, 1}) {
    const auto counts = Value(Client(placed[shard].unix_address()).GetLoad()).counters(1).counts();
    EXPECT_EQ(std::accumulate(counts.begin(), counts.end(), int64_t{0}), 4);
  }
}

TEST_F(Place, ItTakesTheSizesAndSpeedsOfAnotherPool) {
  SendLoad();
  // An expert has 12 KiB.
  for (const char* sizes : {"--sizes=20%,100%", "--sizes=48KiB, 0.5GiB"}) {
    const Outcome outcome = Run({sizes, "--speeds=20,1"});
    EXPECT_THAT(outcome.out, HasSubstr("4.00 times as fast as by index")) << outcome.err;
    EXPECT_THAT(Value(Value(ExpertPlacement::Read(path_)).ExpertsOf(1, 10, 0)), ElementsAre(8, 9));
  }
  EXPECT_THAT(Run({"--sizes=40%,40%,40%"}).out, HasSubstr("Copies: 4"));
  EXPECT_EQ(ExpertPlacement::Parse(Run({"--out=/dev/stdout"}).out).status(), absl::OkStatus());
}

TEST_F(Place, EachRangeOfLayersHasTheRoomOfItsOwnServers) {
  const Pool ranges("granite", {{"--layers=0-0"}, {"--layers=1-1"}});
  SendLoad(ranges);
  const std::string both = "--server=" + ranges.unix_addresses();
  EXPECT_TRUE(FailedWith(Run({both}), "place needs --sizes"));
  ASSERT_TRUE(Succeeded(Run({both, "--sizes=24KiB,100%", "--speeds=20,1"})));
  for (const int layer : {0, 1}) {
    EXPECT_THAT(Value(Value(ExpertPlacement::Read(path_)).ExpertsOf(layer, 10, 0)),
                ElementsAre(8, 9));
  }
  EXPECT_TRUE(FailedWith(Run({"--server=" + ranges[0].unix_address()}), "no server holds layer 1"));
  EXPECT_TRUE(FailedWith(Run({both + "," + pool_.unix_addresses()}), "differ in their --layers"));
}

TEST_F(Place, ItNamesWhatIsWrongAndWritesNothing) {
  EXPECT_TRUE(FailedWith(Run({}), "counted no choices yet"));
  SendLoad();
  EXPECT_TRUE(FailedWith(Run({"--sizes=40%,50%"}), "--sizes: leave too little room"));
  EXPECT_TRUE(FailedWith(Run({"--sizes=40,60"}), "expected sizes such as 20GiB or 25%"));
  EXPECT_TRUE(FailedWith(Run({"--speeds=1,nan"}), "expected positive numbers"));
  EXPECT_TRUE(FailedWith(Run({"--speeds=1,2,3"}), "has 3 numbers, but there are 2 shards"));
  EXPECT_TRUE(FailedWith(Run({"--server=" + pool_[0].unix_address()}), "expert 5 of layer 0"));
  const Pool other("mixtral", {{}});
  EXPECT_TRUE(FailedWith(
      Run({absl::StrCat("--server=", pool_.unix_addresses(), ",", other.unix_addresses())}),
      "has another checkpoint"));
  EXPECT_TRUE(FailedWith(RunMoectl({"place"}), "place needs --out"));
  EXPECT_TRUE(FailedWith(RunMoectl({"info", "--speeds=1"}), "are for place"));
  EXPECT_FALSE(std::filesystem::exists(path_));
}

}  // namespace
}  // namespace moed::client_tests
