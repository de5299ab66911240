// The twin of torch_kernels/waiting.py.
#pragma once
#include "rows.h"
#include "streams.h"

namespace rlblocks {

inline void receive(Stage& stage, PyObject* incoming, Marks marks, i64 start) {
  if (stage.storage.has_others) throw Unusual{};
  Incoming steps(incoming);
  i64 first = stage.base + start;
  copy_rows(stage.storage, steps, [&](i64 i) { return first + i; });
  Span<i64> positions = marks.row(POSITION), ends = marks.row(ENDS);
  for (i64 i = 0; i < steps.count; i++)
    stage.positions[first + i] = positions[i], stage.ended[first + i] = ends[i] > 0;
  for (auto& [name, carried] : stage.carried) {
    Ref all = ATTRIBUTE(incoming, "carried");
    PyObject* given = PyDict_GetItem(all, name);
    Reals values = given ? Reals(view_of(given)) : Reals();
    for (i64 i = 0; i < steps.count; i++) carried[first + i] = given ? values[i] : NAN;
  }
}
KERNEL(receive);

// `[2, windows]`: the step that closes each, and how far back from it the row's own step lies.
inline New<i64> find_windows(Stage& stage, Marks marks) {
  const Reach& reach = stage.reach;
  Span<i64> positions = marks.row(reach.crosses ? NUMBER : POSITION), numbers = marks.row(NUMBER);
  Span<i64> streams = marks.row(STREAM), endings = marks.row(ENDS), roles = marks.row(ROLE);
  std::vector<std::pair<i64, i64>> found;
  for (i64 i = 0; i < streams.size; i++) {
    if (streams[i] >= stage.stream_count) continue;
    i64 position = positions[i],
        furthest = std::min(position, reach.after - (roles[i] == REPEATED));
    bool ends = endings[i] && !reach.crosses;
    furthest -= (reach.stride - (position - furthest) % reach.stride) % reach.stride;
    for (i64 back = furthest; back >= (ends ? reach.shortest : reach.after); back -= reach.stride) {
      found.emplace_back(i, back);
    }
    if (!ends) continue;
    if (position < reach.shortest) {
      if (reach.short_episodes) found.emplace_back(i, position);
    } else if (reach.last_start && (position - reach.shortest) % reach.stride &&
               std::min(position, reach.shortest + reach.centre) <= numbers[i]) {
      found.emplace_back(i, reach.shortest);
    }
  }
  i64 count = i64(found.size());
  New<i64> windows(2, count);
  for (i64 i = 0; i < count; i++) std::tie(windows[i], windows[count + i]) = found[size_t(i)];
  return windows;
}

inline Ref closing_windows(PyObject*, Stage& stage, Marks marks, i64) {
  return tuple_of(find_windows(stage, marks), none());
}
KERNEL(closing_windows);

inline New<i64> waiting_window(Stage& stage, Marks marks, Tensor<i64> windows) {
  const Reach& reach = stage.reach;
  Span<i64> closers = windows.row(0), backs = windows.row(1), streams = marks.row(STREAM);
  Span<i64> positions = marks.row(reach.crosses ? NUMBER : POSITION), numbers = marks.row(NUMBER);
  std::vector<i64> predecessors = stage.last_in_call.earlier(streams);
  Span<i64> earlier = span_of(predecessors);
  New<i64> places(reach.width, closers.size);
  for (i64 i = 0; i < closers.size; i++) {
    i64 closer = closers[i], step = closer, distance = 0;
    for (i64 column = reach.width; column--;) {
      for (; distance < std::min(backs[i] + reach.centre - column, positions[closer]); distance++) {
        step = step < 0 ? step : earlier[step];
      }
      i64 in_ring =
          streams[closer] * stage.depth + (numbers[closer] - distance + stage.depth) % stage.depth;
      places[column * closers.size + i] = step < 0 ? in_ring : stage.base + step;
    }
  }
  return places;
}
KERNEL(waiting_window);

inline void keep_waiting(Stage& stage, Marks marks) {
  if (stage.storage.has_others) throw Unusual{};
  Span<i64> streams = marks.row(STREAM), numbers = marks.row(NUMBER);
  for (i64 i = 0; i < streams.size; i++) {
    i64 source = stage.base + i, target = streams[i] * stage.depth + numbers[i] % stage.depth;
    for (const Field& field : stage.storage.fields) {
      std::memcpy(field.at(target), field.at(source), size_t(field.rows.row_bytes));
    }
    stage.positions[target] = stage.positions[source], stage.ended[target] = stage.ended[source];
    for (auto& column : stage.carried) column.second[target] = column.second[source];
  }
}
KERNEL(keep_waiting);

inline New<i64> spread_ids(PyObject*, Tensor<i64> ids, Tensor<i64> places, i64 step, i64 base,
                           i64 count) {
  New<i64> spread(count);
  std::fill(spread.begin(), spread.end(), -1);
  for (i64 i = 0; ids && i < ids.size; i++) {
    i64 at = places.row(step < 0 ? places.shape[0] + step : step)[i] - base;
    if (at >= 0) spread[at] = std::max(spread[at], ids[i]);
  }
  return spread;
}
KERNEL(spread_ids);

}  // namespace rlblocks
