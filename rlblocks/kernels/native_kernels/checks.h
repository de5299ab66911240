// The twin of torch_kernels/checks.py. Here a look at the values is cheap, so all are checked.
#pragma once
#include <cfloat>

#include "streams.h"

namespace rlblocks {

inline std::optional<Tensor<i64>> integers(PyObject* values, i64 count) {
  std::optional<View> view = View::of(values);
  if (view && view->holds<i64>() && view->is_vector(count)) return Tensor<i64>(*view);
  return {};
}

inline std::optional<Reals> reals(PyObject* values, i64 count) {
  std::optional<View> view = View::of(values);
  if (view && Reals::fit(*view) && view->is_vector(count)) return Reals(*view);
  return {};
}

inline bool are_integers(PyObject* values, PyObject*) {
  std::optional<View> view = View::of(values);
  return view && view->holds<i64>();
}
KERNEL(are_integers);

inline bool are_reals(PyObject* values, PyObject*) {
  std::optional<View> view = View::of(values);
  return view && Reals::fit(*view) && ATTRIBUTE(values, "requires_grad") == Py_False;
}
KERNEL(are_reals);

inline i64 count_rows(Storage& storage, PyObject* values, bool single) {
  i64 count = -1;
  for (const Field& field : storage.fields) {
    PyObject* value = PyDict_GetItem(values, field.key);
    if (!value) return -1;
    Source source(field, value, single);
    if (source.count < 0 || (count >= 0 && source.count != count) || !source.fits()) return -1;
    count = source.count;
  }
  return count;
}
KERNEL(count_rows);

inline bool read_streams(Streams& streams, PyObject* given, Span<i64> numbers) {
  View rows{reinterpret_cast<char*>(numbers.data),
            dtype_of<i64>(),
            {&numbers.size, 1},
            numbers.size,
            8,
            8};
  Field field{nullptr, ONCE(call_python(IMPORTED("numpy", "dtype"), NAME("i8"))), rows,
              numbers.size, 1};
  Source source(field, given, false);
  if (source.count != numbers.size) return false;
  source.copy_all([](i64 i) { return i; });
  return std::all_of(numbers.begin(), numbers.end(),
                     [&](i64 n) { return u64(n) < u64(streams.count); });
}

inline Ref right_streams(Streams& streams, PyObject* given, i64 count) {
  New<i64> numbers(count);
  return read_streams(streams, given, numbers) ? numbers.tensor : none();
}
KERNEL(right_streams);

inline bool is_finite(Streams& streams, PyObject* steps, PyObject* key) {
  const Field& field = streams.no_steps.reals(key);
  Values values(Incoming(steps), field);
  for (i64 i = 0; i < values.count; i++) {
    for (i64 j = 0; j < field.numbers; j++) {
      if (!std::isfinite(values.real(i, j))) return false;
    }
  }
  return true;
}
KERNEL(is_finite);

inline bool read_priorities(PyObject* given, double least, Span<double> copy) {
  std::optional<Reals> values = reals(given, copy.size);
  bool right = values.has_value();
  for (i64 i = 0; right && i < copy.size; i++) {
    copy[i] = (*values)[i];
    right = copy[i] >= least && copy[i] <= DBL_MAX;
  }
  return right;
}

inline Ref right_priorities(PyObject*, PyObject* given, i64 count, double least) {
  New<double> copy(count);
  return read_priorities(given, least, copy) ? copy.tensor : none();
}
KERNEL(right_priorities);

inline Ref right_weights(Ledger& ledger, SlotSet* drawable, PyObject* drawn, PyObject* given,
                         i64 count) {
  New<float> weights(count);
  std::optional<Tensor<i64>> slots = integers(drawn, count);
  std::optional<Reals> values = given == Py_None ? Reals() : reals(given, count);
  if (!slots || !values) return none();
  bool right = true;
  for (i64 slot : *slots) right &= u64(slot) < u64(ledger.size);
  if (!right) return none();
  if (drawable) {
    for (i64 slot : *slots) right &= drawable->flags[slot] != 0;
  }
  for (i64 i = 0; right && i < count; i++) {
    double weight = *values ? (*values)[i] : 1;
    right = weight >= 0 && weight <= FLT_MAX;
    if (right) weights[i] = float(weight);
  }
  return right ? weights.tensor : none();
}
KERNEL(right_weights);

inline i64 first_outside(PyObject* given, PyObject* least, PyObject* most) {
  View view = view_of(given);
  auto find = [&](auto values, auto low, auto high) -> i64 {
    for (i64 i = 0; i < values.size; i++) {
      if (!(values[i] >= low && values[i] <= high)) return i;
    }
    return -1;
  };
  if (view.holds<i64>()) {
    int overflow;
    i64 high = PyLong_AsLongLongAndOverflow(most, &overflow);
    if (PyErr_Occurred()) throw Raised{};
    return find(Tensor<i64>(view), from_python<i64>(least), overflow ? INT64_MAX : high);
  }
  return find(Reals(view), from_python<double>(least), from_python<double>(most));
}
KERNEL(first_outside);

inline New<double> copy_reals(Reals values) {
  New<double> copy(values.size);
  for (i64 i = 0; i < values.size; i++) copy[i] = values[i];
  return copy;
}
KERNEL(copy_reals);

}  // namespace rlblocks
