// The twins of storage/arrays.py and storage/incoming.py.
#pragma once
#include <future>

#include "structures.h"

namespace rlblocks {

inline PyTypeObject *array_type, *scalar_type;  // numpy's

constexpr i64 ROWS_AT_ONCE = 64;  // that are on their way from memory

inline void look_up_all(Span<i64> numbers, Span<i64> slots, Span<i64> found) {
  for (i64 i = 0; i < slots.size; i++) {
    if (i + ROWS_AT_ONCE < slots.size) prefetch(&numbers[slots[i + ROWS_AT_ONCE]]);
    found[i] = numbers[slots[i]];
  }
}

template <class T>
T load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

constexpr i64 FRAME_BYTES = 1024;  // from here on a row takes longer to arrive than to copy

// Calls `use` with a function that copies `bytes` bytes, and that is inlined for the usual sizes.
template <class Use>
void with_copier(i64 bytes, Use use) {
  auto fixed = [&](auto size) {
    use([size](char* to, const char* from) { std::memcpy(to, from, size()); });
  };
  if (bytes == 1) return fixed(std::integral_constant<size_t, 1>());
  if (bytes == 4) return fixed(std::integral_constant<size_t, 4>());
  if (bytes == 8) return fixed(std::integral_constant<size_t, 8>());
  if (bytes == 16) return fixed(std::integral_constant<size_t, 16>());
  if (bytes > 16 && bytes <= 256) {  // where a call of memcpy would take longer than the copy
    return use([bytes](char* to, const char* from) {
      for (i64 at = 0; at < bytes - 16; at += 16) std::memcpy(to + at, from + at, 16);
      std::memcpy(to + bytes - 16, from + bytes - 16, 16);
    });
  }
  use([bytes](char* to, const char* from) { std::memcpy(to, from, size_t(bytes)); });
}

// Runs `copy(start, stop)` over `count` rows without the GIL, and a large one in two threads if
// torch may use as many. Below that size, starting the second costs more than it saves.
template <class Copy>
void copy_in_parts(i64 bytes, i64 count, Copy copy) {
  bool halves =
      bytes >= 1 << 22 && from_python<i64>(call_python(IMPORTED("torch", "get_num_threads"))) > 1;
  WithoutGil released(bytes);
  if (!halves) return copy(0, count);
  std::future<void> second = std::async(copy, count / 2, count);
  copy(0, count / 2);
  second.get();
}

using Decoder = int (*)(const char*, char*, int, int);  // LZ4_decompress_safe

// One of a storage's tensors. With `blobs` it has no rows itself, and only BlobCopies reads it.
struct Field {
  PyObject *key, *numpy_dtype;
  View rows;
  i64 count, numbers;  // of rows, and in a row
  bool is_flag = holds<Flag>(), is_float = holds<float>();
  Span<PyObject*> blobs = {};
  Decoder decoder = nullptr;

  Shape shape() const { return rows.shape.part(1, rows.shape.size - 1); }
  char* at(i64 slot) const {
    check_bounds(u64(slot) < u64(count));
    return rows.data + slot * rows.stride;
  }
  void prefetch_row(i64 slot) const {
    const char *row = at(slot),
               *last = row + (rows.row_bytes < FRAME_BYTES ? rows.row_bytes - 1 : 0);
    for (; row < last; row += 64) prefetch(row);
    prefetch(last);
  }
  template <class T>
  bool holds() const {
    return rows.dtype == dtype_of<T>();
  }
  bool holds_reals() const {
    return holds<float>() || holds<double>() || holds<Flag>() || holds<i64>() || holds<int32_t>();
  }
  // Number `i` of a row, if the field `holds_reals`.
  double real(const char* row, i64 i) const {
    if (is_flag) return row[i] != 0;
    if (is_float) return load<float>(row + 4 * i);
    if (holds<double>()) return load<double>(row + 8 * i);
    return holds<i64>() ? double(load<i64>(row + 8 * i)) : load<int32_t>(row + 4 * i);
  }
  // Calls `use(k, number i of the row at slots[k])`, in a loop short enough for misses to overlap.
  template <class Use>
  void each_real(Span<i64> slots, i64 i, Use use) const {
    auto loop = [&, field = *this](auto read) {
      for (i64 k = 0; k < slots.size; k++) {
        if (k + ROWS_AT_ONCE < slots.size) prefetch(field.at(slots[k + ROWS_AT_ONCE]));
        use(k, read(field.at(slots[k])));
      }
    };
    if (is_flag) return loop([i](const char* row) { return row[i] != 0; });
    if (is_float) return loop([i](const char* row) { return load<float>(row + 4 * i); });
    loop([&](const char* row) { return real(row, i); });
  }
};

// The memory of a numpy array, which its owner keeps.
template <class T>
Span<T> memory_of(PyObject* array) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(array, &buffer, PyBUF_ND)) throw Raised{};
  Span<T> memory{static_cast<T*>(buffer.buf), buffer.len / i64(sizeof(T))};
  PyBuffer_Release(&buffer);
  return memory;
}

