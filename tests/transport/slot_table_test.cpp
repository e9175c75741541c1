// The tables through which engines find queue pairs and keys.

#include <gtest/gtest.h>

#include "transport/number_table.h"

namespace urnic::test {
namespace {

TEST(NumberTable, ANumberNamesItsEngineAndOnlyTheOwnerFindsTheObject) {
  transport::NumberTable<int> table(0, 3);
  int object = 0;
  const uint32_t number = table.add(object, 2);
  EXPECT_EQ(number >> transport::serial_bits_for(3), 2);
  EXPECT_EQ(table.find(number, 2), &object);
  EXPECT_EQ(table.find(number, 1), nullptr);
  EXPECT_EQ(table.find(number | 1U << 24, 2), nullptr);

  table.set_owner(number, 1);
  EXPECT_EQ(table.owner_of(number), 1);
  EXPECT_EQ(table.find(number, 1), &object);
  table.remove(number);
  EXPECT_EQ(table.owner_of(number), std::nullopt);
}

TEST(NumberTable, NeverGivesOutAReservedNumber) {
  transport::NumberTable<int> table(wire::kMask24 - 1, 32);
  int object = 0;
  EXPECT_EQ(table.add(object, 31), wire::kMask24 - 1);
  EXPECT_EQ(table.add(object, 0), transport::NumberTable<int>::kLowest);
}

TEST(NumberTable, KeepsItsLastObjectsAsItShrinks) {
  transport::NumberTable<uint32_t> table(0, 1);
  std::vector<uint32_t> numbers(20000);
  for (uint32_t& number : numbers) number = table.add(number, 0);
  transport::Retired after_growth;
  table.take_retired(after_growth);
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (i % 1024 != 0) table.remove(numbers[i]);
  }
  transport::Retired after_removal;
  table.take_retired(after_removal);
  EXPECT_EQ(after_removal.size(), 1);
  for (size_t i = 0; i < numbers.size(); ++i) {
    EXPECT_EQ(table.find(numbers[i]), i % 1024 == 0 ? &numbers[i] : nullptr);
  }
}

}  // namespace
}  // namespace urnic::test
