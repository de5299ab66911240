// The twins of structures.py.
#pragma once
#include "binding.h"

namespace rlblocks {

constexpr i64 NO_ID = -(i64(1) << 62), REMOVED = INT64_MIN;

struct Ledger : Twin {
  using Twin::Twin;
  i64 capacity = get<i64>("capacity");
  i64 &size = scalar<i64>("size"), &arrived = scalar<i64>("arrived");
  i64 &origin = scalar<i64>("origin"), &least_new_id = scalar<i64>("least_new_id");
  i64 &key = scalar<i64>("key"), &draws = scalar<i64>("draws");
  Span<i64> ids = get<Tensor<i64>>("ids"), arrivals = get<Tensor<i64>>("arrivals");
  double& fill_rate = scalar<double>("fill_rate");
  Span<int32_t> scratch = get<Tensor<int32_t>>("scratch");
};

constexpr i64 FAN_OUT = 16;  // of every tree: a node's children fill two cache lines

struct SumTree : Twin {
  using Twin::Twin;
  i64 count = get<i64>("count");
  Span<double> values = get<Tensor<double>>("values");
  std::vector<Span<double>> sums = tensors<double>("sums"), minima = tensors<double>("minima");

  double total() const {
    double sum = 0;
    for (double each : sums.back()) sum += each;
    return sum;
  }
};

struct SlotSet : Twin {
  using Twin::Twin;
  Span<Flag> flags = get<Tensor<Flag>>("flags");
  SumTree& tree = get<SumTree&>("tree");

  // Counts are whole numbers, so adding to the sums is exact. Returns whether the slot changed.
  bool set(i64 slot, bool member) {
    if (slot == tree.count || bool(flags[slot]) == member) return false;
    flags[slot] = member;
    for (Span<double> level : tree.sums) {
      level[slot] += member ? 1 : -1;
      slot /= FAN_OUT;
    }
    return true;
  }
};

struct Priorities : Twin {
  using Twin::Twin;
  Span<double> values = get<Tensor<double>>("values");
  double& highest = scalar<double>("highest");
};

enum Role : int8_t { STEP, CONTEXT, FILLER, REPEATED };
enum Mark { STREAM, LAST, FOLLOWS, POSITION, NUMBER, ENDS, ROLE, GAP, MARKS };
constexpr i64 FLAGGED = 1, CUT = 2, IN_CALL = 1, EARLIER = 2, MOST_STREAMS = 1 << 24;

struct Marks {
  Span<i64> all;
  i64 count;

  Marks(Span<i64> all, i64 count) : all(all), count(count) {}
  explicit Marks(const View& view) : all(Tensor<i64>(view)), count(view.shape[1]) {}
  Marks() : count(0) {}
  Span<i64> row(Mark mark) const { return all.part(mark * count, count); }
};

struct Reach {
  i64 before, centre, after, width, shortest, stride;
  bool short_episodes, last_start, crosses;

  explicit Reach(PyObject* reach) {
    auto number = [&](const char* name) { return from_python<i64>(attribute(reach, name)); };
    before = number("before"), centre = number("centre"), after = number("after");
    width = number("width"), shortest = number("shortest"), stride = number("stride");
    short_episodes = number("short_episodes"), last_start = number("last_start");
    crosses = number("crosses");
  }
};

struct Links : Twin {
  using Twin::Twin;
  Reach reach{kept("reach")};
  bool shares_frames = get<bool>("shares_frames");
  i64 before = get<i64>("before"), &step_count = scalar<i64>("step_count");
  Span<i64> previous = get<Tensor<i64>>("previous"), next = get<Tensor<i64>>("next");
  Span<i64> positions = get<Tensor<i64>>("positions"), episodes = get<Tensor<i64>>("episodes");
  Span<int8_t> roles = get<Tensor<int8_t>>("roles");
  Span<Flag> ended = get<Tensor<Flag>>("ended"), steps = get<Tensor<Flag>>("steps");
  SlotSet& drawable = get<SlotSet&>("drawable");
};

}  // namespace rlblocks
