#include "restore/archive/read_ahead.hpp"

#include <gtest/gtest.h>

#include "tests/serialization/samples.hpp"

namespace medusa::testing {
namespace {

// Emptying the store shows what has been read already: all else then fails.
class reading_ahead : public ::testing::Test {
 protected:
  reading_ahead() {
    record_.modules.at(0).parts = {put_blob(store_, image_)};
    stages_ = {put_stage(store_, "first", record_, {sample_graph(1)}),
               {"second", "it always runs"},
               put_stage(store_, "third", record_, {sample_graph(2)})};
  }

  [[nodiscard]] const chunk_id& image_id() const { return record_.modules[0].parts[0].pieces.at(0); }

  const std::string image_ = std::string(100'000, 'x');
  memory_store store_;
  stage_record record_ = sample_stage(store_);
  std::vector<stage_entry> stages_;
};

TEST_F(reading_ahead, records_and_images_are_ready_and_are_handed_over_once) {
  read_ahead ahead(store_, stages_);
  ahead.run();
  store_.chunks.clear();
  memory_store again;
  EXPECT_EQ(put_record(again, ahead.take_stage(0).stage->record), stages_[0].record);
  EXPECT_EQ(ahead.get(image_id()), image_);
  EXPECT_EQ(put_record(again, ahead.take_stage(2).stage->record), stages_[2].record);
  EXPECT_ANY_THROW(static_cast<void>(ahead.get(image_id())));
}

TEST_F(reading_ahead, what_passes_the_budget_is_read_when_it_is_needed) {
  read_ahead ahead(store_, stages_, image_.size() - 1);
  ahead.run();
  store_.chunks.at(image_id()) = "read now";
  EXPECT_EQ(ahead.get(image_id()), "read now");
  store_.chunks.clear();
  EXPECT_EQ(ahead.take_stage(2).stage->record.graphs.at(0).key, "third/0");
}

TEST_F(reading_ahead, graphs_are_decoded_within_their_budget) {
  graph plain{{empty_node{}, empty_node{}}, {{0, 1}}};
  const graph small = plain;
  plain.nodes.resize(1000);
  stages_ = {put_stage(store_, "first", record_, {small, plain, small})};
  read_ahead ample(store_, stages_);
  read_ahead tight(store_, stages_, 1000 * sizeof(node));
  ample.run();
  tight.run();
  EXPECT_EQ(ample.take_stage(0).graphs, (std::vector{small, plain, small}));
  EXPECT_EQ(tight.take_stage(0).graphs, std::vector{small});
}

TEST_F(reading_ahead, the_first_stage_with_graphs_has_what_its_undecoded_ones_share) {
  graph large{{empty_node{}, empty_node{}}, {{0, 1}}};
  large.nodes.resize(20'000);
  graph other = large;
  other.nodes.emplace_back(empty_node{});
  stages_ = {put_stage(store_, "none", record_, {}), put_stage(store_, "first", record_, {large, other}),
             put_stage(store_, "later", record_, {large, other})};
  read_ahead ahead(store_, stages_);
  ahead.run();
  store_.chunks.clear();
  prepared_stage first = ahead.take_stage(1);
  ASSERT_EQ(first.graphs.size(), 1);
  ASSERT_TRUE(first.reader);
  EXPECT_TRUE(first.reader->get(first.stage->record.graphs.at(1), first.stage->record) == other);
  EXPECT_FALSE(ahead.take_stage(2).reader);
}

TEST_F(reading_ahead, stages_share_a_digest_only_if_they_ask_the_same) {
  const prepared_stage first(record_);
  record_.values.clear();
  const prepared_stage alike(record_);
  ++record_.kernels.at(0).attributes.at(0).value;
  const prepared_stage other_code(record_);
  ++record_.dependencies.at(0).order;
  EXPECT_EQ(std::pair(alike.code, alike.dependencies), std::pair(first.code, first.dependencies));
  EXPECT_NE(other_code.code, first.code);
  EXPECT_EQ(other_code.dependencies, first.dependencies);
  EXPECT_NE(prepared_stage(record_).dependencies, first.dependencies);
}

TEST_F(reading_ahead, a_stage_that_comes_first_reads_its_own) {
  read_ahead ahead(store_, stages_);
  EXPECT_EQ(ahead.take_stage(0).stage->record.graphs.at(0).key, "first/0");
  store_.chunks.at(stages_[0].record) = "damage that would end the reading";
  ahead.run();
  store_.chunks.clear();
  EXPECT_EQ(ahead.take_stage(2).stage->record.graphs.at(0).key, "third/0");
}

TEST_F(reading_ahead, damage_is_reported_by_the_stage_that_has_it) {
  store_.chunks.at(stages_[2].record) = "not a record";
  read_ahead ahead(store_, stages_);
  ahead.run();
  EXPECT_EQ(ahead.take_stage(0).stage->record.graphs.at(0).key, "first/0");
  EXPECT_THROW(static_cast<void>(ahead.take_stage(2)), damaged_archive);
}

TEST_F(reading_ahead, nothing_is_kept_or_read_after_a_stop) {
  read_ahead ahead(store_, stages_);
  ahead.run();
  ahead.stop();
  ahead.run();
  store_.chunks.clear();
  EXPECT_ANY_THROW(static_cast<void>(ahead.get(image_id())));
  EXPECT_ANY_THROW(static_cast<void>(ahead.take_stage(0)));
}

}  // namespace
}  // namespace medusa::testing