struct SharedFrames {
  const Field *obs, *next_obs;
  Span<uint32_t> hints;
  Span<u64> factors;
};

struct Storage : Twin {
  std::vector<Field> fields, blob_fields;
  std::vector<SharedFrames> shared;  // those that are not compressed
  bool has_others = get<bool>("others"), all_readable = false, all_writable = false;

  explicit Storage(PyObject* object) : Twin(object), places_(PyDict_New()) {
    PyObject *tensors = kept("tensors"), *dtypes = kept("numpy_dtypes"), *key, *tensor;
    for (Py_ssize_t at = 0; PyDict_Next(tensors, &at, &key, &tensor);) {
      if (PyDict_SetItem(places_, key, to_python(i64(fields.size())))) throw Raised{};
      View rows = view_of(tensor);
      i64 numbers = rows.row_bytes / item_bytes(rows.dtype);
      fields.push_back({key, entry_of(dtypes, key), rows, rows.shape[0], numbers});
    }
    PyObject *all = kept("blobs"), *compressed = kept("compressed"), *blobs;
    for (Py_ssize_t at = 0; PyDict_Next(all, &at, &key, &blobs);) {
      View rows = view_of(keep(attribute(blobs, "no_rows")));
      Field field{key, entry_of(dtypes, key), rows, 0, rows.row_bytes / item_bytes(rows.dtype)};
      field.decoder = reinterpret_cast<Decoder>(from_python<i64>(attribute(blobs, "decoder")));
      field.blobs = memory_of<PyObject*>(keep(attribute(blobs, "blobs")));
      if (field.decoder || !PyDict_GetItem(compressed, key)) blob_fields.push_back(field);
    }
    PyObject *pairs = kept("shared"), *pair, *frames;
    for (Py_ssize_t at = 0; !PyDict_Size(compressed) && PyDict_Next(pairs, &at, &pair, &frames);) {
      std::vector<Ref> keys = items(pair);
      shared.push_back({&readable(keys.at(0)), &readable(keys.at(1)),
                        memory_of<uint32_t>(keep(attribute(frames, "hints"))),
                        memory_of<u64>(keep(attribute(frames, "factors")))});
    }
    i64 key_count = PyTuple_Size(kept("keys"));
    all_readable = i64(fields.size() + blob_fields.size()) == key_count;
    all_writable = i64(fields.size() + 2 * shared.size()) == key_count;
  }
  // Objects are Python's to read, and blobs are for those who ask for what is `readable`.
  const Field& readable(PyObject* key) const {
    for (const Field& field : blob_fields) {
      if (PyObject_RichCompareBool(field.key, key, Py_EQ) > 0) return field;
    }
    return (*this)[key];
  }
  const Field& operator[](PyObject* key) const {
    PyObject* place = PyDict_GetItemWithError(places_, key);
    if (!place && PyErr_Occurred()) throw Raised{};
    if (!place) throw Unusual{};
    return fields[PyLong_AsSize_t(place)];
  }
  const Field& reals(PyObject* key) const {
    const Field& field = (*this)[key];
    if (!field.holds_reals()) throw Unusual{};
    return field;
  }

 private:
  Ref places_;
};

// What a caller gave for a field: a tensor, a numpy array or a number, which can be copied as it
// is or by rounding float64 to float32. `count` is -1 for anything else.
class Source {
 public:
  i64 count = -1;

  Source(const Field& field, PyObject* value, bool single) : field_(field) {
    buffer_.obj = nullptr;
    if (Py_TYPE(value) == array_type) {
      from_buffer(value, single);
    } else if (Py_TYPE(value) == tensor_type) {
      from_tensor(value, single);
    } else if (single && field.rows.shape.size == 1) {
      from_number(value);
    }
  }
  Source(const Source&) = delete;
  ~Source() {
    if (buffer_.obj) PyBuffer_Release(&buffer_);
  }

  // Whether rounding keeps every finite number finite.
  bool fits() const {
    bool overflows = false;
    for (i64 i = 0; rounds_ && i < count; i++) {
      for (i64 j = 0; j < field_.numbers; j++) {
        double size = std::abs(load<double>(data_ + i * stride_ + 8 * j));
        overflows |= size >= FLOAT_LIMIT && size != INFINITY;
      }
    }
    return !overflows;
  }
  void copy(i64 i, char* target) const {
    const char* from = at(i);
    if (!rounds_) return void(std::memcpy(target, from, size_t(field_.rows.row_bytes)));
    for (i64 j = 0; j < field_.numbers; j++) {
      float rounded = float(load<double>(from + 8 * j));
      std::memcpy(target + 4 * j, &rounded, 4);
    }
  }
  // Copies row i to the field's row `slot_of(i)`.
  template <class SlotOf>
  void copy_all(SlotOf slot_of) const {
    if (rounds_) {
      for (i64 i = 0; i < count; i++) copy(i, field_.at(slot_of(i)));
      return;
    }
    with_copier(field_.rows.row_bytes, [&](auto copy_row) {
      for (i64 i = 0; i < count; i++) copy_row(field_.at(slot_of(i)), at(i));
    });
  }
  // Copies all rows to `target`, one after another.
  void copy_together(char* target) const {
    i64 bytes = field_.rows.row_bytes;
    if (!rounds_ && stride_ == bytes) return void(std::copy_n(data_, count * bytes, target));
    for (i64 i = 0; i < count; i++) copy(i, target + i * bytes);
  }
  // Row `i` in the field's dtype, until the next call.
  const char* row(i64 i) {
    if (!rounds_) return at(i);
    rounded_.resize(size_t(field_.rows.row_bytes + 1));
    copy(i, rounded_.data());
    return rounded_.data();
  }
  double real(i64 i, i64 j) const {
    return rounds_ ? float(load<double>(at(i) + 8 * j)) : field_.real(at(i), j);
  }

