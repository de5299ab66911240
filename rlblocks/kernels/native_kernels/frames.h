// The twin of storage/frames.py.
#pragma once
#include "blobs.h"

namespace rlblocks {

// The blobs of a call's images. They are all made first, so that writing them cannot fail.
class NewFrames {
 public:
  NewFrames(Storage& storage, const Incoming& rows, Span<i64> slots) {
    for (const SharedFrames& frames : storage.shared) {
      Values obs(rows, *frames.obs), next_obs(rows, *frames.next_obs);
      Span<PyObject*> held = frames.next_obs->blobs;
      std::unordered_map<i64, PyObject*> coming;
      i64 size = frames.obs->rows.row_bytes;
      for (i64 i = 0; i < slots.size; i++) {
        i64 slot = slots[i];
        if (slot == held.size - 1) continue;
        const char *own = obs.row(i), *next = next_obs.row(i);
        i64 earlier = hint(frames, own);
        auto found = coming.find(earlier);
        PyObject* known = found == coming.end() ? held[earlier] : found->second;
        Span<char> bytes = bytes_of(known);
        bool is_equal = bytes.size == size && !std::memcmp(bytes.data, own, size_t(size));
        blobs_.emplace_back(&frames.obs->blobs[slot],
                            is_equal ? borrow(known) : Ref(PyBytes_FromStringAndSize(own, size)));
        blobs_.emplace_back(&held[slot], Ref(PyBytes_FromStringAndSize(next, size)));
        if (i + 1 < slots.size) coming[slot] = blobs_.back().second;
        hint(frames, next) = uint32_t(slot);
      }
    }
  }
  void write() {
    for (auto& [place, blob] : blobs_) Py_DECREF(std::exchange(*place, blob.release()));
  }

 private:
  std::vector<std::pair<PyObject**, Ref>> blobs_;

  static uint32_t& hint(const SharedFrames& frames, const char* row) {
    check_bounds(8 * frames.factors.size <= frames.obs->rows.row_bytes && frames.hints.size > 1);
    u64 sum = 0;
    for (i64 at = 0; at < frames.factors.size; at++)
      sum += load<u64>(row + 8 * at) * frames.factors.data[at];
    return frames.hints[i64(sum % u64(frames.hints.size - 1))];
  }
};

}  // namespace rlblocks
