// The twin of torch_kernels/sets.py.
#pragma once
#include "sums.h"

namespace rlblocks {

inline void mark_held(Ledger& ledger, SlotSet& members, Tensor<i64> slots, bool held) {
  for (i64 slot : slots) {
    members.set(slot, (ledger.arrivals[slot] >= 0) == held && slot < ledger.size);
  }
}
KERNEL(mark_held);

// Replaces ranks among the members by their slots, and a rank beyond them by `beyond`.
inline void select_in_place(const SumTree& tree, Span<i64> ranks, i64 beyond) {
  double count = tree.total();
  std::vector<double> fractions;
  for (i64 rank : ranks) {
    if (rank >= 0 && double(rank) < count) fractions.push_back((double(rank) + 0.5) / count);
  }
  std::vector<i64> found(fractions.size());
  find(tree, span_of(fractions), span_of(found));
  auto next = found.begin();
  for (i64& rank : ranks) rank = rank >= 0 && double(rank) < count ? *next++ : beyond;
}

inline New<i64> copy_of(const Tensor<i64>& numbers) {
  New<i64> copy(numbers.shape);
  std::copy(numbers.begin(), numbers.end(), copy.begin());
  return copy;
}

inline New<i64> select(SlotSet& members, Tensor<i64> ranks) {
  New<i64> slots = copy_of(ranks);
  select_in_place(members.tree, slots, members.tree.count);
  return slots;
}
KERNEL(select);

// Claims a pair of numbers for each of `slots`, and draws a member for the negative ones.
inline void any_members(Ledger& ledger, const SlotSet& members, Span<i64> slots) {
  u64 first = u64(ledger.draws);
  ledger.draws = i64(first + u64(slots.size) * GOLDEN);
  std::vector<double> fractions;
  std::vector<i64> missed;
  for (i64 i = 0; i < slots.size; i++) {  // a slot that is being tried stays negative
    if (slots[i] < 0) slots[i] = ~i64(unit(first + u64(i) * GOLDEN) * double(ledger.size));
    if (slots[i] < 0) prefetch(&members.flags[~slots[i]]);
  }
  for (i64 i = 0; i < slots.size; i++) {
    if (slots[i] >= 0 || members.flags[slots[i] = ~slots[i]]) continue;
    if (missed.empty()) missed.reserve(slots.size - i), fractions.reserve(slots.size - i);
    missed.push_back(i);
    fractions.push_back(1 - second_of_pair(first + u64(i) * GOLDEN));
  }
  if (missed.empty()) return;
  std::vector<i64> found(missed.size());
  find(members.tree, span_of(fractions), span_of(found));
  for (size_t k = 0; k < missed.size(); k++) slots[missed[k]] = found[k];
}

inline New<i64> random_drawable(Ledger& ledger, SlotSet& drawable, i64 count) {
  New<i64> slots(count);
  std::fill(slots.begin(), slots.end(), -1);
  any_members(ledger, drawable, slots);
  return slots;
}
KERNEL(random_drawable);

inline New<i64> random_members(Ledger& ledger, SlotSet& members, i64 count) {
  New<i64> slots = random_drawable(ledger, members, count);
  if (members.tree.total() == 0) std::fill(slots.begin(), slots.end(), -1);
  return slots;
}
KERNEL(random_members);

inline New<i64> mix_in(Ledger& ledger, SlotSet& members, Tensor<i64> given, double share) {
  New<i64> slots = copy_of(given);
  std::vector<i64> order = random_order(ledger, slots.size);
  for (i64 i = 0; i < slots.size; i++) {
    slots[i] |= -i64(double(order[i]) < share * double(slots.size) - next_random(ledger));
  }
  any_members(ledger, members, slots);
  if (members.tree.total() == 0) std::copy(given.begin(), given.end(), slots.begin());
  return slots;
}
KERNEL(mix_in);

inline New<i64> newest_in_ring(Ledger& ledger, SlotSet* members, Tensor<i64> ranks) {
  i64 head = modulo(ledger.arrived - ledger.origin, ledger.capacity);
  i64 count = ledger.size, below = head, around = ledger.capacity;
  if (members) {
    count = around = i64(members->tree.total()), below = 0;
    for (Span<double> level : members->tree.sums) {
      for (i64 node = head - head % FAN_OUT; node < head; node++) below += i64(level[node]);
      head /= FAN_OUT;
    }
  }
  New<i64> slots = copy_of(ranks);
  for (i64& slot : slots) slot = u64(slot) < u64(count) ? modulo(below - 1 - slot, around) : -1;
  if (members) select_in_place(members->tree, slots, -1);
  return slots;
}
KERNEL(newest_in_ring);

inline New<i64> shuffled_members(Ledger& ledger, SlotSet& members, Tensor<i64> progress, i64 count,
                                 bool one_epoch) {
  Progress now(progress);
  New<i64> slots(count);
  std::fill(slots.begin(), slots.end(), -1);
  i64 each = i64(members.tree.total()), found = 0;
  for (bool renewed = false; each && found < count;) {
    if (now.is_over(ledger)) {
      if (one_epoch) break;
      now.renew(ledger, renewed ? 0 : 1 + (count - found - 1) / each);
      renewed = true;
    }
    Shuffle shuffle(ledger, now.epoch, now.size);
    i64 before = found, start = now.done;
    while (found < count && now.done < now.size) {
      Span<i64> tried = slots.part(found, std::min(count - found, now.size - now.done));
      for (i64& slot : tried) slot = now.done++;
      shuffle.apply(tried);
      for (i64& each_tried : tried) {
        i64 slot = std::exchange(each_tried, -1);
        if (members.flags[slot]) slots[found++] = slot;
      }
    }
    if (renewed && !start && found == before) break;  // a block has written to the flags
  }
  if (!one_epoch) now.save(progress);
  return slots;
}
KERNEL(shuffled_members);

}  // namespace rlblocks
