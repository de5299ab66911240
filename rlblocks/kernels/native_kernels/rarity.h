// The twin of torch_kernels/rarity.py, for Euclidean distances.
#pragma once
#include "hashes.h"

namespace rlblocks {

constexpr i64 PROBES = 16;
constexpr double RADIUS[] = {0.1, 0.3};

inline double stride_of(const Ledger& ledger, i64 count) {
  return std::max(double(ledger.size) / double(count), 1.0);
}

inline New<i64> evenly_spaced(Ledger& ledger, Tensor<double> offsets, i64 count) {
  New<i64> slots(count);
  double stride = stride_of(ledger, count), offset = offsets[0];
  for (i64 i = 0; i < count; i++) {
    slots[i] = std::min(i64((double(i) + offset) * stride), ledger.capacity - 1);
  }
  return slots;
}
KERNEL(evenly_spaced);

// The rows that others are compared with. They lie by axis, so that loops along them vectorise.
struct Sample {
  std::vector<Span<float>> rows;
  std::vector<double> hashes, counts;  // the second: how many rows each stands for
  std::vector<float> axes, squares;

  explicit Sample(i64 most) { rows.reserve(most), hashes.reserve(most), counts.reserve(most); }
  void add(Span<float> row, double hash, double count) {
    rows.push_back(row), hashes.push_back(hash), counts.push_back(count);
  }
  void lay_out(i64 length) {
    size_t size = rows.size();
    axes.resize(size * length), squares.resize(size);
    for (size_t j = 0; j < size; j++) {
      for (i64 k = 0; k < length; k++) axes[k * size + j] = rows[j][k];
    }
  }
  // Sets `squares` to those of the distances to `vector`.
  void measure(Span<float> vector) {
    size_t size = rows.size();
    std::fill(squares.begin(), squares.end(), 0.f);
    const float* axis = axes.data();
    for (float own : vector) {
      for (size_t j = 0; j < size; j++) squares[j] += (axis[j] - own) * (axis[j] - own);
      axis += size;
    }
  }
  template <class Term>
  double sum(Term term) {
    double lanes[8] = {};
    size_t j = 0;
    for (; j + 8 <= rows.size(); j += 8) {
      for (size_t k = 0; k < 8; k++) lanes[k] += term(j + k);
    }
    for (; j < rows.size(); j++) lanes[0] += term(j);
    return std::accumulate(lanes, lanes + 8, 0.0);
  }
};

// One radius for all rows, from probes among the sample. NaN if a distance is not finite.
inline double radius_of(Sample& sample, double total) {
  float nearest[PROBES];
  double mean = 0, end = sample.counts[0];
  for (size_t probe = 0, at = 0; probe < PROBES; probe++) {
    while (end < (double(probe) + 0.5) / PROBES * total && at + 1 < sample.rows.size()) {
      end += sample.counts[++at];
    }
    sample.measure(sample.rows[at]);
    mean += sample.sum([&](size_t j) { return sample.counts[j] * std::sqrt(sample.squares[j]); });
    float least = INFINITY;
    for (size_t j = 0; j < sample.rows.size(); j++) {
      if (sample.squares[j] < least && sample.hashes[j] != sample.hashes[at]) {
        least = sample.squares[j];
      }
    }
    nearest[probe] = least;
  }
  mean /= PROBES * std::max(total, 1.0);
  if (!std::isfinite(mean)) return NAN;
  std::sort(nearest, nearest + PROBES);
  double usual = std::sqrt(nearest[PROBES / 2]);
  return std::max(std::clamp(usual, RADIUS[0] * mean, RADIUS[1] * mean), 1e-30);
}

inline New<double> rarity(Ledger& ledger, HashChains& chains, Tensor<float> vectors,
                          Tensor<double> hashes, Tensor<i64> twins, PyObject*, i64 step,
                          Tensor<i64> slots, Tensor<float> others) {
  check_bounds(vectors.shape[1] == others.shape[1]);
  Sample sample(slots.size + 1);
  for (i64 slot : slots) prefetch(&ledger.arrivals[slot]), prefetch(&chains.keys[slot]);
  double stride = stride_of(ledger, slots.size);
  for (i64 j = 0; j < slots.size; j++) {
    if (ledger.arrivals[slots[j]] >= 0) sample.add(others.row(j), chains.keys[slots[j]], stride);
  }
  for (i64 i = 0; step > 0 && i < hashes.size; i += step) {
    sample.add(vectors.row(i), hashes[i], double(step));
  }
  sample.lay_out(vectors.shape[1]);
  double total = std::accumulate(sample.counts.begin(), sample.counts.end(), 0.0);
  double radius = sample.rows.empty() ? 1 : radius_of(sample, total);
  double scale = double(ledger.capacity) / std::max(total - 1, 1.0);
  New<double> scores(hashes.size);
  for (i64 i = 0; i < hashes.size; i++) {
    sample.measure(vectors.row(i));
    double neighbours = sample.sum([&, own = hashes[i]](size_t j) {
      double edge = std::sqrt(sample.squares[j]) / radius;
      edge *= edge, edge *= edge, edge *= edge, edge *= edge;
      return sample.counts[j] * (sample.hashes[j] != own ? 1.0 : 0.0) / (1 + edge);
    });
    scores[i] = float(1 / ((1 + scale * double(twins[i])) * (1 + scale * neighbours)));
  }
  return scores;
}
KERNEL(rarity);

}  // namespace rlblocks
