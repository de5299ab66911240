// The twin of torch_kernels/placing.py.
#pragma once
#include "checks.h"

namespace rlblocks {

struct Admission {
  Span<i64> slots, ids;
  bool ring = false;
  i64 size = 0, first_arrival = 0;
};

// Fills in the slots and ids, unless one of the numbers `named` is no slot.
inline bool place(Ledger& ledger, PyObject* named, bool in_ring_order, bool fills_room,
                  Admission& admission) {
  Span<i64> slots = admission.slots, ids = admission.ids;
  i64 count = slots.size;
  std::optional<Tensor<i64>> given = integers(named, count);
  if (!given) return false;
  i64 capacity = ledger.capacity, size = ledger.size;
  i64 head = i64(u64(ledger.arrived - ledger.origin) % u64(capacity));
  bool ring = in_ring_order;
  for (i64 i = 0; i < count; i++, head = head + 1 < capacity ? head + 1 : 0) {
    i64 slot = (*given)[i];
    if (slot < -1 || slot >= capacity) return false;
    ring &= slot == head;
    bool enters = slot >= (fills_room ? ledger.size : 0) && size < capacity;
    slots[i] = enters ? size++ : slot < 0 ? capacity : slot;
  }
  if (count > 1 && !(ring && count <= capacity)) {
    for (i64 i = 0; i < count; i++) ledger.scratch[slots[i]] = int32_t(i);
    for (i64 i = 0; i < count; i++) {
      if (ledger.scratch[slots[i]] != int32_t(i)) slots[i] = capacity;
    }
  }
  for (i64 i = 0; i < count; i++) {
    i64 slot = slots[i], earlier = ledger.ids[slot];
    if (earlier < NO_ID) earlier ^= REMOVED;
    ids[i] = slot < capacity ? std::max(earlier + capacity, slot + ledger.least_new_id) : -1;
  }
  admission = {slots, ids, ring, size, ledger.arrived};
  return true;
}

inline Ref admit(Ledger& ledger, PyObject* named, i64 count, PyObject*, bool, bool in_ring_order,
                 bool fills_room, bool) {
  New<i64> slots(count), ids(count);
  Admission plan{slots, ids};
  if (!place(ledger, named, in_ring_order, fills_room, plan)) return none();
  return tuple_of(slots, ids, plan.ring, plan.size, plan.first_arrival, plan.first_arrival + count);
}
KERNEL(admit);

inline void carry_out(Ledger& ledger, const Admission& plan) {
  for (i64 i = 0; i < plan.slots.size; i++) {
    ledger.ids[plan.slots[i]] = plan.ids[i];
    ledger.arrivals[plan.slots[i]] = plan.first_arrival + i;
  }
  ledger.size = plan.size;
  ledger.arrived = plan.first_arrival + plan.slots.size;
}

inline void stamp(Ledger& ledger, PyObject* admission) {
  auto part = [&](int at) { return borrow(PyTuple_GetItem(admission, at)); };
  carry_out(ledger, {from_python<Tensor<i64>>(part(0)), from_python<Tensor<i64>>(part(1)), false,
                     from_python<i64>(part(3)), from_python<i64>(part(4))});
}
KERNEL(stamp);

// Returns whether all are held.
inline bool find_slots(Ledger& ledger, Span<i64> ids, Span<i64> slots) {
  for (i64 i = 0; i < ids.size; i++) {
    slots[i] = ids[i] < 0 ? ledger.capacity : ids[i] % ledger.capacity;
    prefetch(&ledger.ids[slots[i]]);
  }
  bool all_held = true;
  for (i64 i = 0; i < ids.size; i++) {
    if (ids[i] < 0 || ledger.ids[slots[i]] != ids[i]) slots[i] = ledger.capacity, all_held = false;
  }
  return all_held;
}

inline Ref locate(Ledger& ledger, Tensor<i64> ids) {
  New<i64> slots(ids.size);
  bool all_held = find_slots(ledger, ids, slots);
  return tuple_of(slots, all_held);
}
KERNEL(locate);

}  // namespace rlblocks
