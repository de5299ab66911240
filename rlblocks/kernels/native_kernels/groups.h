// The twin of torch_kernels/groups.py.
#pragma once
#include "sets.h"

namespace rlblocks {

constexpr i64 BLOCK = 64;

struct Recent : Twin {
  using Twin::Twin;
  i64 count = get<i64>("count");
  Span<i64> slots = get<Tensor<i64>>("slots");
  Span<Flag> flags = get<Tensor<Flag>>("flags");
  i64& seen = scalar<i64>("seen");
};

struct Grouping : Twin {
  using Twin::Twin;
  i64 room = get<i64>("room");
  Span<i64> values = get<Tensor<i64>>("values"), counts = get<Tensor<i64>>("counts");
  Span<i64> groups = get<Tensor<i64>>("groups");
};

struct GroupBlocks : Twin {
  using Twin::Twin;
  i64 count = get<i64>("count");
  Span<i64> groups = get<Tensor<i64>>("groups");
  SumTree& tree = get<SumTree&>("tree");
};

inline std::vector<i64> advance(const Ledger& ledger, Recent& recent, Span<i64> slots) {
  i64 oldest = std::max<i64>(ledger.arrived - recent.count, 0);
  std::vector<i64> changed;
  changed.reserve(3 * slots.size);
  i64 passed = ledger.arrived - std::exchange(recent.seen, ledger.arrived);
  for (i64 i = 0; i < std::min(passed, recent.count); i++) {
    changed.push_back(recent.slots[modulo(ledger.arrived - 1 - i, recent.count)]);
  }
  for (i64 slot : slots) {
    changed.push_back(slot);
    if (ledger.arrivals[slot] < oldest || slot == ledger.capacity) continue;
    changed.push_back(std::exchange(recent.slots[ledger.arrivals[slot] % recent.count], slot));
  }
  for (i64 slot : changed) recent.flags[slot] = ledger.arrivals[slot] >= oldest;
  return changed;
}

inline void split_by_age(Ledger& ledger, Recent& recent, SlotSet& newer, SlotSet& older,
                         Tensor<i64> slots, Tensor<Flag> gate) {
  for (i64 slot : advance(ledger, recent, slots)) {
    bool drawable = gate ? bool(gate[slot]) : slot < ledger.size;
    newer.set(slot, drawable && recent.flags[slot]);
    older.set(slot, drawable && !recent.flags[slot]);
  }
}
KERNEL(split_by_age);

// The group that has `value`, or else the last, which means none.
inline i64 group_of(Span<i64> counts, Span<i64> values, i64 value) {
  i64 group = 0;
  while (group < counts.size - 1 && (values[group] != value || counts[group] <= 0)) group++;
  return group;
}

// Counts a row in its group, which is an empty one if its value is new.
inline i64 join_group(Span<i64> counts, Span<i64> values, i64 value) {
  i64 group = group_of(counts, values, value), none = counts.size - 1;
  if (group == none) group = std::find(counts.begin(), &counts[none], 0) - counts.begin();
  values[group] = value, counts[group]++;
  return group;
}

inline Ref assign_groups(Grouping& grouping, Tensor<i64> given, Tensor<Flag> real) {
  New<i64> groups(given.size), values(grouping.values.size);
  std::copy(grouping.values.begin(), grouping.values.end(), values.begin());
  std::vector<i64> counts(grouping.counts.begin(), grouping.counts.end());
  for (i64 i = 0; i < given.size; i++) {
    groups[i] = !real || real[i] ? join_group(span_of(counts), values, given[i]) : grouping.room;
  }
  return tuple_of(std::move(groups), std::move(values));
}
KERNEL(assign_groups);

inline void regroup(Ledger& ledger, Grouping& grouping, Tensor<i64> slots, Tensor<i64> given,
                    Tensor<Flag> gate) {
  for (i64 slot : slots) grouping.counts[std::exchange(grouping.groups[slot], grouping.room)]--;
  for (i64 i = 0; i < slots.size; i++) {
    i64 slot = slots[i], &group = grouping.groups[slot];
    bool member = gate ? bool(gate[slot]) : ledger.arrivals[slot] >= 0 && slot < ledger.capacity;
    if (member && group == grouping.room) {
      group = join_group(grouping.counts, grouping.values, given[i]);
    }
  }
}
KERNEL(regroup);

inline void count_blocks(Grouping& grouping, GroupBlocks& blocks, Tensor<i64> slots) {
  auto add = [&](i64 group, i64 slot, double change) {  // exact, as counts are whole numbers
    if (group == grouping.room) return;
    i64 node = group * blocks.count + slot / BLOCK;
    for (Span<double> level : blocks.tree.sums) level[node] += change, node /= FAN_OUT;
  };
  for (i64 slot : slots) {
    i64 group = grouping.groups[slot], earlier = std::exchange(blocks.groups[slot], group);
    if (group != earlier) add(earlier, slot, -1), add(group, slot, 1);
  }
}
KERNEL(count_blocks);

inline New<i64> draw_in_groups(Ledger& ledger, Grouping& grouping, GroupBlocks& blocks,
                               Tensor<i64> values) {
  std::vector<i64> starts(grouping.counts.size), groups(values.size);
  std::partial_sum(grouping.counts.begin(), grouping.counts.end() - 1, starts.begin() + 1);
  std::vector<double> seconds(values.size);
  New<i64> slots(values.size);
  for (i64 i = 0; i < values.size; i++) {
    u64 bits = claim(ledger);
    i64 group = groups[i] = group_of(grouping.counts, grouping.values, values[i]);
    i64 rank = starts[group] + i64(unit(bits) * double(grouping.counts[group]));
    slots[i] = group < grouping.room ? rank : -1, seconds[i] = second_of_pair(bits);
  }
  select_in_place(blocks.tree, slots, -1);
  for (i64 cell : slots) {
    for (i64 k = 0; cell >= 0 && k < BLOCK; k += 8) {
      prefetch(&blocks.groups[cell % blocks.count * BLOCK + k]);
    }
  }
  for (i64 i = 0; i < values.size; i++) {
    if (slots[i] < 0) continue;
    i64 first = slots[i] % blocks.count * BLOCK, members = 0, within = 0;
    i64 which = i64(seconds[i] * blocks.tree.sums[0][slots[i]]);
    for (i64 group : blocks.groups.part(first, BLOCK)) {
      within += (members += group == groups[i]) <= which;
    }
    slots[i] = first + within;
  }
  return slots;
}
KERNEL(draw_in_groups);

// The values and counts of the groups that have rows, by value.
inline std::vector<std::pair<i64, i64>> used_groups(const Grouping& grouping) {
  std::vector<std::pair<i64, i64>> used;
  for (i64 group = 0; group < grouping.room; group++) {
    if (grouping.counts[group]) used.emplace_back(grouping.values[group], grouping.counts[group]);
  }
  std::sort(used.begin(), used.end());
  return used;
}

inline Ref ordered_groups(Grouping& grouping) {
  auto used = used_groups(grouping);
  used.resize(grouping.room, {INT64_MAX, 0});
  New<i64> values(grouping.room), counts(grouping.room);
  for (i64 i = 0; i < grouping.room; i++) std::tie(values[i], counts[i]) = used[i];
  return tuple_of(std::move(values), std::move(counts));
}
KERNEL(ordered_groups);

inline New<i64> even_values(Ledger& ledger, Grouping& grouping, i64 count) {
  New<i64> values(count);
  auto used = used_groups(grouping);
  if (used.empty()) used.emplace_back(INT64_MAX, 0);
  std::vector<i64> order = random_order(ledger, count);
  i64 first = i64(unit(u64(ledger.draws)) * double(used.size()));
  for (i64 i = 0; i < count; i++) {
    claim(ledger);
    values[i] = used[(order[i] + first) % used.size()].first;
  }
  return values;
}
KERNEL(even_values);

}  // namespace rlblocks
