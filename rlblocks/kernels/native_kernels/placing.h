// The twin of torch_kernels/placing.py.
#pragma once
#include "checks.h"

namespace rlblocks {

inline Ref admit(Ledger& ledger, PyObject* named, i64 count, PyObject*, bool, bool in_ring_order,
                 bool fills_room, bool) {
  New<i64> slots(count), ids(count);
  std::optional<Tensor<i64>> given = integers(named, count);
  if (!given) return none();
  i64 capacity = ledger.capacity, size = ledger.size;
  i64 head = i64(u64(ledger.arrived - ledger.origin) % u64(capacity));
  bool ring = in_ring_order;
  for (i64 i = 0; i < count; i++, head = head + 1 < capacity ? head + 1 : 0) {
    i64 slot = (*given)[i];
    if (slot < -1 || slot >= capacity) return none();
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
  return tuple_of(slots, ids, ring, size, ledger.arrived, ledger.arrived + count);
}
KERNEL(admit);

inline void stamp(Ledger& ledger, PyObject* admission) {
  auto part = [&](int at) { return borrow(PyTuple_GetItem(admission, at)); };
  auto slots = from_python<Tensor<i64>>(part(0)), ids = from_python<Tensor<i64>>(part(1));
  i64 first = from_python<i64>(part(4));
  for (i64 i = 0; i < slots.size; i++)
    ledger.ids[slots[i]] = ids[i], ledger.arrivals[slots[i]] = first + i;
  ledger.size = from_python<i64>(part(3));
  ledger.arrived = from_python<i64>(part(5));
}
KERNEL(stamp);

inline Ref locate(Ledger& ledger, Tensor<i64> ids) {
  New<i64> slots(ids.size);
  for (i64 i = 0; i < ids.size; i++) {
    slots[i] = ids[i] < 0 ? ledger.capacity : ids[i] % ledger.capacity;
    prefetch(&ledger.ids[slots[i]]);
  }
  bool all_held = true;
  for (i64 i = 0; i < ids.size; i++) {
    if (ids[i] < 0 || ledger.ids[slots[i]] != ids[i]) slots[i] = ledger.capacity, all_held = false;
  }
  return tuple_of(slots, all_held);
}
KERNEL(locate);

}  // namespace rlblocks
