// The twin of torch_kernels/blobs.py, and of reading storage/blobs.py.
#pragma once
#include <climits>
#include <unordered_map>

#include "storage.h"

namespace rlblocks {

// The bytes of a blob, which are empty for None.
inline Span<char> bytes_of(PyObject* blob) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (blob != Py_None && PyBytes_AsStringAndSize(blob, &data, &size)) throw Raised{};
  return {data, size};
}

// Rows to be copied without the GIL. It holds their blobs, which another thread may drop meanwhile.
class BlobCopies {
 public:
  explicit BlobCopies(size_t count) { copies_.reserve(count), held_.reserve(count); }

  // A field that is a tensor may be among them.
  void add(const Field& field, i64 slot, char* target) {
    i64 size = field.rows.row_bytes;
    if (!field.blobs) return copies_.push_back({{field.at(slot), size}, target, size, nullptr});
    Span<char> bytes = bytes_of(held_.emplace_back(borrow(field.blobs[slot])));
    if (bytes && bytes.size != size) {  // stacks overlap and repeat frames
      check_bounds(field.decoder && std::max(size, bytes.size) <= INT_MAX);
      auto [first, is_new] = decoded_.try_emplace(bytes.data, target);
      if (!is_new) bytes = {first->second, size};
    }
    copies_.push_back({bytes, target, size, field.decoder});
  }
  void run(i64 bytes) const {
    if (decoded_.empty())
      return copy_in_parts(bytes, i64(copies_.size()), [&](i64 a, i64 b) { run_part(a, b); });
    WithoutGil released(bytes);  // in order, as a frame is copied from where it was decoded
    run_part(0, i64(copies_.size()));
  }

 private:
  void run_part(i64 first, i64 end) const {
    for (size_t at = size_t(first); at < size_t(end); at++) {
      auto& [bytes, target, size, decoder] = copies_[at];
      Span<char> next = copies_[std::min(at + 1, copies_.size() - 1)].bytes;
      // A page at a time, as blobs lie in small ones.
      for (i64 offset = 0; offset < next.size; offset += 4096) prefetch(next.data + offset);
      if (!bytes) {
        std::memset(target, 0, size_t(size));
      } else if (bytes.size == size) {
        std::memcpy(target, bytes.data, size_t(size));
      } else {
        check_bounds(decoder(bytes.data, target, int(bytes.size), int(size)) == size);
      }
    }
  }

  struct Copy {
    Span<char> bytes;
    char* target;
    i64 size;
    Decoder decoder;
  };
  std::vector<Copy> copies_;
  std::vector<Ref> held_;
  std::unordered_map<const char*, char*> decoded_;
};

inline Ref ready_blobs(PyObject* rows, PyObject* entry, PyObject* numpy_dtype) {
  View view = view_of(entry);
  std::vector<i64> shape(view.shape.begin(), view.shape.end());  // as Python code will run
  view.shape = {shape.data(), view.shape.size};
  Field field{nullptr, numpy_dtype, view, 1, view.row_bytes / item_bytes(view.dtype)};
  Ref blobs(PyList_New(0));
  for (Ref& row : items(rows)) {
    Source source(field, row, false);
    Ref blob = none();
    if (source.count >= 0 && source.fits()) {
      blob = Ref(PyBytes_FromStringAndSize(nullptr, product(source.count, view.row_bytes)));
      source.copy_together(bytes_of(blob).data);
    }
    if (PyList_Append(blobs, blob)) throw Raised{};
  }
  return blobs;
}
KERNEL(ready_blobs);

inline NewTensor pad_blobs(PyObject* given, PyObject* entry, i64 width) {
  std::vector<Ref> blobs = items(given);
  std::vector<Span<char>> rows;
  View fill = view_of(entry);
  check_bounds(fill.shape[0] == 1 && fill.row_bytes > 0);
  i64 longest = 0;
  for (Ref& blob : blobs) longest = std::max(longest, rows.emplace_back(bytes_of(blob)).size);
  i64 shape[] = {i64(rows.size()), width};
  i64 row_bytes = product(shape[1], fill.row_bytes);
  check_bounds(longest <= row_bytes);
  NewTensor padded(fill.dtype, Shape{shape, 2}, fill.shape.part(1, fill.shape.size - 1));
  std::vector<char> filling;  // a whole row of it, unless it is zeros
  bool zeros = std::all_of(fill.data, fill.data + fill.row_bytes, [](char c) { return !c; });
  for (i64 at = 0; !zeros && !rows.empty() && at < shape[1]; at++)
    filling.insert(filling.end(), fill.data, fill.data + fill.row_bytes);
  WithoutGil released(padded.bytes.size);
  char* target = padded.bytes.data;
  for (Span<char> row : rows) {
    char* end = std::copy(row.begin(), row.end(), target);
    target += row_bytes;
    if (zeros) std::fill(end, target, 0);
    if (!zeros) std::copy(filling.begin() + row.size, filling.end(), end);
  }
  return padded;
}
KERNEL(pad_blobs);

}  // namespace rlblocks
