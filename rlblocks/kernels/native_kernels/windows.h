// The twin of torch_kernels/windows.py.
#pragma once
#include "storage.h"

namespace rlblocks {

// A step at a time for the whole batch, so that the cache misses overlap.
inline New<i64> window(Links* links, Tensor<i64> slots, i64 before, i64 after) {
  i64 count = slots.size;
  if (!links) before = after = 0;
  New<i64> places(before + 1 + after, count);
  std::copy(slots.begin(), slots.end(), places.part(before * count, count).begin());
  for (i64 at = before * count; at--;) places[at] = links->previous[places[at + count]];
  for (i64 at = (before + 1) * count; at < places.size; at++)
    places[at] = links->next[places[at - count]];
  if (before && links->shares_frames) {
    for (i64& place : places) place = links->steps[place] ? place : links->next[place];
  }
  return places;
}
KERNEL(window);

inline New<i64> by_row(Tensor<i64> places, i64 start, i64 stop) {
  i64 steps = stop - start;
  New<i64> rows(places.shape[1], steps);
  for (i64 step = 0; step < steps; step++) {
    Span<i64> column = places.row(start + step);
    for (i64 i = 0; i < column.size; i++) rows[i * steps + step] = column[i];
  }
  return rows;
}
KERNEL(by_row);

// `steps` steps of each of `count` rows.
struct Steps {
  i64 count, steps;
  Span<i64> places;

  Steps(const Tensor<i64>& all, i64 start, i64 steps)
      : count(all.shape[1]), steps(steps), places(all.part(start * count, steps * count)) {}
  i64 at(i64 step, i64 row) const { return places[step * count + row]; }
  bool is_beyond(i64 step, i64 row) const { return step && at(step, row) == at(step - 1, row); }
  // How many do not lie past an edge.
  i64 real(i64 row) const {
    i64 found = 0;
    for (i64 step = 0; step < steps; step++) found += !is_beyond(step, row);
    return found;
  }
};

inline std::vector<double> powers(double gamma, i64 count) {
  std::vector<double> found(size_t(count), 1);
  for (i64 i = 1; i < count; i++) found[size_t(i)] = i == 1 ? gamma : std::pow(gamma, double(i));
  return found;
}

template <class T>
Ref discounted_sum_as(const Field& field, const Field* stop, const Steps& steps, double gamma) {
  for (i64 place : steps.places) prefetch(field.at(place));
  New<T> sums(Shape{&steps.count, 1}, field.shape());
  std::vector<double> factors = powers(gamma, steps.steps);
  for (i64 row = 0; row < steps.count; row++) {
    for (i64 j = 0; j < field.numbers; j++) {
      double sum = 0;
      for (i64 step = 0; step < steps.steps; step++) {
        if (steps.is_beyond(step, row)) continue;
        i64 place = steps.at(step, row);
        sum += field.real(field.at(place), j) * factors[size_t(step)];
        if (stop && stop->real(stop->at(place), j * stop->numbers / field.numbers) != 0) break;
      }
      sums[row * field.numbers + j] = T(sum);
    }
  }
  return sums.tensor;
}

inline Ref discounted_sum(Storage& storage, PyObject* key, Tensor<i64> places, i64 start, i64 count,
                          double gamma, PyObject* stop_key) {
  const Field &field = storage.reals(key),
              *stop = stop_key == Py_None ? nullptr : &storage.reals(stop_key);
  Steps steps(places, start, count);
  return field.holds<double>() ? discounted_sum_as<double>(field, stop, steps, gamma)
                               : discounted_sum_as<float>(field, stop, steps, gamma);
}
KERNEL(discounted_sum);

inline New<float> discount(Storage& storage, PyObject* key, Tensor<i64> places, i64 start,
                           i64 count, double gamma) {
  const Field& flag = storage.reals(key);
  Steps steps(places, start, count);
  for (i64 place : steps.places) prefetch(flag.at(place));
  New<float> discounts(Shape{&steps.count, 1}, flag.numbers == 1 ? Shape{} : flag.shape());
  std::vector<double> factors = powers(gamma, count + 1);
  for (i64 row = 0; row < steps.count; row++) {
    for (i64 real = steps.real(row), agent = 0; agent < flag.numbers; agent++) {
      bool going_on = true;
      for (i64 step = 0; step < count; step++)
        going_on &= flag.real(flag.at(steps.at(step, row)), agent) == 0;
      discounts[row * flag.numbers + agent] = going_on ? float(factors[size_t(real)]) : 0;
    }
  }
  return discounts;
}
KERNEL(discount);

// Both stacks of a row are copied together, as they share most of their frames.
inline Ref stacks(Storage& storage, PyObject* key, Links* links, Tensor<i64> places, i64 start,
                  i64 end, i64 depth, PyObject* next_key) {
  const Field &field = storage[key], *next = next_key == Py_None ? nullptr : &storage[next_key];
  i64 count = places.shape[1], bytes = field.rows.row_bytes, shape[] = {count, depth};
  check_bounds(!next || next->rows.row_bytes == bytes);
  Steps all(places, 0, end + 1), covered(places, start, end + 1 - start);
  auto frame = [&](i64 step, i64 row) {
    i64 place = all.at(step, row);
    return field.at(links ? links->previous[place] : place);
  };
  std::vector<const char*> sources;
  sources.reserve(size_t(product(2 * count, depth)));
  for (i64 row = 0; row < count; row++) {
    for (i64 step = start + 1 - depth; step <= start; step++) sources.push_back(frame(step, row));
    if (!next) continue;
    i64 last = start + covered.real(row) - 1;
    for (i64 step = last + 2 - depth; step <= last; step++) sources.push_back(frame(step, row));
    sources.push_back(next->at(all.at(end, row)));
  }
  NewTensor own(field.rows.dtype, Shape{shape, 2}, field.shape());
  std::optional<NewTensor> later;
  if (next) later.emplace(field.rows.dtype, Shape{shape, 2}, field.shape());
  {
    WithoutGil released(own.bytes.size);
    with_copier(bytes, [&](auto copy_row) {
      size_t at = 0;
      for (i64 row = 0; row < count; row++) {
        for (NewTensor* stack : {&own, later ? &*later : nullptr}) {
          for (i64 i = 0; stack && i < depth; i++, at++) {
            if (at + 8 < sources.size()) prefetch(sources[at + 8]);
            copy_row(stack->bytes.data + (row * depth + i) * bytes, sources[at]);
          }
        }
      }
    });
  }
  return tuple_of(own.tensor, later ? later->tensor : none());
}
KERNEL(stacks);

}  // namespace rlblocks
