// The twin of torch_kernels/links.py.
#pragma once
#include "structures.h"

namespace rlblocks {

// Reviews one slot at a time, and lists those that it was given and those that changed.
class Review {
 public:
  Review(Ledger& ledger, Links& links, bool report)
      : links_(links),
        spare_(ledger.capacity),
        span_(links.before + links.reach.after),
        report_(report) {
    if (report) changed_.reserve(16);
  }

  void around(i64 slot) {
    if (report_) changed_.push_back(slot);
    if (slot == spare_) return;
    const Reach& reach = links_.reach;
    bool step =
        links_.roles[slot] != FILLER && !(links_.shares_frames && links_.previous[slot] == slot);
    links_.step_count += i64(step) - bool(links_.steps[slot]);
    links_.steps[slot] = step;
    // Offsets count from `slot`. The rows whose windows hold it begin at `row`.
    i64 behind = 0, ahead = 0, row = slot, end = slot, last_ended = INT64_MIN;
    for (i64 at = slot; behind < span_ && links_.previous[at] != at;) {
      at = links_.previous[at];
      if (++behind <= reach.after) row = at;
      if (reach.crosses && last_ended == INT64_MIN && links_.ended[at]) last_ended = -behind;
    }
    for (;; end = links_.next[end], ahead++) {
      if (links_.ended[end]) last_ended = ahead;
      if (ahead == span_ || links_.next[end] == end) break;
    }
    for (i64 offset = -std::min(behind, reach.after); offset <= std::min(ahead, links_.before);
         offset++) {
      bool closed =
          last_ended >= (reach.crosses ? std::min(offset + reach.shortest, ahead) : ahead);
      bool drawable = is_drawable(row, behind + offset, ahead - offset, closed);
      if (links_.drawable.set(row, drawable) && report_ && offset) changed_.push_back(row);
      row = links_.next[row];
    }
  }
  Ref slots() { return report_ ? tensor_of(span_of(changed_)) : none(); }

 private:
  Links& links_;
  i64 spare_, span_;
  bool report_;
  std::vector<i64> changed_;

  bool is_drawable(i64 row, i64 behind, i64 ahead, bool closed) const {
    const Reach& reach = links_.reach;
    if (links_.roles[row] != STEP || !(closed || ahead >= reach.after)) return false;
    i64 position = links_.positions[row];
    bool long_enough = ahead >= reach.shortest || (reach.short_episodes && !position);
    bool on_stride = reach.crosses || reach.stride == 1 || position % reach.stride == 0 ||
                     (reach.last_start && closed && ahead == reach.shortest);
    return long_enough && on_stride &&
           behind >= std::min(position, reach.before) + links_.shares_frames;
  }
};

inline Ref review(Ledger& ledger, Links& links, Tensor<i64> slots) {
  Review review(ledger, links, true);
  for (i64 slot : slots) review.around(slot);
  return review.slots();
}
KERNEL(review);

inline Ref link(Ledger& ledger, Links& links, Tensor<i64> slots, Marks marks, Tensor<i64> cut,
                bool report) {
  i64 spare = ledger.capacity;
  std::vector<i64> neighbours;
  neighbours.reserve(size_t(2 * slots.size));
  for (i64 slot : slots) {
    i64 earlier = links.previous[slot], later = links.next[slot];
    if (earlier != slot) links.next[earlier] = earlier, neighbours.push_back(earlier);
    if (later != slot) links.previous[later] = later, neighbours.push_back(later);
    links.previous[slot] = links.next[slot] = slot;
  }
  Span<i64> follows = marks.row(FOLLOWS), positions = marks.row(POSITION),
            numbers = marks.row(NUMBER);
  Span<i64> streams = marks.row(STREAM), ends = marks.row(ENDS), roles = marks.row(ROLE);
  for (i64 i = 0; i < slots.size; i++) {
    i64 slot = slots[i], previous = follows[i] < -1 ? slots[-2 - follows[i]] : spare;
    if (slot == spare) continue;
    if (follows[i] >= 0) {
      i64 place = follows[i] % spare, id = ledger.ids[place];
      if ((links.shares_frames ? id & ~REMOVED : id) == follows[i]) previous = place;
    }
    if (previous != spare) links.previous[slot] = previous, links.next[previous] = slot;
    links.positions[slot] = positions[i];
    links.episodes[slot] = i64(u64(numbers[i] - positions[i]) * MOST_STREAMS + u64(streams[i]));
    links.ended[slot] = ends[i] > 0;
    links.roles[slot] = int8_t(roles[i]);
  }
  Review review(ledger, links, report);
  for (Span<i64> part : {Span<i64>(slots), span_of(neighbours), Span<i64>(cut)}) {
    for (i64 slot : part) review.around(slot);
  }
  return review.slots();
}
KERNEL(link);

inline New<i64> held_ids(Links& links, Tensor<i64> slots, Tensor<i64> ids) {
  New<i64> held(ids.size);
  for (i64 i = 0; i < ids.size; i++) held[i] = links.steps[slots[i]] ? ids[i] : -1;
  return held;
}
KERNEL(held_ids);

}  // namespace rlblocks