 private:
  static constexpr double FLOAT_LIMIT = 0x1.ffffffp127;  // the least that rounds to infinity
  const Field& field_;
  const char* data_ = nullptr;
  i64 stride_ = 0;
  bool rounds_ = false;
  char number_[8];
  Py_buffer buffer_;
  std::vector<char> rounded_;

  const char* at(i64 i) const {
    check_bounds(u64(i) < u64(count));
    return data_ + i * stride_;
  }
  template <class Length>
  bool has_shape(const Length* shape, i64 axes, bool single) const {
    Shape wanted = field_.shape();
    return axes == wanted.size + !single &&
           std::equal(wanted.begin(), wanted.end(), shape + !single);
  }
  void from_tensor(PyObject* value, bool single) {
    if (ATTRIBUTE(value, "requires_grad") != Py_False) return;
    std::optional<View> view = View::of(value);
    if (!view || view->dtype != field_.rows.dtype || (single && !view->is_contiguous())) return;
    if (!has_shape(view->shape.data, view->shape.size, single)) return;
    data_ = view->data, stride_ = view->stride, count = single ? 1 : view->shape[0];
  }
  void from_buffer(PyObject* value, bool single) {
    PyObject* float64 = ONCE(call_python(IMPORTED("numpy", "dtype"), NAME("f8")));
    Ref dtype = ATTRIBUTE(value, "dtype");
    if (dtype != field_.numpy_dtype) {
      rounds_ = dtype == float64 && field_.holds<float>();
      // An array from a pickle has a copy of its dtype.
      if (!rounds_ && (field_.numpy_dtype == Py_None ||
                       PyObject_RichCompareBool(dtype, field_.numpy_dtype, Py_EQ) < 1))
        return PyErr_Clear();
    }
    if (PyObject_GetBuffer(value, &buffer_, PyBUF_STRIDES)) return PyErr_Clear();
    if (!has_shape(buffer_.shape, buffer_.ndim, single)) return;
    i64 inner = buffer_.itemsize;
    for (int axis = buffer_.ndim - 1; axis >= !single; inner *= buffer_.shape[axis--]) {
      if (buffer_.shape[axis] > 1 && buffer_.strides[axis] != inner) return;
    }
    data_ = static_cast<const char*>(buffer_.buf);
    stride_ = single ? 0 : buffer_.strides[0], count = single ? 1 : buffer_.shape[0];
  }
  template <class T>
  void keep(T number) {
    std::memcpy(number_, &number, sizeof number);
    data_ = number_, count = 1;
  }
  void from_number(PyObject* value) {
    if (PyFloat_CheckExact(value)) {
      rounds_ = field_.holds<float>();
      if (rounds_ || field_.holds<double>()) keep(PyFloat_AsDouble(value));
    } else if (PyLong_CheckExact(value) || PyBool_Check(value)) {
      int overflow;
      i64 number = PyLong_AsLongLongAndOverflow(value, &overflow);
      bool small = !overflow && number >= -(1 << 24) && number <= 1 << 24;
      if (!overflow && field_.holds<i64>()) keep(number);
      if (small && field_.holds<int32_t>()) keep(int32_t(number));
      if (small && field_.holds<float>()) keep(float(number));
      if (small && field_.holds<Flag>() && u64(number) < 2) keep(Flag(number));
    } else if (PyType_IsSubtype(Py_TYPE(value), scalar_type)) {
      from_buffer(value, true);
    }
  }
};

struct Incoming {
  Ref values;
  i64 count;
  bool single;

  explicit Incoming(PyObject* rows)
      : values(ATTRIBUTE(rows, "values")),
        count(from_python<i64>(ATTRIBUTE(rows, "count"))),
        single(ATTRIBUTE(rows, "single") == Py_True) {}
  Incoming(Ref values, i64 count, bool single)
      : values(std::move(values)), count(count), single(single) {}
};

// One field of rows that have been checked.
struct Values : Source {
  Values(const Incoming& rows, const Field& field)
      : Source(field, entry_of(rows.values, field.key), rows.single) {
    if (count != rows.count) throw Unusual{};
  }
};

}  // namespace rlblocks
