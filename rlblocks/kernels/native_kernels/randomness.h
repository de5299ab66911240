// The twin of torch_kernels/randomness.py.
#pragma once
#include <numeric>

#include "structures.h"

namespace rlblocks {

constexpr u64 GOLDEN = 0x9E3779B97F4A7C15, MIX_1 = 0xBF58476D1CE4E5B9, MIX_2 = 0x94D049BB133111EB;

// As Python's `%`.
inline i64 modulo(i64 number, i64 divisor) {
  check_bounds(divisor > 0);
  i64 rest = number % divisor;
  return rest < 0 ? rest + divisor : rest;
}

// The shifts keep the sign, as torch's do.
inline i64 mix(u64 bits) {
  bits = (u64(i64(bits) >> 30) ^ bits) * MIX_1;
  return i64((u64(i64(bits) >> 27) ^ bits) * MIX_2);
}

inline double unit(u64 bits) { return 0.5 + double(mix(bits) >> 11) * 0x1p-53; }

// Takes the stream's next number, as bits for `unit`.
inline u64 claim(Ledger& ledger) {
  u64 bits = u64(ledger.draws);
  ledger.draws = i64(bits + GOLDEN);
  return bits;
}
inline double next_random(Ledger& ledger) { return unit(claim(ledger)); }
inline double second_of_pair(u64 bits) { return unit(bits + MIX_1); }

// The order that sorts the second numbers of the next `count` pairs, which stay to be claimed.
// They are uniform, so sorting them into buckets leaves next to nothing to do.
inline std::vector<i64> random_order(const Ledger& ledger, i64 count) {
  std::vector<double> numbers(count);
  std::vector<i64> sorted(count), buckets(2 * count + 1);
  Span<double> keys = span_of(numbers);
  Span<i64> order = span_of(sorted), starts = span_of(buckets);
  auto bucket = [&](i64 i) { return i64(keys[i] * double(2 * count)); };
  for (i64 i = 0; i < count; i++) {
    keys[i] = second_of_pair(u64(ledger.draws) + u64(i) * GOLDEN);
    starts[bucket(i) + 1]++;
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (i64 i = 0; i < count; i++) order[starts[bucket(i)]++] = i;
  for (i64 i = 1; i < count; i++) {
    for (i64 at = i; at && keys[order[at - 1]] > keys[order[at]]; at--) {
      std::swap(order[at - 1], order[at]);
    }
  }
  return sorted;
}

inline double hashed(const Ledger& ledger, i64 salt, i64 number) {
  return unit(u64(ledger.key) + u64(salt) + u64(number) * GOLDEN);
}

inline New<double> random(Ledger& ledger, i64 count) {
  New<double> numbers(count);
  for (double& number : numbers) number = next_random(ledger);
  return numbers;
}
KERNEL(random);

inline New<double> arrival_random(Ledger& ledger, i64 salt, i64 count) {
  New<double> numbers(count);
  for (i64 i = 0; i < count; i++) numbers[i] = hashed(ledger, salt, ledger.arrived + i);
  return numbers;
}
KERNEL(arrival_random);

inline New<i64> random_slots(Ledger& ledger, i64 count) {
  New<i64> slots(count);
  for (i64& slot : slots) slot = i64(next_random(ledger) * double(ledger.size));
  return slots;
}
KERNEL(random_slots);

// One epoch's order, by swap-or-not.
struct Shuffle {
  i64 size;
  std::vector<std::pair<u64, i64>> rounds;  // each one's bits, and its pivot

  Shuffle(const Ledger& ledger, i64 epoch, i64 length) : size(length) {
    u64 key = mix(u64(ledger.key) + u64(epoch) * GOLDEN);
    int count = 16;
    for (i64 rest = ledger.capacity; rest; rest >>= 1) count++;
    rounds.reserve(count);
    while (count--) {
      i64 bits = mix(key += GOLDEN);
      rounds.emplace_back(bits, modulo(bits >> 8, size));
    }
  }
  // Replaces positions by their slots.
  void apply(Span<i64> slots) const {
    for (auto [bits, pivot] : rounds) {
      for (i64& slot : slots) {
        i64 partner = pivot - slot + (pivot < slot ? size : 0);
        slot ^= (slot ^ partner) & (mix(bits + u64(std::max(slot, partner))) >> 63);
      }
    }
  }
};

struct Progress {
  i64 epoch, done, size;

  explicit Progress(Span<i64> from) : epoch(from[0]), done(from[1]), size(from[2]) {}
  bool is_over(const Ledger& ledger) const {
    return done < 0 || done >= size || size > ledger.size;
  }
  void renew(const Ledger& ledger, i64 epochs) {
    epoch = i64(u64(epoch) + u64(epochs)), done = 0, size = std::max<i64>(ledger.size, 1);
  }
  void save(Span<i64> to) const { to[0] = epoch, to[1] = done, to[2] = size; }
};

inline New<i64> shuffled_slots(Ledger& ledger, Tensor<i64> progress, i64 count) {
  Progress now(progress);
  New<i64> slots(count);
  for (i64 start = 0; start < count;) {
    if (now.is_over(ledger)) now.renew(ledger, 1);
    Span<i64> part = slots.part(start, std::min(count - start, now.size - now.done));
    for (i64& slot : part) slot = now.done++;
    Shuffle(ledger, now.epoch, now.size).apply(part);
    start += part.size;
  }
  now.save(progress);
  return slots;
}
KERNEL(shuffled_slots);

}  // namespace rlblocks
