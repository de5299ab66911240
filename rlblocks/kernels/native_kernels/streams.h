// The twins of streams.py.
#pragma once
#include "storage.h"

namespace rlblocks {

// Finds each step's predecessor among a call's steps, at no cost for the streams that have none.
class LastInCall {
 public:
  explicit LastInCall(i64 streams) : last_(size_t(streams + 1), -1) {}

  std::vector<i64> earlier(Span<i64> streams) {
    Span<i64> last = span_of(last_);
    for (i64 stream : streams) last[stream] = -1;
    std::vector<i64> found;
    found.reserve(size_t(streams.size));
    for (i64 i = 0; i < streams.size; i++) found.push_back(std::exchange(last[streams[i]], i));
    return found;
  }

 private:
  std::vector<i64> last_;
};

struct Streams : Twin {
  i64 count = get<i64>("count");
  std::optional<Reach> reach;
  Span<i64> newest = get<Tensor<i64>>("newest"), length = get<Tensor<i64>>("length");
  Span<i64> steps = get<Tensor<i64>>("steps");
  Storage &last_frames = get<Storage&>("last_frames"), &no_steps = get<Storage&>("no_steps");
  std::vector<Ref> flags = items(kept("flags"));
  std::vector<std::pair<Ref, Ref>> frames;
  LastInCall last_in_call{count};

  explicit Streams(PyObject* object) : Twin(object) {
    if (PyObject* given = kept("reach"); given != Py_None) reach.emplace(given);
    PyObject* pairs = kept("frames");
    for (Ref& next_key : items(pairs))
      frames.emplace_back(next_key, borrow(entry_of(pairs, next_key)));
  }
};

struct Stage : Twin {
  Reach reach{kept("reach")};
  i64 depth = get<i64>("depth"), base = get<i64>("base"), stream_count = get<i64>("stream_count");
  bool last_flags = get<bool>("last_flags");
  Storage& storage = get<Storage&>("storage");
  Span<i64> positions = get<Tensor<i64>>("positions");
  Span<Flag> ended = get<Tensor<Flag>>("ended");
  std::vector<std::pair<Ref, Span<double>>> carried;
  LastInCall last_in_call{stream_count};

  explicit Stage(PyObject* object) : Twin(object) {
    PyObject* columns = kept("carried");
    for (Ref& name : items(columns))
      carried.emplace_back(name, Tensor<double>(view_of(entry_of(columns, name))));
  }
};

}  // namespace rlblocks
