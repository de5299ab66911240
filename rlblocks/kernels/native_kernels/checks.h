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
    Source source(field, entry_of(values, field.key), single);
    if (source.count < 0 || (count >= 0 && source.count != count) || !source.fits()) return -1;
    count = source.count;
  }
  return count;
}
KERNEL(count_rows);

inline Ref right_streams(Streams& streams, PyObject* given, i64 count) {
  static PyObject* int64 =
      Ref(PyObject_CallMethod(Ref(PyImport_ImportModule("numpy")), "dtype", "s", "i8")).release();
  New<i64> numbers(count);
  Field field{nullptr, int64, view_of(numbers.tensor), count, 1};
  Source source(field, given, false);
  if (source.count != count) return none();
  source.copy_all([](i64 i) { return i; });
  for (i64 stream : numbers) {
    if (u64(stream) >= u64(streams.count)) return none();
  }
  return numbers.tensor;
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

inline Ref right_priorities(PyObject*, PyObject* given, i64 count, double least) {
  std::optional<Reals> values = reals(given, count);
  if (!values) return none();
  New<double> copy(count);
  for (i64 i = 0; i < count; i++) {
    copy[i] = (*values)[i];
    if (!(copy[i] >= least && copy[i] <= DBL_MAX)) return none();
  }
  return copy.tensor;
}
KERNEL(right_priorities);

inline Ref right_weights(Ledger& ledger, SlotSet* drawable, PyObject* drawn, PyObject* given,
                         i64 count) {
  New<float> weights(count);
  std::optional<Tensor<i64>> slots = integers(drawn, count);
  std::optional<Reals> values = given == Py_None ? Reals() : reals(given, count);
  if (!slots || !values) return none();
  bool right = true;
  for (i64 slot : *slots)
    right &= u64(slot) < u64(ledger.size) && (!drawable || drawable->flags[slot]);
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
  if (view.holds<i64>())
    return find(Tensor<i64>(view), from_python<i64>(least), from_python<i64>(most));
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
