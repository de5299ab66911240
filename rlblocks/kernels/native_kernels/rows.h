// The twin of torch_kernels/rows.py.
#pragma once
#include "blobs.h"

namespace rlblocks {

// Copies of fields, each at its own slots, which are made together.
class Gathering {
 public:
  Gathering(Shape shape, size_t fields) : shape_(shape) { parts_.reserve(fields); }

  // The tensor has its values after `copy`. Meanwhile the first rows are on their way.
  Ref add(const Field& field, Span<i64> slots) {
    for (i64 i = 0; i < std::min(slots.size, ROWS_AT_ONCE); i++)
      field.blobs ? prefetch(field.blobs[slots[i]]) : field.prefetch_row(slots[i]);
    NewTensor made(field.rows.dtype, shape_, field.shape());
    check_bounds(made.bytes.size == slots.size * field.rows.row_bytes);
    (field.blobs ? blob_parts_ : parts_).push_back({&field, slots, made.bytes.data});
    bytes_ += made.bytes.size;
    return std::move(made.tensor);
  }
  Ref ids(const Ledger& ledger, Span<i64> slots) {
    New<i64> ids(shape_);
    look_up_all(ledger.ids, slots, ids);
    return std::move(ids.tensor);
  }
  void copy() {
    if (!blob_parts_.empty()) copy_blobs();
    if (parts_.empty()) return;
    copy_in_parts(bytes_, parts_[0].slots.size, [&](i64 first, i64 end) {
      for (i64 start = first; start < end; start += ROWS_AT_ONCE) {
        for (const Part& part : parts_) {
          const Field field = *part.field;
          i64 row_bytes = field.rows.row_bytes, stop = std::min(end, start + ROWS_AT_ONCE);
          with_copier(row_bytes, [&, slots = part.slots, target = part.target](auto copy_row) {
            for (i64 i = start; i < stop; i++) {
              if (i + ROWS_AT_ONCE < end) field.prefetch_row(slots[i + ROWS_AT_ONCE]);
              copy_row(target + i * row_bytes, field.at(slots[i]));
            }
          });
        }
      }
    });
  }

 private:
  struct Part {
    const Field* field;
    Span<i64> slots;
    char* target;
  };
  Shape shape_;
  std::vector<Part> parts_, blob_parts_;
  i64 bytes_ = 0;

  // Row by row, as in a slice a step's `next_obs` is the next one's `obs`, and still in the cache.
  void copy_blobs() const {
    BlobCopies copies(blob_parts_.size() * size_t(blob_parts_[0].slots.size));
    for (i64 i = 0; i < blob_parts_[0].slots.size; i++) {
      for (auto& [field, slots, target] : blob_parts_)
        copies.add(*field, slots[i], target + i * field->rows.row_bytes);
    }
    copies.run(bytes_);
  }
};

inline Ref gather_rows(Storage& storage, PyObject* keys, Ledger* ledger, Tensor<i64> slots,
                       PyObject* rows) {
  Py_ssize_t key_count = std::max<Py_ssize_t>(PyTuple_Size(keys), 0);
  bool by_row = from_python<bool>(rows);
  auto slots_of = [&](Py_ssize_t at) -> Span<i64> {
    return by_row ? slots.row(from_python<i64>(borrow(PyTuple_GetItem(rows, at)))) : slots;
  };
  Gathering gathering(by_row ? slots.shape.part(1, 1) : slots.shape, size_t(key_count));
  Ref values(PyDict_New());
  for (Py_ssize_t at = 0; at < key_count; at++) {
    const Field& field = storage.readable(PyTuple_GetItem(keys, at));
    if (PyDict_SetItem(values, field.key, gathering.add(field, slots_of(at)))) throw Raised{};
  }
  Ref ids = ledger ? gathering.ids(*ledger, slots_of(key_count)) : none();
  gathering.copy();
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

inline void write_rows(Storage& storage, Tensor<i64> slots, Incoming rows) {
  copy_rows(storage, rows, [&](i64 i) { return slots[i]; });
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
