// The twin of torch_kernels/ranks.py.
#pragma once
#include <cfloat>

#include "evicting.h"
#include "groups.h"

namespace rlblocks {

struct RankTree : Twin {
  using Twin::Twin;
  i64 group_count = get<i64>("group_count");
  Span<double> values = get<Tensor<double>>("values");
  Recent* recent = get<Recent*>("recent");
  Grouping* grouping = get<Grouping*>("grouping");
  std::vector<Span<double>> keys = tensors<double>("keys");
  std::vector<Span<i64>> arrivals = tensors<i64>("arrivals");
  Span<i64> groups = get<Tensor<i64>>("groups");

  // Where a group's nodes begin in a level.
  i64 offset(size_t level, i64 group) const {
    return level && group ? group * (keys[level].size / group_count) : 0;
  }
};

// A node, a held slot, or `-1 - i` for row `i` of the call. Its key is never NaN.
struct Contender {
  double key;
  i64 arrival, item;

  bool operator<(const Contender& other) const {
    return (key < other.key) | ((key == other.key) & (arrival < other.arrival));
  }
};

// Calls `visit` with each of a node's children that is in `group`, and has a key up to `most`.
template <class Visit>
void visit_children(const RankTree& tree, size_t level, i64 group, i64 node, const double& most,
                    Visit visit) {
  i64 at = node + tree.offset(level, group) / FAN_OUT;
  const double* keys = children_of(tree.keys[level], at);
  const i64* arrivals = children_of(tree.arrivals[level], at);
  const i64* groups = !level && tree.grouping ? children_of(tree.groups, node) : nullptr;
  for (i64 k = 0; k < FAN_OUT; k++) {
    if (keys[k] <= most && (!groups || groups[k] == group)) {
      visit(Contender{keys[k], arrivals[k], node * FAN_OUT + k});
    }
  }
}

// Its key is infinite if there is none.
inline Contender lowest_child(const RankTree& tree, size_t level, i64 group, i64 node) {
  Contender lowest{INFINITY, i64(1) << 62, 0};
  double most = DBL_MAX;
  if (level || !tree.grouping) {  // which spares the loop below its mispredicted branches
    const double* keys = children_of(tree.keys[level], node + tree.offset(level, group) / FAN_OUT);
    for (i64 k = 0; k < FAN_OUT; k++) most = std::min(most, keys[k]);
  }
  visit_children(tree, level, group, node, most, [&](Contender child) {
    if (child < lowest) lowest = child;
  });
  return lowest;
}

inline void rank(Ledger& ledger, RankTree& tree, Tensor<i64> given, bool moved, Tensor<Flag> gate) {
  std::vector<i64> advanced;
  if (tree.recent && moved) advanced = advance(ledger, *tree.recent, given);
  Span<i64> slots = advanced.empty() ? given : span_of(advanced);
  std::vector<std::pair<i64, i64>> paths;  // a group, and its node that has changed
  paths.reserve(slots.size);
  for (i64 slot : slots) prefetch(&tree.keys[0][slot]), prefetch(&tree.arrivals[0][slot]);
  for (i64 slot : slots) {
    bool absent = slot == ledger.capacity || ledger.arrivals[slot] < 0 ||
                  (tree.recent && tree.recent->flags[slot]) || (gate && !gate[slot]);
    double key = absent ? INFINITY : tree.values[slot];
    double earlier = std::exchange(tree.keys[0][slot], key);
    tree.arrivals[0][slot] = ledger.arrivals[slot];
    if (tree.grouping) {  // a slot that changes group changes two paths
      i64 group = std::min(tree.grouping->groups[slot], tree.group_count - 1);
      if (tree.groups[slot] != group) paths.emplace_back(tree.groups[slot], slot);
      paths.emplace_back(tree.groups[slot] = group, slot);
    } else if (!(std::min(earlier, key) > tree.keys[1][slot / FAN_OUT])) {
      paths.emplace_back(0, slot);  // it was the lowest under its node, or becomes that
    }
  }
  for (size_t level = 1; level < tree.keys.size(); level++) {
    for (auto& path : paths) path.second /= FAN_OUT;
    paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
    size_t changed = 0;
    for (auto [group, node] : paths) {
      Contender lowest = lowest_child(tree, level - 1, group, node);
      i64 at = tree.offset(level, group) + node;
      if (tree.keys[level][at] == lowest.key && tree.arrivals[level][at] == lowest.arrival)
        continue;
      tree.keys[level][at] = lowest.key, tree.arrivals[level][at] = lowest.arrival;
      paths[changed++] = {group, node};
    }
    paths.resize(changed);
  }
}
KERNEL(rank);

// Keeps the `count` lowest, with the highest of those last if there are that many.
inline void keep_lowest(std::vector<Contender>& found, i64 count) {
  if (i64(found.size()) < count) return;
  std::nth_element(found.begin(), found.begin() + (count - 1), found.end());
  found.resize(count);
}

// The lowest `count` rows of a group, in any order. They lie under its `count` lowest nodes, and
// none is above the highest of those.
inline std::vector<Contender> search(const RankTree& tree, i64 group, i64 count) {
  std::vector<Contender> found{{0, 0, 0}}, parents;
  double most = DBL_MAX;
  for (size_t level = tree.keys.size(); level-- && !found.empty();) {
    if (count == 1) {
      found[0] = lowest_child(tree, level, group, found[0].item);
      if (found[0].key == INFINITY) found.clear();
      continue;
    }
    parents.swap(found), found.clear();
    for (Contender& parent : parents) {
      i64 at = parent.item + tree.offset(level, group) / FAN_OUT;
      prefetch_children(tree.keys[level], at), prefetch_children(tree.arrivals[level], at);
    }
    for (Contender& parent : parents) {
      visit_children(tree, level, group, parent.item, most,
                     [&](Contender child) { found.push_back(child); });
    }
    keep_lowest(found, count);
    if (i64(found.size()) == count) most = found.back().key;
  }
  return found;
}

inline New<i64> lowest(Ledger& ledger, RankTree& tree, i64 count, bool empty_first,
                       Tensor<i64> freed) {
  New<i64> slots(count);
  std::fill(slots.begin(), slots.end(), -1);
  i64 at = 0;
  for (; empty_first && at < count && empty_slot(ledger, at, freed) < ledger.capacity; at++) {
    slots[at] = empty_slot(ledger, at, freed);
  }
  if (at == count) return slots;
  std::vector<Contender> found = search(tree, 0, count - at);
  std::sort(found.begin(), found.end());
  for (Contender& each : found) slots[at++] = each.item;
  return slots;
}
KERNEL(lowest);

inline New<i64> place_by_rank(Ledger& ledger, RankTree& tree, Reals keys, Tensor<Flag> entering,
                              Tensor<i64> freed, Tensor<i64> groups, Tensor<i64> drops) {
  i64 count = keys.size, exempt = tree.recent ? tree.recent->count : 0;
  i64 excess = ledger.size - ledger.capacity, until = 0;
  New<i64> slots(count);  // 0 for a newcomer that stays, until the end
  std::vector<i64> vacated;
  for (i64 i = 0; i < count; i++) {
    slots[i] = !entering || entering[i] ? 0 : -1;
    if (!slots[i]) excess++, until = i + 1;
    if (freed && freed[i] < ledger.capacity) excess--, vacated.push_back(freed[i]);
  }
  for (i64 group = 0; group < tree.group_count; group++) {
    i64 leaving = std::min(drops ? drops[group] : excess, count);
    if (leaving <= 0) continue;
    std::vector<Contender> found = search(tree, group, leaving);
    // What is pushed out after the last entering row has nothing to make room for.
    for (i64 i = 0; i < until; i++) {
      Contender pushed{INFINITY, ledger.arrived + i - exempt, exempt - 1 - i};
      if (i >= exempt) {
        bool present = (!entering || entering[i - exempt]) && (!groups || groups[i] == group);
        if (present) pushed.key = keys[i - exempt];
      } else if (pushed.arrival >= 0) {
        i64 home = pushed.item = tree.recent->slots[pushed.arrival % exempt];
        bool present = home < ledger.capacity && ledger.arrivals[home] == pushed.arrival;
        if (present) pushed.key = tree.values[home];
      }
      if (pushed.key < INFINITY) found.push_back(pushed);
    }
    keep_lowest(found, leaving);
    for (Contender& lost : found) {
      if (lost.item < 0) slots[-1 - lost.item] = -1;
      if (lost.item >= 0) vacated.push_back(lost.item);
    }
  }
  std::sort(vacated.begin(), vacated.end());
  i64 room = ledger.size;
  for (i64& slot : slots) {
    if (slot < 0) continue;
    i64 reused = room - ledger.capacity;
    slot = reused < 0 ? room : reused < i64(vacated.size()) ? vacated[reused] : -1;
    room++;
  }
  return slots;
}
KERNEL(place_by_rank);

inline New<i64> fair_drops(Ledger& ledger, Grouping& grouping, Tensor<i64> values,
                           Tensor<i64> groups) {
  New<i64> totals(grouping.room);
  std::copy_n(grouping.counts.begin(), grouping.room, totals.begin());
  for (i64 group : groups) {
    if (group != grouping.room) totals[group]++;
  }
  i64 level = 0, left;
  std::vector<std::pair<i64, i64>> wanting;       // values and groups
  for (;; level += left / i64(wanting.size())) {  // until no room is left for all that want some
    left = ledger.capacity, wanting.clear();
    for (i64 group = 0; group < totals.size; group++) {
      left -= std::min(totals[group], level);
      if (totals[group] > level) wanting.emplace_back(values[group], group);
    }
    if (wanting.empty() || left < i64(wanting.size())) break;
  }
  std::sort(wanting.begin(), wanting.end());
  for (i64& total : totals) total -= std::min(total, level);
  for (auto [value, group] : wanting) totals[group] -= left-- > 0;
  return totals;
}
KERNEL(fair_drops);

}  // namespace rlblocks
