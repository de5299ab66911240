// The twin of torch_kernels/windows.py.
#pragma once
#include "blobs.h"

namespace rlblocks {

// A step at a time for the whole batch, so that the cache misses overlap.
inline New<i64> window(Links* links, Tensor<i64> slots, i64 before, i64 after) {
  i64 count = slots.size;
  if (!links) before = after = 0;
  New<i64> places(before + 1 + after, count);
  std::copy(slots.begin(), slots.end(), places.part(before * count, count).begin());
  auto hop = [&](Span<i64> neighbours, i64 from, i64 to) {
    Span<i64> source = places.part(from * count, count), target = places.part(to * count, count);
    look_up_all(neighbours, source, target);
  };
  for (i64 step = before; step > 0; step--) hop(links->previous, step, step - 1);
  for (i64 step = before; step < before + after; step++) hop(links->next, step, step + 1);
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
  Span<i64> row(i64 step) const { return places.part(step * count, count); }
  i64 at(i64 step, i64 row) const { return places[step * count + row]; }
  bool is_beyond(i64 step, i64 row) const { return step && at(step, row) == at(step - 1, row); }
  // How many do not lie past an edge.
  i64 real(i64 row) const {
    i64 found = 0;
    for (i64 step = 0; step < steps; step++) found += !is_beyond(step, row);
    return found;
  }
};

inline double power(double gamma, i64 steps) {
  return steps > 2 ? std::pow(gamma, double(steps)) : steps > 1 ? gamma * gamma : steps ? gamma : 1;
}

template <class T>
Ref discounted_sum_as(const Field& field, const Field* stop, const Steps& steps, double gamma) {
  i64 count = steps.count, numbers = field.numbers;
  New<T> sums(Shape{&steps.count, 1}, field.shape());
  std::vector<double> totals(size_t(2 * count));
  double *total = totals.data(), *stopped = total + count;
  for (i64 j = 0; j < numbers; j++) {
    if (j) std::fill(totals.begin(), totals.end(), 0);
    for (i64 step = 0; step < steps.steps; step++) {
      Span<i64> now = steps.row(step), before = steps.row(std::max<i64>(step - 1, 0));
      double factor = power(gamma, step);
      field.each_real(now, j, [=](i64 i, double value) {
        total[i] += (step && now.data[i] == before.data[i]) || stopped[i] ? 0 : value * factor;
      });
      if (!stop) continue;
      stop->each_real(now, j * stop->numbers / numbers,
                      [=](i64 i, double flag) { stopped[i] += flag != 0; });
    }
    for (i64 i = 0; i < count; i++) sums[i * numbers + j] = T(total[i]);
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
  New<float> discounts(Shape{&steps.count, 1}, flag.numbers == 1 ? Shape{} : flag.shape());
  i64 agents = flag.numbers;
  float whole = float(power(gamma, count));
  for (i64 row = 0; row < steps.count; row++) {
    i64 real = count;
    while (steps.is_beyond(real - 1, row)) real--;
    std::fill_n(&discounts.data[row * agents], agents,
                real == count ? whole : float(power(gamma, real)));
  }
  for (i64 agent = 0; agent < agents; agent++) {
    for (i64 step = 0; step < count; step++) {
      flag.each_real(steps.row(step), agent, [=, found = discounts.data](i64 i, double ended) {
        found[i * agents + agent] *= float(ended == 0);
      });
    }
  }
  return discounts;
}
KERNEL(discount);

// Both stacks of a row are copied together, as they share most of their frames.
inline Ref stacks(Storage& storage, PyObject* key, Links* links, Tensor<i64> places, i64 start,
                  i64 end, i64 depth, PyObject* next_key) {
  const Field &field = storage.readable(key),
              *next = next_key == Py_None ? nullptr : &storage.readable(next_key);
  i64 count = places.shape[1], bytes = field.rows.row_bytes, shape[] = {count, depth};
  check_bounds(!next || next->rows.row_bytes == bytes);
  Steps all(places, 0, end + 1), covered(places, start, end + 1 - start);
  auto slot = [&](i64 step, i64 row) {
    i64 place = all.at(step, row);
    return links ? links->previous[place] : place;
  };
  NewTensor own(field.rows.dtype, Shape{shape, 2}, field.shape());
  std::optional<NewTensor> later;
  if (next) later.emplace(field.rows.dtype, Shape{shape, 2}, field.shape());
  struct Copy {
    const Field* from;
    i64 slot;
    char *first, *second;
  };
  std::vector<Copy> copies;
  copies.reserve(size_t(product(2 * count, depth)));
  for (i64 row = 0; row < count; row++) {
    size_t first = copies.size();
    for (i64 i = 0; i < depth; i++) {
      char* target = own.bytes.data + (row * depth + i) * bytes;
      copies.push_back({&field, slot(start + 1 - depth + i, row), target, nullptr});
    }
    for (i64 shift = covered.real(row), i = 0; next && i < depth; i++) {
      char* target = later->bytes.data + (row * depth + i) * bytes;
      if (i + shift < depth) {
        copies[first + size_t(i + shift)].second = target;
      } else if (i + 1 < depth) {
        copies.push_back({&field, slot(start + 1 - depth + i + shift, row), target, nullptr});
      } else {
        copies.push_back({next, all.at(end, row), target, nullptr});
      }
    }
  }
  if (field.blobs || (next && next->blobs)) {
    BlobCopies blobs(2 * copies.size());
    for (const Copy& copy : copies) {
      blobs.add(*copy.from, copy.slot, copy.first);
      if (copy.second) blobs.add(*copy.from, copy.slot, copy.second);
    }
    blobs.run(own.bytes.size);
  } else {
    copy_in_parts(2 * own.bytes.size, i64(copies.size()), [&](i64 start, i64 stop) {
      with_copier(bytes, [&](auto copy_row) {
        for (const Copy& copy : span_of(copies).part(start, stop - start)) {
          copy_row(copy.first, copy.from->at(copy.slot));
          if (copy.second) copy_row(copy.second, copy.first);
        }
      });
    });
  }
  return tuple_of(own.tensor, later ? later->tensor : none());
}
KERNEL(stacks);

}  // namespace rlblocks
