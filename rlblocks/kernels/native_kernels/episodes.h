// The twin of torch_kernels/episodes.py. Where that sorts the table, this keeps it sorted.
#pragma once
#include <unordered_map>

#include "sets.h"
#include "storage.h"

namespace rlblocks {

enum Which : i64 { FUTURE, FINAL, ANY };

// One episode's slots by position. They mostly come at the back and leave at the front.
struct Episode {
  using Step = std::pair<i64, i64>;  // a position, and its slot
  std::vector<Step> list;
  i64 number = 0, gone = 0, head = -1;  // `gone` have left from the front of the list
  i64 first = 0;                        // the first step's position
  bool touched = false, disordered = false, has_gaps = false;

  Span<Step> steps() { return span_of(list).part(gone, i64(list.size()) - gone); }
};

struct EpisodeOrder : Twin {
  using Twin::Twin;
  Links& links = get<Links&>("links");
  Span<Flag> among = get<Tensor<Flag>>("among");
  SlotSet* heads = get<SlotSet*>("heads");
  i64& stale = scalar<i64>("stale");

  struct Filed {
    Episode* episode;
    i64 position;
  };
  std::unordered_map<i64, Episode> episodes;
  std::vector<Filed> by_slot = std::vector<Filed>(among.size);
  Span<Filed> filed = span_of(by_slot);
};

inline void tidy(EpisodeOrder& order, Episode& episode) {
  auto& list = episode.list;
  if (episode.disordered || 2 * episode.gone > i64(list.size())) {
    list.erase(list.begin(), list.begin() + std::exchange(episode.gone, 0));
    if (list.capacity() > 4 * list.size()) list.shrink_to_fit();
  }
  if (episode.disordered) {
    auto has_left = [&](Episode::Step step) {
      EpisodeOrder::Filed filed = order.filed[step.second];
      return filed.episode != &episode || filed.position != step.first;
    };
    list.erase(std::remove_if(list.begin(), list.end(), has_left), list.end());
    std::sort(list.begin(), list.end());
  }
  episode.touched = episode.disordered = false;
  episode.head = episode.steps().size ? episode.steps()[0].second : -1;
  if (episode.head < 0) return void(order.episodes.erase(i64(episode.number)));
  episode.first = episode.steps()[0].first;
  episode.has_gaps = u64(list.back().first) - u64(episode.first) + 1 != u64(episode.steps().size);
  if (order.heads) order.heads->set(episode.head, true);
}

inline void refile(EpisodeOrder& order, Span<i64> slots) {
  const Links& links = order.links;
  std::vector<Episode::Step> leaving, coming;
  std::vector<Episode*> touched;
  auto touch = [&](Episode& episode) {
    if (std::exchange(episode.touched, true)) return;
    touched.push_back(&episode);
    if (order.heads && episode.head >= 0) order.heads->set(episode.head, false);
  };
  for (i64 slot : slots) {
    auto [episode, position] = order.filed[slot];
    bool member = order.among[slot] && slot + 1 < order.among.size;
    if (member && episode && episode->number == links.episodes[slot] &&
        position == links.positions[slot]) {
      continue;
    }
    if (episode) leaving.emplace_back(position, slot);
    if (member) coming.emplace_back(links.positions[slot], slot);
  }
  std::sort(leaving.begin(), leaving.end()), std::sort(coming.begin(), coming.end());
  for (Episode::Step step : leaving) {
    Episode* episode = std::exchange(order.filed[step.second].episode, nullptr);
    if (!episode) continue;  // slots may repeat
    touch(*episode);
    if (episode->steps()[0] == step) {
      episode->gone++;
    } else {
      episode->disordered = true;
    }
  }
  for (auto [position, slot] : coming) {
    if (order.filed[slot].episode) continue;
    Episode& episode = order.episodes[links.episodes[slot]];
    touch(episode);
    episode.number = links.episodes[slot];
    episode.disordered |= episode.steps().size && episode.list.back().first > position;
    episode.list.emplace_back(position, slot);
    order.filed[slot] = {&episode, position};
  }
  for (Episode* episode : touched) tidy(order, *episode);
}

inline void file_steps(EpisodeOrder& order, Tensor<i64> slots) {
  if (std::exchange(order.stale, 1)) return;  // and so it stays, should memory run out
  refile(order, slots);
  order.stale = 0;
}
KERNEL(file_steps);

inline void catch_up(EpisodeOrder& order) {
  if (!order.stale) return;
  std::fill(order.filed.begin(), order.filed.end(), EpisodeOrder::Filed{});
  order.episodes.clear();
  std::vector<i64> slots;
  for (i64 slot = 0; slot < order.among.size; slot++) {
    if (order.heads) order.heads->set(slot, false);
    if (order.among[slot]) slots.push_back(slot);
  }
  refile(order, span_of(slots));
  order.stale = 0;
}

// The steps around `position` with no gap between them.
inline Span<Episode::Step> run_around(Span<Episode::Step> steps, i64 position) {
  // This rises at every gap.
  auto missing = [&](const Episode::Step& step) { return u64(step.first) - (&step - steps.data); };
  i64 own = std::lower_bound(steps.begin(), steps.end(), Episode::Step{position, 0}) - steps.data;
  u64 gaps = missing(steps[own]);
  auto* first = std::partition_point(steps.begin(), &steps[own],
                                     [&](auto& step) { return missing(step) != gaps; });
  auto* end = std::partition_point(&steps[own], steps.end(),
                                   [&](auto& step) { return missing(step) == gaps; });
  return {first, end - first};
}

inline New<i64> pick_steps(Ledger& ledger, PyObject*, EpisodeOrder& order, Tensor<i64> window,
                           i64 centre, i64 which, double discount, Tensor<i64> offsets) {
  catch_up(order);
  Span<i64> slots = window.row(centre);
  New<i64> picked(slots.size);
  double rate = std::log(std::max(discount, 1e-300));
  std::vector<const i64*> found(slots.size);
  for (i64 slot : slots) prefetch(&order.filed[slot]);
  for (i64 slot : slots) prefetch(order.filed[slot].episode);
  for (i64 i = 0; i < slots.size; i++) {
    double fraction = offsets || which == FINAL ? 0 : next_random(ledger);
    auto [episode, position] = order.filed[slots[i]];
    found[i] = &slots[i];
    if (!episode) continue;
    bool whole = !episode->has_gaps;
    Span<Episode::Step> run = whole ? episode->steps() : run_around(episode->steps(), position);
    i64 own = position - (whole ? episode->first : run[0].first), last = run.size - 1, at = last;
    check_bounds(own >= 0 && own <= last);
    if (offsets) {
      at = own + std::clamp(offsets[i], -own, last - own);
    } else if (which != FINAL) {
      i64 first = which == ANY ? 0 : own;
      double choices = double(last - first + 1);
      double ahead = discount < 1 ? std::log1p(fraction * std::expm1(choices * rate)) / rate
                                  : fraction * choices;
      at = std::min(first + i64(ahead), last);
    }
    prefetch(found[i] = &run[at].second);
  }
  for (i64 i = 0; i < slots.size; i++) picked[i] = *found[i];
  return picked;
}
KERNEL(pick_steps);

inline New<i64> episode_slots(Ledger& ledger, PyObject*, EpisodeOrder& order, i64 count) {
  catch_up(order);
  check_bounds(order.heads);
  New<i64> slots(count);
  std::vector<double> seconds(count);
  double episodes = order.heads->tree.total();
  for (i64 i = 0; i < count; i++) {
    u64 bits = claim(ledger);
    slots[i] = i64(unit(bits) * episodes), seconds[i] = second_of_pair(bits);
  }
  select_in_place(order.heads->tree, slots, 0);
  for (i64 i = 0; i < count; i++) {
    if (Episode* episode = order.filed[slots[i]].episode) {
      Span<Episode::Step> steps = episode->steps();
      slots[i] = steps[i64(seconds[i] * double(steps.size))].second;
    }
  }
  return slots;
}
KERNEL(episode_slots);

inline Ref replace_rows(PyObject* old, PyObject* given, Tensor<double> numbers, double share) {
  std::vector<std::pair<View, View>> parts;
  PyObject *key, *values;
  for (Py_ssize_t at = 0; PyDict_Next(old, &at, &key, &values);) {
    std::optional<View> to = View::of(values), from = View::of(entry_of(given, key));
    if (!to || !from || to->dtype != from->dtype || !to->count || !from->shape.size ||
        !to->is_contiguous() || !from->is_contiguous()) {
      throw Unusual{};
    }
    Shape ours = to->shape, theirs = from->shape;
    bool by_row = theirs[0] == ours[0], by_step = theirs[0] == ours[0] * ours[1];
    bool fits = std::equal(ours.begin() + 2, ours.end(), theirs.begin() + 1, theirs.end()) ||
                (theirs.size == 1 && to->count == ours[0] * ours[1]);
    if (!(by_row || by_step) || !fits) throw Unusual{};
    parts.emplace_back(*to, *from);
  }
  std::vector<i64> chosen(numbers.size + 1);
  i64 count = 0;
  for (i64 row = 0; row < numbers.size; row++) chosen[count] = row, count += numbers[row] < share;
  for (auto& part : parts) {
    View to = part.first, from = part.second;
    i64 steps = to.shape[1], width = from.row_bytes;
    bool by_row = from.shape[0] == to.shape[0];
    check_bounds(to.shape[0] == numbers.size);
    with_copier(width, [&](auto copy) {
      for (i64 row : span_of(chosen).part(0, count)) {
        for (i64 at = row * steps; at < (row + 1) * steps; at++) {
          copy(to.data + at * width, from.data + (by_row ? row : at) * width);
        }
      }
    });
  }
  return borrow(old);
}
KERNEL(replace_rows);

}  // namespace rlblocks
