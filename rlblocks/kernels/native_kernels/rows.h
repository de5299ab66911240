// The twin of torch_kernels/rows.py.
#pragma once
#include "storage.h"

namespace rlblocks {

constexpr i64 ROWS_AT_ONCE = 64;  // whose fields, which lie side by side, stay in the cache

inline Ref gather_rows(Storage& storage, PyObject* keys, Ledger* ledger, Tensor<i64> slots,
                       PyObject* rows) {
  struct Part {
    const Field& field;
    Span<i64> slots;
    char* target;
  };
  Py_ssize_t key_count = PyTuple_Size(keys);
  bool by_row = from_python<bool>(rows);
  Shape shape = by_row ? slots.shape.part(1, 1) : slots.shape;
  auto slots_of = [&](Py_ssize_t at) -> Span<i64> {
    return by_row ? slots.row(from_python<i64>(borrow(PyTuple_GetItem(rows, at)))) : slots;
  };
  std::vector<Part> parts;
  parts.reserve(size_t(std::max<Py_ssize_t>(key_count, 0)));
  Span<i64> own = slots_of(key_count);
  Ref values(PyDict_New()), ids = none();
  i64 bytes = 0;
  for (i64 i = 0; ledger && i < std::min(own.size, ROWS_AT_ONCE); i++)
    prefetch(&ledger->ids[own[i]]);
  for (Py_ssize_t at = 0; at < key_count; at++) {
    const Field& field = storage[PyTuple_GetItem(keys, at)];
    Span<i64> places = slots_of(at);
    for (i64 i = 0; i < std::min(places.size, ROWS_AT_ONCE); i++) prefetch(field.at(places[i]));
    NewTensor made(field.rows.dtype, shape, field.shape());
    if (PyDict_SetItem(values, field.key, made.tensor)) throw Raised{};
    parts.push_back({field, places, made.bytes.data});
    bytes += made.bytes.size;
  }
  if (ledger) {
    New<i64> found(shape);
    for (i64 i = 0; i < own.size; i++) found[i] = ledger->ids[own[i]];
    ids = found.tensor;
  }
  {
    WithoutGil released(bytes);
    for (i64 start = 0; start < own.size; start += ROWS_AT_ONCE) {
      for (Part& part : parts) {
        i64 row_bytes = part.field.rows.row_bytes;
        with_copier(row_bytes, [&](auto copy_row) {
          for (i64 i = start; i < std::min(own.size, start + ROWS_AT_ONCE); i++) {
            if (i64 soon = i + ROWS_AT_ONCE; soon < own.size) {
              const char* row = part.field.at(part.slots[soon]);
              for (i64 at = 0; at < std::min<i64>(row_bytes, 512); at += 64) prefetch(row + at);
            }
            copy_row(part.target + i * row_bytes, part.field.at(part.slots[i]));
          }
        });
      }
    }
  }
  return tuple_of(values, ids);
}
KERNEL(gather_rows);

// Copies row i of each field to `slot_of(i)`.
template <class SlotOf>
void copy_rows(Storage& storage, const Incoming& rows, SlotOf slot_of) {
  for (const Field& field : storage.fields) {
    Values values(rows, field);
    WithoutGil released(rows.count * field.rows.row_bytes);
    values.copy_all(slot_of);
  }
}

inline void write_rows(Storage& storage, Tensor<i64> slots, PyObject* rows) {
  copy_rows(storage, Incoming(rows), [&](i64 i) { return slots[i]; });
}
KERNEL(write_rows);

inline void set_priorities(Ledger& ledger, Priorities& column, Tensor<i64> slots,
                           Tensor<double> values, bool fresh) {
  for (i64 i = 0; i < slots.size; i++) {
    column.values[slots[i]] = values[i];
    if (fresh || slots[i] != ledger.capacity) column.highest = std::max(column.highest, values[i]);
  }
}
KERNEL(set_priorities);

}  // namespace rlblocks
