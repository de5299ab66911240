// The twin of torch_kernels/mixing.py, for fields that are plain tensors.
#pragma once
#include <cfloat>

#include "binding.h"

namespace rlblocks {

// Copies `tensors` one after the other. Each is looked at only just before it is read.
inline NewTensor concatenate(const std::vector<Ref>& tensors, Span<i64> counts, i64 rows) {
  static PyObject* requires_grad = PyUnicode_InternFromString("requires_grad");
  std::optional<View> first = View::of(tensors.at(0));
  if (!first || !first->shape.size || first->dtype.lanes != 1 || first->dtype.bits % 8) {
    throw Unusual{};
  }
  DType dtype = first->dtype;
  std::vector<i64> trailing(first->shape.begin() + 1, first->shape.end());
  NewTensor joined(dtype, Shape{&rows, 1}, Shape{trailing.data(), i64(trailing.size())});
  bool may_have_grad = dtype.code != dlpack::INT && dtype.code != dlpack::BOOL;
  for (i64 at = 0, start = 0; at < counts.size; at++) {
    if (Py_TYPE(tensors[at]) != tensor_type) throw Unusual{};
    if (may_have_grad && Ref(PyObject_GetAttr(tensors[at], requires_grad)) != Py_False) {
      throw Unusual{};
    }
    std::optional<View> view = View::of(tensors[at]);
    if (!view || !view->shape.size || !view->is_contiguous() || view->dtype != dtype ||
        view->shape[0] != counts[at] ||
        !std::equal(trailing.begin(), trailing.end(), view->shape.begin() + 1, view->shape.end())) {
      throw Unusual{};
    }
    i64 bytes = view->count * item_bytes(dtype);
    std::memcpy(joined.bytes.part(start, bytes).data, view->data, size_t(bytes));
    start += bytes;
  }
  return joined;
}

inline Ref join_parts(PyObject* all_batches, PyObject* all_counts, PyObject* all_means,
                      PyObject* all_factors) {
  static PyObject* names[] = {PyUnicode_InternFromString("fields"),
                              PyUnicode_InternFromString("ids"),
                              PyUnicode_InternFromString("weights")};
  static PyObject* kind =
      attribute(Ref(PyImport_ImportModule("rlblocks.batch")), "Batch").release();
  std::vector<Ref> fields, part_ids, part_weights, column;
  std::vector<i64> parts, counts;
  std::vector<double> means, factors;
  i64 part_count = PySequence_Size(all_counts), rows = 0;
  for (i64 part = 0; part < part_count; part++) {
    auto own = [&](PyObject* all) { return Ref(PySequence_GetItem(all, part)); };
    i64 count = from_python<i64>(own(all_counts));
    if (!count) continue;
    Ref batch = own(all_batches), mean = own(all_means);
    if (reinterpret_cast<PyObject*>(Py_TYPE(batch)) != kind) throw Unusual{};
    fields.emplace_back(PyObject_GenericGetAttr(batch, names[0]));
    part_ids.emplace_back(PyObject_GenericGetAttr(batch, names[1]));
    part_weights.emplace_back(PyObject_GenericGetAttr(batch, names[2]));
    if (!PyDict_CheckExact(fields.back()) || PyDict_Size(fields.back()) != PyDict_Size(fields[0])) {
      throw Unusual{};
    }
    if (mean != Py_None && !PyFloat_Check(mean) && !View::of(mean)) throw Unusual{};  // a device's
    means.push_back(mean == Py_None ? NAN : from_python<double>(mean));
    factors.push_back(from_python<double>(own(all_factors)));
    parts.push_back(part), counts.push_back(count), rows += count;
  }
  if (part_count < 0) throw Raised{};
  if (rows <= 0) throw Unusual{};

  Ref values[] = {Ref(PyDict_New()), concatenate(part_ids, span_of(counts), rows).tensor,
                  concatenate(part_weights, span_of(counts), rows).tensor};
  PyObject* name;
  for (Py_ssize_t place = 0; PyDict_Next(fields[0], &place, &name, nullptr); column.clear()) {
    if (!PyUnicode_CheckExact(name)) throw Unusual{};
    Ref key = borrow(name);
    for (Ref& own : fields) {
      PyObject* tensor = PyDict_GetItem(own, key);
      if (!tensor) throw Unusual{};
      column.push_back(borrow(tensor));
    }
    NewTensor joined = concatenate(column, span_of(counts), rows);
    if (PyDict_SetItem(values[0], key, joined.tensor)) throw Raised{};
  }

  View id_view = view_of(values[1]), weight_view = view_of(values[2]);
  if (!id_view.holds<i64>() || !weight_view.holds<float>() || !weight_view.is_vector(rows)) {
    throw Unusual{};
  }
  Tensor<i64> ids(id_view);
  Tensor<float> weights(weight_view);
  i64 width = ids.size / rows, most_id = i64((u64(1) << 63) / u64(part_count) - 1);
  double largest = FLT_MIN;
  for (i64 at = 0, start = 0; at < i64(parts.size()); start += counts[at++]) {
    for (i64& id : ids.part(start * width, counts[at] * width)) {
      if (id > most_id) throw Unusual{};
      id = id < 0 ? -1 : id * part_count + parts[at];
    }
    double sum = 0;
    float peak = 0;
    for (float weight : weights.part(start, counts[at])) {
      sum += weight, peak = std::max(peak, weight);
    }
    bool is_given = !std::isnan(means[at]);
    factors[at] /= std::max<double>(is_given ? means[at] : sum / double(counts[at]), FLT_MIN);
    largest = std::max(largest, is_given ? factors[at] : factors[at] * peak);
  }
  for (i64 at = 0, start = 0; at < i64(parts.size()); start += counts[at++]) {
    double scale = factors[at] / largest;
    for (float& weight : weights.part(start, counts[at])) weight = float(weight * scale);
  }

  Ref batch(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(kind), 0));
  for (int at = 0; at < 3; at++) {
    if (PyObject_GenericSetAttr(batch, names[at], values[at])) throw Raised{};
  }
  return tuple_of(batch, 1 / largest);
}
KERNEL(join_parts);

}  // namespace rlblocks
