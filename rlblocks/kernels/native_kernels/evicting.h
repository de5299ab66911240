// The twin of torch_kernels/evicting.py.
#pragma once
#include "randomness.h"

namespace rlblocks {

inline New<i64> number_rows(Ledger& ledger, i64 count) {
  New<i64> arrivals(count);
  std::iota(arrivals.begin(), arrivals.end(), ledger.arrived);
  return arrivals;
}
KERNEL(number_rows);

inline New<i64> ring_slots(Ledger& ledger, i64 count) {
  New<i64> slots(count);
  i64 next = modulo(ledger.arrived - ledger.origin, ledger.capacity);
  for (i64& slot : slots) {
    slot = next++;
    if (next == ledger.capacity) next = 0;
  }
  return slots;
}
KERNEL(ring_slots);

// The `number`-th of `empty_slots`.
inline i64 empty_slot(const Ledger& ledger, i64 number, Span<i64> freed) {
  i64 room = ledger.size + number;
  return room < ledger.capacity ? room : freed ? freed[room - ledger.capacity] : ledger.capacity;
}

inline New<i64> reservoir_slots(Ledger& ledger, i64 count, i64 run, Tensor<i64> freed) {
  check_bounds(run > 0);
  New<i64> slots(count);
  for (i64 i = 0, taken = 0; i < count; i++) {
    i64 arrival = ledger.arrived + i, number = arrival / run;
    i64 slot = empty_slot(ledger, taken, freed);
    double chance = hashed(ledger, 0, number);
    if (slot >= ledger.capacity) {
      slot = i64(chance * double(number + 1)) * run + arrival % run;
    } else if (slot < ledger.size || chance < ledger.fill_rate) {
      taken++;
    } else {
      slot = -1;
    }
    slots[i] = slot < ledger.capacity ? slot : -1;
  }
  return slots;
}
KERNEL(reservoir_slots);

}  // namespace rlblocks
