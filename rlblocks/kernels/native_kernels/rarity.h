// The twin of torch_kernels/rarity.py.
#pragma once
#include "hashes.h"
#include "storage.h"

namespace rlblocks {

constexpr i64 PROBES = 16;
constexpr i64 LONGEST = 256;  // numbers in a vector: for more, torch's matrix product is faster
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

// float32 `[n, d]`, of all the numbers in each row of tensors `[n, ...]`.
class Vectors {
 public:
  i64 length = 0;

  explicit Vectors(PyObject* tensors) : tensors_(items(tensors)) {
    std::vector<Field> parts;
    for (Ref& tensor : tensors_) {
      std::optional<View> view = View::of(tensor);
      if (!view || !view->shape.size) throw Unusual{};
      i64 numbers = view->row_bytes / item_bytes(view->dtype);
      parts.push_back({nullptr, nullptr, *view, view->shape[0], numbers});
      length += numbers;
      if (!parts.back().holds_reals() || length > LONGEST) throw Unusual{};
    }
    const Field& first = span_of(parts)[0];
    if (parts.size() == 1 && first.rows.holds<float>()) {
      values_ = Tensor<float>(first.rows);
      return;
    }
    joined_.resize(size_t(product(first.count, length)));
    values_ = span_of(joined_);
    for (i64 i = 0; i < first.count; i++) {
      float* to = row(i).data;
      for (const Field& part : parts) {
        if (part.is_float) std::memcpy(to, part.at(i), size_t(4 * part.numbers));
        for (i64 k = 0; !part.is_float && k < part.numbers; k++)
          to[k] = float(part.real(part.at(i), k));
        to += part.numbers;
      }
    }
  }
  Span<float> row(i64 at) const { return values_.part(at * length, length); }

 private:
  std::vector<Ref> tensors_;
  std::vector<float> joined_;
  Span<float> values_;
};

// Runs `loops` on vectors of twice the width where the processor has them, with the same results.
#if defined(__x86_64__) && defined(__linux__)
template <class Loops>
__attribute__((target("avx2"), flatten)) void with_avx2(Loops loops) {
  loops();
}
template <class Loops>
void widely(Loops loops) {
  __builtin_cpu_supports("avx2") ? with_avx2(loops) : loops();
}
#else
template <class Loops>
void widely(Loops loops) {
  loops();
}
#endif

// The rows that others are compared with. They lie by axis, so that loops along them vectorise.
struct Sample {
  std::vector<Span<float>> rows;
  std::vector<double> hashes, counts;  // the second: how many rows each stands for
  std::vector<float> axes, squares;
  std::vector<double> terms;
  size_t pitch = 0;  // from one axis to the next

