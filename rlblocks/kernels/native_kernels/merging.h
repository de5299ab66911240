// The twin of torch_kernels/merging.py. Rows on the CPU have no mask.
#pragma once
#include <queue>
#include <unordered_map>

#include "hashes.h"
#include "ranks.h"

namespace rlblocks {

// The empty slots, the lowest rows and those that `count` newcomers push out, oldest first.
inline std::vector<Contender> contenders(const Ledger& ledger, const RankTree& tree, i64 count,
                                         Tensor<i64> freed, Reals threshold) {
  std::vector<Contender> found = search(tree, 0, count);
  for (i64 i = 0; i < count; i++) {
    if (i64 slot = empty_slot(ledger, i, freed); slot < ledger.capacity) {
      double key = threshold && slot >= ledger.size ? threshold[0] : -double(INFINITY);
      found.push_back({key, i + NO_ID, slot});
    }
  }
  for (i64 i = 0; tree.recent && i < std::min(count, tree.recent->count); i++) {
    i64 arrival = ledger.arrived - tree.recent->count + i;
    i64 home = arrival < 0 ? ledger.capacity : tree.recent->slots[arrival % tree.recent->count];
    if (home < ledger.capacity && ledger.arrivals[home] == arrival &&
        !std::isnan(tree.values[home])) {
      found.push_back({tree.values[home], arrival, home});
    }
  }
  std::sort(found.begin(), found.end(), [](auto& a, auto& b) { return a.arrival < b.arrival; });
  return found;
}

inline Ref place_merged(Ledger& ledger, RankTree& tree, HashChains& chains, Reals hashes,
                        Reals keys, PyObject*, Tensor<i64> freed, Reals threshold) {
  i64 count = hashes.size, window = tree.recent ? tree.recent->count : 0;
  New<i64> slots(count);
  std::vector<i64> kinds(count), is_last(count);
  bool any_new = false;
  visit_alike(hashes, [&](Span<i64> alike) {
    i64 twin = newest_with(ledger, chains, hashes[alike[0]]);
    for (i64 i : alike) kinds[i] = twin >= 0 ? twin : -1 - alike[0];
    is_last[alike[alike.size - 1]] = true, any_new |= twin < 0;
  });

  std::unordered_map<i64, i64> last_seen;
  std::unordered_map<i64, double> gone;
  std::vector<Contender> exempt;
  if (any_new) exempt = contenders(ledger, tree, count, freed, threshold);
  last_seen.reserve(exempt.size());
  for (Contender& held : exempt) last_seen[held.item] = held.arrival;
  auto is_higher = [](const Contender& a, const Contender& b) { return b < a; };
  std::priority_queue<Contender, std::vector<Contender>, decltype(is_higher)> competing(is_higher);
  size_t oldest = 0;
  for (i64 i = 0; any_new && i < count; i++) {
    i64 kind = kinds[i], now = ledger.arrived + i;
    bool needs_slot = gone.erase(kind) || (kind < 0 && !last_seen.count(kind));
    last_seen[kind] = now;
    exempt.push_back({keys[i], now, kind});
    while (oldest < exempt.size() && exempt[oldest].arrival <= now - window) {
      competing.push(exempt[oldest++]);
    }
    for (; needs_slot; competing.pop()) {
      check_bounds(!competing.empty());
      if (const Contender& lowest = competing.top(); last_seen[lowest.item] == lowest.arrival) {
        gone[lowest.item] = lowest.key, needs_slot = false;
      }
    }
  }

  double highest = -INFINITY;
  std::vector<i64> vacated;
  for (auto [kind, key] : gone) {
    highest = std::max(highest, key);
    if (kind >= 0) vacated.push_back(kind);
  }
  std::sort(vacated.begin(), vacated.end(), [&](i64 a, i64 b) {
    return std::pair(a < ledger.size, a) < std::pair(b < ledger.size, b);
  });
  for (i64 i = 0, next = 0; i < count; i++) {
    bool stays = is_last[i] && !gone.count(kinds[i]);
    slots[i] = !stays ? -1 : kinds[i] >= 0 ? kinds[i] : span_of(vacated)[next++];
  }
  return tuple_of(slots, highest);
}
KERNEL(place_merged);

}  // namespace rlblocks
