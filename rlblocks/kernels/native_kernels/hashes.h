// The twin of torch_kernels/hashes.py.
#pragma once
#include "randomness.h"

namespace rlblocks {

struct HashChains : Twin {
  using Twin::Twin;
  Span<double> keys = get<Tensor<double>>("keys");
  Span<i64> heads = get<Tensor<i64>>("heads");
  Span<i64> later = get<Tensor<i64>>("later"), earlier = get<Tensor<i64>>("earlier");
  i64& stale = scalar<i64>("stale");
};

inline u64 split_mix(u64 bits) {
  bits = (bits ^ bits >> 30) * MIX_1;
  bits = (bits ^ bits >> 27) * MIX_2;
  return bits ^ bits >> 31;
}

// Adds one value's words to the sums of its rows. Returns how many words a row has had by then.
inline u64 add_words(Span<char> bytes, bool flags, u64 place, Span<u64> sums) {
  i64 width = sums.size ? bytes.size / sums.size : 0;
  for (i64 row = 0; row < sums.size; row++) {
    const char* data = bytes.part(row * width, width).data;
    u64 sum = 0, salt = place * GOLDEN;
    auto add = [&](i64 start, i64 count) {
      u64 word = 0;
      std::memcpy(&word, data + start, count);
      if (flags) {  // any byte but 0 is a 1
        constexpr u64 LOW = 0x7F7F7F7F7F7F7F7F;
        word = ((((word & LOW) + LOW) | word) & ~LOW) >> 7;
      }
      sum += split_mix(split_mix(word + GOLDEN) + (salt += GOLDEN));
    };
    for (i64 start = 0; start + 8 <= width; start += 8) add(start, 8);
    if (width % 8) add(width - width % 8, width % 8);
    sums[row] += sum;
  }
  return place + u64(width + 7) / 8;
}

inline New<double> hash_rows(PyObject*, PyObject* values, i64 count) {
  New<double> hashes(count);
  std::vector<u64> sums(count);
  u64 place = 0;
  for (Ref& value : items(values)) {
    if (PyObject_CheckBuffer(value)) {
      Py_buffer array;
      if (PyObject_GetBuffer(value, &array, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) throw Raised{};
      Span<char> bytes{static_cast<char*>(array.buf), array.len};
      place = add_words(bytes, array.format && array.format[0] == '?', place, span_of(sums));
      PyBuffer_Release(&array);
    } else {
      std::optional<View> view = View::of(value);
      if (!view || !view->is_contiguous() || !view->shape.size || view->shape[0] != count)
        throw Unusual{};
      Span<char> bytes{view->data, view->count * item_bytes(view->dtype)};
      place = add_words(bytes, view->dtype == dtype_of<Flag>(), place, span_of(sums));
    }
  }
  for (i64 i = 0; i < count; i++) hashes[i] = double(sums[i] >> 11);
  return hashes;
}
KERNEL(hash_rows);

// The same for equal keys, and in an order that holds for NaN too.
inline u64 bits_of(double key) {
  u64 bits;
  key += 0.0;
  std::memcpy(&bits, &key, sizeof key);
  return bits;
}

inline i64 bucket_of(const HashChains& chains, double key) {
  return i64(split_mix(bits_of(key)) & u64(chains.heads.size - 1));
}

inline void refile(const Ledger& ledger, HashChains& chains, i64 slot) {
  check_bounds(u64(slot) <= u64(ledger.capacity));
  i64 entry = slot + 1, later = chains.later[entry];
  if (i64 earlier = std::exchange(chains.earlier[entry], 0)) {
    chains.earlier[later] = earlier;
    (earlier > 0 ? chains.later[earlier] : chains.heads[-1 - earlier]) = later;
  }
  if (slot == ledger.capacity || ledger.arrivals[slot] < 0) return;
  i64 bucket = bucket_of(chains, chains.keys[slot]);
  later = chains.later[entry] = std::exchange(chains.heads[bucket], entry);
  chains.earlier[entry] = -1 - bucket, chains.earlier[later] = entry;
}

inline void rehash(Ledger& ledger, HashChains& chains, Tensor<i64> slots, Tensor<double> keys) {
  for (i64 i = 0; i < slots.size; i++) {
    if (keys) chains.keys[slots[i]] = keys[i];
    prefetch(&chains.heads[bucket_of(chains, chains.keys[slots[i]])]);
    prefetch(&chains.later[slots[i]]), prefetch(&chains.earlier[slots[i]]);
  }
  for (i64 slot : slots) refile(ledger, chains, slot);
}
KERNEL(rehash);

inline i64 first_entry(const Ledger& ledger, HashChains& chains, double key) {
  if (std::exchange(chains.stale, 0)) {
    for (i64 slot = 0; slot < ledger.capacity; slot++) refile(ledger, chains, slot);
  }
  return chains.heads[bucket_of(chains, key)];
}

inline i64 newest_with(const Ledger& ledger, HashChains& chains, double key) {
  i64 found = -1, newest = -1;
  for (i64 entry = first_entry(ledger, chains, key); entry; entry = chains.later[entry]) {
    if (chains.keys[entry - 1] == key && ledger.arrivals[entry - 1] > newest) {
      found = entry - 1, newest = ledger.arrivals[found];
    }
  }
  return found;
}

inline New<i64> look_up(Ledger& ledger, HashChains& chains, PyObject* given) {
  View view = view_of(given);
  Reals keys(view);
  New<i64> slots(view.shape);
  for (i64 i = 0; i < keys.size; i++) prefetch(&chains.heads[bucket_of(chains, keys[i])]);
  for (i64 i = 0; i < keys.size; i++) slots[i] = newest_with(ledger, chains, keys[i]);
  return slots;
}
KERNEL(look_up);

// Calls `visit` with the positions of each set of equal `keys`, in rising order.
template <class Visit>
void visit_alike(Reals keys, Visit visit) {
  std::vector<i64> order(keys.size);
  std::iota(order.begin(), order.end(), 0);
  auto bits = [&](i64 i) { return bits_of(keys[i]); };
  std::sort(order.begin(), order.end(),
            [&](i64 a, i64 b) { return std::pair(bits(a), a) < std::pair(bits(b), b); });
  for (i64 start = 0, stop = 0; start < keys.size; start = stop) {
    while (stop < keys.size && bits(order[stop]) == bits(order[start])) stop++;
    visit(span_of(order).part(start, stop - start));
  }
}

// Rows on the CPU have no mask.
inline New<double> merge_alike(Ledger& ledger, HashChains& chains, Tensor<double> column,
                               Reals keys, Reals own, PyObject*, bool add) {
  New<double> merged(keys.size);
  visit_alike(keys, [&](Span<i64> alike) {
    double all = add ? 0 : -INFINITY;
    auto take_in = [&](double value) {  // a NaN stays, so that it is refused
      all = add ? all + value : value > all || value != value ? value : all;
    };
    for (i64 i : alike) take_in(own ? own[i] : 1);
    if (i64 twin = newest_with(ledger, chains, keys[alike[0]]); twin >= 0) take_in(column[twin]);
    for (i64 i : alike) merged[i] = all;
  });
  return merged;
}
KERNEL(merge_alike);

// A long list is slower to walk than the keys are to read.
inline i64 count_with(const Ledger& ledger, HashChains& chains, double key) {
  constexpr i64 SLOTS_A_HOP = 256;
  i64 entry = first_entry(ledger, chains, key), count = 0;
  for (i64 hops = 8 + ledger.size / SLOTS_A_HOP; entry && hops--; entry = chains.later[entry]) {
    count += chains.keys[entry - 1] == key;
  }
  if (!entry) return count;
  const double* keys = chains.keys.part(0, ledger.size).data;
  const i64* arrivals = ledger.arrivals.part(0, ledger.size).data;
  count = 0;
  for (i64 slot = 0; slot < ledger.size; slot++)
    count += (keys[slot] == key) & (arrivals[slot] >= 0);
  return count;
}

inline New<i64> count_twins(Ledger& ledger, HashChains& chains, Reals keys, PyObject*,
                            bool newcomers) {
  New<i64> twins(keys.size);
  visit_alike(keys, [&](Span<i64> alike) {
    i64 all = count_with(ledger, chains, keys[alike[0]]) + (newcomers ? alike.size : 0);
    for (i64 i : alike) twins[i] = std::max<i64>(all - 1, 0);
  });
  return twins;
}
KERNEL(count_twins);

}  // namespace rlblocks
