// The twin of torch_kernels/tallies.py. Rows on the CPU have no mask.
#pragma once
#include "hashes.h"
#include "sums.h"

namespace rlblocks {

inline New<double> count_steps(Ledger& ledger, HashChains& chains, Reals hashes, PyObject*,
                               Priorities& steps, Priorities& keys, Reals given, i64 window) {
  New<double> counts(hashes.size);
  double threshold = given[0];
  visit_alike(hashes, [&](Span<i64> alike) {
    double count = double(alike.size);
    if (i64 twin = newest_with(ledger, chains, hashes[alike[0]]); twin >= 0) {
      count += steps.values[twin];
      if (ledger.arrivals[twin] < ledger.arrived - window && keys.values[twin] > threshold) {
        count += std::max(1 / (1 - threshold) - steps.values[twin], 0.0);
      }
    }
    for (i64 i : alike) counts[i] = count;
  });
  return counts;
}
KERNEL(count_steps);

inline New<double> count_recent(Ledger& ledger, HashChains& chains, Reals hashes, PyObject*,
                                Priorities& recent, i64 window) {
  New<double> counts(hashes.size);
  visit_alike(hashes, [&](Span<i64> alike) {
    i64 twin = newest_with(ledger, chains, hashes[alike[0]]);
    double count = twin < 0 ? 0 : recent.values[twin];
    i64 then = twin < 0 ? 0 : ledger.arrivals[twin];
    for (i64 i : alike) {
      i64 gap = ledger.arrived + i - std::exchange(then, ledger.arrived + i);
      counts[i] = count = 1 + std::max(1 - double(gap) / double(window), 0.0) * count;
    }
  });
  return counts;
}
KERNEL(count_recent);

inline New<double> weigh_by_steps(Ledger& ledger, Tensor<i64> slots, SumTree& drawn_by,
                                  SlotSet& newer, SlotSet& older, double share, i64 window,
                                  SumTree& steps, Priorities* recent, Priorities* keys,
                                  Reals given) {
  New<double> weights(slots.shape);
  bool has_history = recent && keys && given;
  double newest_count = newer.tree.total(), count = newest_count + older.tree.total();
  double total = steps.total(), threshold = has_history ? given[0] : 0, p = 1 - threshold;
  if (has_history && total == count) return std::fill(weights.begin(), weights.end(), 1), weights;
  double newest_share = share * std::min(newest_count, 1.0);
  double by_mass = (1 - newest_share) / std::max(drawn_by.total(), LEAST_MASS);
  double by_age = newest_share / std::max(newest_count, 1.0);
  double span = double(std::max<i64>(std::min(ledger.arrived, window), 1));
  double expected =
      std::min(p * double(ledger.arrived) + threshold * span, p * total + threshold * count);
  expected = std::max({expected, p * total, count, 1.0});
  double of_whole = (1 - newest_share) / expected, of_newest = newest_share / span;
  for (i64 i = 0; i < slots.size; i++) {
    i64 slot = std::clamp<i64>(slots[i], 0, ledger.capacity);
    bool is_newest = newer.flags[slot];
    double wanted = steps.sums[0][slot];
    if (has_history) {
      double lately = std::max(recent->values[slot], 0.0) * is_newest;
      double whole = p * wanted + threshold * lately;
      if (!is_newest && whole < 1 && keys->values[slot] > threshold) whole = 1;
      wanted = of_whole * whole + of_newest * lately;
    } else {
      wanted /= std::max(total, LEAST_MASS);
    }
    weights[i] = wanted / (by_mass * drawn_by.sums[0][slot] + by_age * is_newest);
  }
  return weights;
}
KERNEL(weigh_by_steps);

}  // namespace rlblocks