  explicit Sample(i64 most) { rows.reserve(most), hashes.reserve(most), counts.reserve(most); }
  void add(Span<float> row, double hash, double count) {
    rows.push_back(row), hashes.push_back(hash), counts.push_back(count);
  }
  void lay_out(i64 length) {
    size_t size = rows.size();
    pitch = (size + 15) / 16 * 16 + 16;  // or the axes would compete for a few sets of the cache
    axes.resize(pitch * length), squares.resize(size), terms.resize(size);
    for (size_t j = 0; j < size; j += 4) {  // four rows at a time, which the compiler transposes
      const float* four[4];
      for (size_t i = 0; i < 4; i++) four[i] = rows[std::min(j + i, size - 1)].part(0, length).data;
      for (i64 k = 0; k < length; k++) {
        float column[] = {four[0][k], four[1][k], four[2][k], four[3][k]};
        std::memcpy(&axes[k * pitch + j], column, sizeof column);
      }
    }
  }
  // Sets `squares` to those of the distances to `vector`.
  void measure(Span<float> vector) {
    size_t size = rows.size();
    std::fill(squares.begin(), squares.end(), 0.f);
    const float* axis = axes.data();
    i64 k = 0;
    for (; k + 4 <= vector.size; k += 4, axis += 4 * pitch) {
      float own[] = {vector[k], vector[k + 1], vector[k + 2], vector[k + 3]};
      auto square = [&](size_t j, size_t at) {
        return (axis[at * pitch + j] - own[at]) * (axis[at * pitch + j] - own[at]);
      };
      for (size_t j = 0; j < size; j++) {
        squares[j] += (square(j, 0) + square(j, 1)) + (square(j, 2) + square(j, 3));
      }
    }
    for (float own : vector.part(k, vector.size - k)) {
      for (size_t j = 0; j < size; j++) squares[j] += (axis[j] - own) * (axis[j] - own);
      axis += pitch;
    }
  }
  template <class Term>
  double sum(Term term) {
    size_t size = rows.size();
    for (size_t j = 0; j < size; j++) terms[j] = term(j);
    for (; size > 1; size -= size / 2) {  // by halves, as one long sum would not vectorise
      for (size_t j = 0; j < size / 2; j++) terms[j] += terms[size - size / 2 + j];
    }
    return size ? terms[0] : 0;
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
    int32_t least = 0x7F800000;  // infinity: such floats are in the order of their bits
    const char* bits = reinterpret_cast<const char*>(sample.squares.data());
    for (size_t j = 0; j < sample.rows.size(); j++) {
      int32_t twin = sample.hashes[j] == sample.hashes[at] ? INT32_MAX : 0;
      least = std::min(least, load<int32_t>(bits + 4 * j) | twin);
    }
    std::memcpy(&nearest[probe], &least, 4);
  }
  mean /= PROBES * std::max(total, 1.0);
  if (!std::isfinite(mean)) return NAN;
  std::sort(nearest, nearest + PROBES);
  double usual = std::sqrt(nearest[PROBES / 2]);
  return std::max(std::clamp(usual, RADIUS[0] * mean, RADIUS[1] * mean), 1e-30);
}

inline New<double> rarity(Ledger& ledger, HashChains& chains, PyObject* own_parts,
                          Tensor<double> hashes, Tensor<i64> twins, PyObject*, i64 step,
                          Tensor<i64> slots, PyObject* their_parts, PyObject* distance) {
  if (distance != Py_None) throw Unusual{};
  Vectors vectors(own_parts), others(their_parts);
  check_bounds(vectors.length == others.length);
  Sample sample(slots.size + 1);
  for (i64 slot : slots) prefetch(&ledger.arrivals[slot]), prefetch(&chains.keys[slot]);
  double stride = stride_of(ledger, slots.size);
  for (i64 j = 0; j < slots.size; j++) {
    if (ledger.arrivals[slots[j]] >= 0) sample.add(others.row(j), chains.keys[slots[j]], stride);
  }
  for (i64 i = 0; step > 0 && i < hashes.size; i += step) {
    sample.add(vectors.row(i), hashes[i], double(step));
  }
  double total = std::accumulate(sample.counts.begin(), sample.counts.end(), 0.0);
  double scale = double(ledger.capacity) / std::max(total - 1, 1.0);
  New<double> scores(hashes.size);
  widely([&] {
    sample.lay_out(vectors.length);
    double per_radius = sample.rows.empty() ? 1 : 1 / radius_of(sample, total);
    for (i64 i = 0; i < hashes.size; i++) {
      sample.measure(vectors.row(i));
      double neighbours = sample.sum([&, own = hashes[i]](size_t j) {
        double edge = std::sqrt(sample.squares[j]) * per_radius;
        edge *= edge, edge *= edge, edge *= edge, edge *= edge;
        double count = sample.counts[j];
        return (sample.hashes[j] != own ? count : 0) / (1 + edge);
      });
      scores[i] = float(1 / ((1 + scale * double(twins[i])) * (1 + scale * neighbours)));
    }
  });
  return scores;
}
KERNEL(rarity);

}  // namespace rlblocks
