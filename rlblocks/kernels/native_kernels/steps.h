// The twin of torch_kernels/steps.py.
#pragma once
#include "streams.h"

namespace rlblocks {

inline void episode_ends(Streams& streams, const Incoming& steps, Span<i64> ends) {
  if (streams.flags.empty()) return;
  const Field &one = streams.no_steps.reals(streams.flags.front()),
              &other = streams.no_steps.reals(streams.flags.back());
  Values ones(steps, one), others(steps, other);
  for (i64 i = 0; i < steps.count; i++) {
    bool all = true;
    for (i64 agent = 0; agent < one.numbers; agent++) {
      all &= ones.real(i, agent) != 0 || others.real(i, other.numbers > 1 ? agent : 0) != 0;
    }
    ends[i] = all ? FLAGGED : 0;
  }
}

// Sets `differ` where a step's `obs` is not the `next_obs` of the step before it.
inline void compare_frames(Streams& streams, const Incoming& steps, Span<i64> stream,
                           Span<i64> earlier, Span<i64> differ) {
  for (auto& [next_key, key] : streams.frames) {
    const Field &last = streams.last_frames[next_key], &field = streams.no_steps[key];
    if (last.rows.dtype != field.rows.dtype) throw Unusual{};
    Values frames(steps, field);
    std::optional<Values> next_frames;
    for (i64 i = 0; i < steps.count; i++) {
      if (earlier[i] >= 0 && !next_frames) next_frames.emplace(steps, last);
      const char* before = earlier[i] < 0 ? last.at(stream[i]) : next_frames->row(earlier[i]);
      differ[i] |= std::memcmp(frames.row(i), before, size_t(field.rows.row_bytes)) != 0;
    }
  }
}

struct Found {
  bool gap = false, start = false, end = false;
};

// `marks` are zeros, but for the streams.
inline Found mark(Streams& streams, const Incoming& steps, Marks marks) {
  i64 count = steps.count;
  auto row = [&](Mark mark) { return marks.row(mark); };
  Span<i64> stream = row(STREAM), last = row(LAST);
  std::vector<i64> predecessors = streams.last_in_call.earlier(stream);
  Span<i64> earlier = span_of(predecessors);
  for (i64 i = 0; i < count; i++) {
    last[i] = stream[i];
    if (earlier[i] >= 0) last[earlier[i]] = streams.count;
  }
  Found found;
  if (!streams.reach) return found;
  const Reach& reach = *streams.reach;
  Span<i64> follows = row(FOLLOWS), positions = row(POSITION), numbers = row(NUMBER);
  Span<i64> ends = row(ENDS), roles = row(ROLE), gaps = row(GAP);
  episode_ends(streams, steps, ends);
  compare_frames(streams, steps, stream, earlier, gaps);
  for (i64 i = 0; i < count; i++) {
    i64 before = earlier[i], own = stream[i];
    bool in_call = before >= 0, begins = in_call ? ends[before] : !streams.length[own];
    gaps[i] = begins || !gaps[i] ? 0 : in_call ? IN_CALL : EARLIER;
    if (gaps[i] == IN_CALL) ends[before] = CUT;
    begins |= gaps[i] > 0;
    positions[i] = begins ? 0 : in_call ? positions[before] + 1 : streams.length[own];
    numbers[i] = in_call ? numbers[before] + 1 : streams.steps[own];
    follows[i] = begins && !reach.crosses ? -1 : in_call ? -2 - before : streams.newest[own];
    if (reach.crosses && numbers[i] % reach.stride) roles[i] = CONTEXT;
    found.gap |= gaps[i] > 0, found.start |= begins, found.end |= ends[i] || gaps[i] == IN_CALL;
  }
  return found;
}

inline Ref mark_steps(PyObject*, Streams& streams, PyObject* incoming, PyObject* given) {
  Incoming steps(incoming);
  i64 count = steps.count;
  New<i64> marks(streams.reach ? MARKS : 2, count);
  std::fill(marks.begin(), marks.end(), 0);
  if (PyLong_Check(given)) {
    std::fill_n(marks.begin(), count, from_python<i64>(given));
  } else {
    std::copy_n(from_python<Tensor<i64>>(given).part(0, count).begin(), count, marks.begin());
  }
  Found found = mark(streams, steps, {marks, count});
  return tuple_of(marks, found.gap, found.start, found.end);
}
KERNEL(mark_steps);

inline void keep_frames(Streams& streams, Marks marks, Incoming steps) {
  Span<i64> last = marks.row(LAST);
  for (auto& keys : streams.frames) {
    const Field& field = streams.last_frames[keys.first];
    Values frames(steps, field);
    for (i64 i = 0; i < steps.count; i++) {
      if (last[i] < streams.count) frames.copy(i, field.at(last[i]));
    }
  }
}
KERNEL(keep_frames);

inline void remember_steps(Streams& streams, Marks marks, Tensor<i64> ids) {
  Span<i64> last = marks.row(LAST);
  for (i64 i = 0; ids && i < last.size; i++) streams.newest[last[i]] = ids[i];
  if (!streams.reach) return;
  Span<i64> positions = marks.row(POSITION), numbers = marks.row(NUMBER), ends = marks.row(ENDS);
  for (i64 i = 0; i < last.size; i++) {
    streams.length[last[i]] = ends[i] ? 0 : positions[i] + 1;
    streams.steps[last[i]] = numbers[i] + 1;
  }
}
KERNEL(remember_steps);

}  // namespace rlblocks
