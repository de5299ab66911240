// The twin of torch_kernels/sums.py.
#pragma once
#include "randomness.h"

namespace rlblocks {

constexpr double LEAST_MASS = 1e-300, FAINT_MASS = 1e-280, MOST_MASS = 1e290;
constexpr i64 WALKED_TOGETHER =
    64;  // paths whose cache misses overlap, and whose nodes stay cached

template <class T>
const T* children_of(Span<T> level, i64 node) {
  check_bounds(u64(node) < u64(level.size) / FAN_OUT);
  return level.data + node * FAN_OUT;
}

template <class T>
void prefetch_children(Span<T> level, i64 node) {
  const T* children = children_of(level, node);
  prefetch(children), prefetch(children + FAN_OUT / 2);
}

inline double least_of(const double* masses) {
  double least = INFINITY;
  for (i64 k = 0; k < FAN_OUT; k++) {
    least = std::min(least, masses[k] > LEAST_MASS ? masses[k] : double(INFINITY));
  }
  return least;
}

// The second half of `set_masses`, once the leaves have theirs.
inline void sum_above(SumTree& tree, Span<i64> slots) {
  for (size_t level = 1; level < tree.sums.size(); level++) {
    Span<double> below = tree.sums[level - 1], sums = tree.sums[level];
    i64 nodes = below.size / FAN_OUT, previous = -1;
    for (i64 i = 0; i < std::min(slots.size, nodes); i++) {
      i64 node = nodes <= slots.size ? i : slots[i] >> 4 * level;
      if (node == std::exchange(previous, node)) continue;
      const double* masses = children_of(below, node);
      double lanes[4];
      for (i64 k = 0; k < 4; k++) {
        lanes[k] = (masses[k] + masses[k + 4]) + (masses[k + 8] + masses[k + 12]);
      }
      sums[node] = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
      if (tree.minima.empty()) continue;
      tree.minima[level - 1][node] =
          least_of(level == 1 ? masses : children_of(tree.minima[level - 2], node));
    }
  }
}

inline void weigh(SumTree& tree, Tensor<i64> slots, Tensor<Flag> gate, double alpha, double eps,
                  double unit) {
  Span<double> leaves = tree.sums[0];
  for (i64 start = 0; start < slots.size; start += WALKED_TOGETHER) {
    Span<i64> part = slots.part(start, std::min(WALKED_TOGETHER, slots.size - start));
    for (i64 slot : part) {
      prefetch(&tree.values[slot]);
      prefetch_children(leaves, slot / FAN_OUT);
      prefetch_children(tree.sums[1], slot / (FAN_OUT * FAN_OUT));
    }
    for (i64 slot : part) {
      double base = tree.values[slot] + eps, mass = 0;
      if (slot != tree.count && (!gate || gate[slot])) {
        mass = alpha == 1 ? base / unit : std::pow(base / unit, alpha);
        mass = base == 0 && alpha != 0 ? LEAST_MASS
               : mass > FAINT_MASS     ? std::min(mass, MOST_MASS)
                                       : FAINT_MASS;
      }
      leaves[slot] = mass;
    }
    sum_above(tree, part);
  }
}
KERNEL(weigh);

// Which of four masses `target` falls in, with no branch. It becomes the target within that one.
inline i64 pick(const double* masses, double& target) {
  // Compilers would turn a choice of the start into a branch, and a table on the stack is slow.
  static constexpr double PASSED[] = {0, 0, 0, 1, 1, 1};
  double two = masses[0] + masses[1], three = two + masses[2];
  target = std::min(target, three + masses[3]);  // a parent's sum may round above these
  i64 picked = i64(masses[0] < target) + i64(two < target) + i64(three < target);
  const double* passed = PASSED + picked;
  target -= masses[0] * passed[2] + masses[1] * passed[1] + masses[2] * passed[0];
  return picked;
}

// Uses up the fractions. Each level is walked for many at a time, four of its children at first.
inline void find(const SumTree& tree, Span<double> fractions, Span<i64> slots) {
  double total = tree.total();
  for (i64 start = 0; start < fractions.size; start += WALKED_TOGETHER) {
    i64 count = std::min(WALKED_TOGETHER, fractions.size - start);
    Span<double> targets = fractions.part(start, count);
    Span<i64> nodes = slots.part(start, count);
    for (i64 i = 0; i < count; i++) targets[i] *= total, nodes[i] = 0;
    for (size_t level = tree.sums.size(); level--;) {
      Span<double> sums = tree.sums[level], below = tree.sums[level ? level - 1 : 0];
      for (i64 i = 0; i < count; i++) {
        const double* mass = children_of(sums, nodes[i]);
        double fours[4];
        for (double& four : fours) four = (mass[0] + mass[2]) + (mass[1] + mass[3]), mass += 4;
        nodes[i] = nodes[i] * FAN_OUT + 4 * pick(fours, targets[i]);
      }
      for (i64 i = 0; i < count; i++) {
        nodes[i] += pick(sums.data + nodes[i], targets[i]);
        if (level) prefetch_children(below, nodes[i]);
      }
    }
  }
}

inline std::vector<double> spread(Ledger& ledger, i64 count, bool stratified) {
  std::vector<i64> parts = random_order(ledger, stratified ? count : 0);
  std::vector<double> fractions(count);
  for (i64 i = 0; i < count; i++) {
    fractions[i] = 1 - next_random(ledger);
    if (stratified) fractions[i] = (fractions[i] + double(parts[i])) / double(count);
  }
  return fractions;
}

inline New<float> importance(const SumTree& tree, Span<i64> slots, double beta) {
  New<float> weights(slots.size);
  Span<double> leaves = tree.sums[0];
  double least = INFINITY;
  if (tree.minima.empty()) {
    for (i64 slot : slots) least = std::min(least, leaves[slot]);
  } else {
    least = least_of(children_of(tree.minima.back(), 0));
  }
  for (i64 i = 0; i < slots.size; i++) {
    double mass = leaves[slots[i]], ratio = std::min(least, mass) / mass;
    bool single = ratio > 1e-3;  // where float32 is exact enough, and twice as fast
    weights[i] = single ? std::pow(float(ratio), float(beta)) : float(std::pow(ratio, beta));
  }
  return weights;
}

inline New<double> probabilities(SumTree& tree, Tensor<i64> slots) {
  New<double> chances(slots.shape);
  double total = std::max(tree.total(), LEAST_MASS);
  for (i64 i = 0; i < slots.size; i++) {
    chances[i] = u64(slots[i]) < u64(tree.count) ? tree.sums[0][slots[i]] / total : 0;
  }
  return chances;
}
KERNEL(probabilities);

inline New<i64> draw_slots(Ledger& ledger, SumTree& tree, i64 count, bool stratified) {
  New<i64> slots(count);
  std::vector<double> fractions = spread(ledger, count, stratified);
  find(tree, span_of(fractions), slots);
  return slots;
}
KERNEL(draw_slots);

inline Ref draw(Ledger& ledger, SumTree& tree, i64 count, bool stratified, double beta) {
  New<i64> slots = draw_slots(ledger, tree, count, stratified);
  New<float> weights = importance(tree, slots, beta);
  return tuple_of(std::move(slots), std::move(weights));
}
KERNEL(draw);

inline double total(SumTree& tree) { return tree.total(); }
KERNEL(total);

inline New<float> ones(PyObject*, i64 count) {
  New<float> weights(count);
  std::fill(weights.begin(), weights.end(), 1.f);
  return weights;
}
KERNEL(ones);

inline New<double> repeat_highest(PyObject*, Priorities& column, i64 count) {
  New<double> priorities(count);
  std::fill(priorities.begin(), priorities.end(), column.highest);
  return priorities;
}
KERNEL(repeat_highest);

inline i64 fan_out(PyObject*, PyObject*) { return FAN_OUT; }
KERNEL(fan_out);

}  // namespace rlblocks
