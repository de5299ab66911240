// Twins of whole calls, stage for stage, as a small step would otherwise be bound by Python. They
// run the same kernels and ask the same blocks. A call that is unusual returns NotImplemented
// before it has asked or changed anything, and Python words every refusal of a block's answer.
#pragma once
#include "frames.h"
#include "links.h"
#include "placing.h"
#include "rows.h"
#include "steps.h"
#include "waiting.h"
#include "windows.h"

namespace rlblocks {

inline Ref not_implemented() { return borrow(Py_NotImplemented); }
inline bool is_true(PyObject* object) { return from_python<bool>(object); }

// The twin of state/state.py, once the fields are fixed. It keeps no reference to a column or a
// block, as the collector could not find a cycle through it.
struct State : Twin {
  Ledger& ledger = get<Ledger&>("ledger");
  Links* links = get<Links*>("links");
  Streams& streams = get<Streams&>("streams");
  PyObject *steps = kept("steps"), *time = kept("time"), *device = kept("device");
  PyObject *schema = kept("schema"), *fields = keep(attribute(schema, "fields"));
  Storage& no_rows = from_python<Storage&>(keep(attribute(schema, "no_rows")));
  Storage& storage = from_python<Storage&>(keep(attribute(steps, "storage")));
  std::vector<Ref> keys = items(attribute(steps, "keys"));
  std::vector<std::pair<PyObject*, PyObject*>> columns;  // each name and column
  bool is_flat = !is_true(attribute(steps, "nested")) && storage.all_readable;
  bool shares_frames = is_true(attribute(steps, "frames"));
  Stage* stage = get<Stage*>("stage");
  i64 most_steps = INT64_MAX;  // in a usual call
  bool marks_steps = streams.reach || PyDict_GetItem(fields, attribute(time, "truncated"));

  explicit State(PyObject* object) : Twin(object) {
    PyObject *name, *column;
    Ref all = attribute(object, "columns");
    for (Py_ssize_t at = 0; PyDict_Next(all, &at, &name, &column);)
      columns.emplace_back(name, column);
    if (stage) {
      Ref most = call_python(IMPORTED("rlblocks.plans.staged", "usual_call"), object);
      most_steps = from_python<i64>(most);
    }
  }
  static State* of(PyObject* state) {
    return ATTRIBUTE(state, "schema") == Py_None ? nullptr : &Twin::of<State>(state);
  }
};

// Tells the indexes through Python. Should that be interrupted, the table's next call rebuilds
// them.
template <class Tell>
void with_indexes(PyObject* table, Tell tell) {
  assign(table, NAME("_unfinished"), IMPORTED("rlblocks.table", "_ONLY_INDEXES"));
  tell();
  assign(table, NAME("_unfinished"), Py_None);
}

// Schema.parse, for a dict of the fields alone.
inline std::optional<Incoming> parse(State& state, PyObject* data, bool single) {
  if (!PyDict_CheckExact(data) || PyDict_Size(data) != i64(state.no_rows.fields.size())) return {};
  Ref values(PyDict_Copy(data));
  i64 count = count_rows(state.no_rows, values, single);
  if (count < 1) return {};
  return Incoming(values, count, single);
}

// plans/writes.py: assign, and the screening of _first_priorities.
inline Ref first_priorities(PyObject* state, PyObject* view, PyObject* column, PyObject* rows,
                            i64 count) {
  Ref given = call_python(ATTRIBUTE(column, "assigner"), rows, view);
  Ref values =
      right_priorities(nullptr, given, count, from_python<double>(ATTRIBUTE(column, "least")));
  if (values != Py_None) return values;
  values = call_python(IMPORTED("rlblocks.plans.writes", "_converted"), state, column, given,
                       to_python(count));
  call_python(ATTRIBUTE(state, "screen"), column, values);
  return values;
}

// plans/staged.py: close_windows. Returns their places, and their rows if there are any.
inline std::pair<Ref, Ref> close_windows(PyObject* table, PyObject* state, Stage& stage,
                                         PyObject* steps, Marks marks) {
  receive(stage, steps, marks, 0);
  New<i64> windows = find_windows(stage, marks);
  if (!windows.size) return {windows.tensor, Ref()};
  Ref places = waiting_window(stage, marks, from_python<Tensor<i64>>(windows.tensor)).tensor;
  return {places, call_python(IMPORTED("rlblocks.plans.staged", "_rows"), state,
                              ATTRIBUTE(table, "_reading"), places)};
}

// Incoming.ready_for, as a block may have changed the rows.
inline Incoming ready(PyObject* incoming, Storage& storage) {
  Incoming rows(incoming);
  bool is_ready = count_rows(storage, rows.values, rows.single) == rows.count;
  for (const Field& field : storage.blob_fields)
    is_ready &= Source(field, entry_of(rows.values, field.key), rows.single).count == rows.count;
  return is_ready ? rows : Incoming(call_python(ATTRIBUTE(incoming, "checked")));
}

// plans/writes.py: _offer.
struct Offer {
  std::vector<Ref> priorities;
  std::vector<i64> numbers;
  Admission plan;

  Offer(PyObject* table, PyObject* state_object, State& state, PyObject* offered,
        PyObject* eviction) {
    Ledger& ledger = state.ledger;
    i64 count = from_python<i64>(ATTRIBUTE(offered, "count"));
    for (const SharedFrames& frames : state.storage.shared) {
      call_python(ATTRIBUTE(IMPORTED("rlblocks.storage.blobs", "GROWTH"), "note"),
                  to_python(product(count, frames.obs->rows.row_bytes)));
    }
    Ref view = ATTRIBUTE(table, "_view");
    Ref rows = call_python(IMPORTED("rlblocks.state.rows", "Rows"), state_object, offered);
    if (!state.columns.empty()) {
      Ref by_name(PyDict_New());
      assign(rows, NAME("_priorities"), by_name);
      for (auto [name, column] : state.columns) {
        assign(rows, NAME("column"), name);
        priorities.push_back(first_priorities(state_object, view, column, rows, count));
        if (PyDict_SetItem(by_name, name, priorities.back())) throw Raised{};
      }
      assign(rows, NAME("column"), NAME(""));
    }
    Ref named = call_python(eviction, rows, view);
    numbers.resize(size_t(product(2, count)));
    plan = {span_of(numbers).part(0, count), span_of(numbers).part(count, count)};
    bool in_ring_order = is_true(ATTRIBUTE(state_object, "in_ring_order"));
    bool fills_room =
        ledger.size < ledger.capacity &&
        is_true(call_python(IMPORTED("rlblocks.plans.writes", "_fills_room"), eviction));
    if (!place(ledger, named, in_ring_order, fills_room, plan)) {
      named =
          call_python(IMPORTED("rlblocks.plans.writes", "_screened"), state_object, named, offered);
      check_bounds(place(ledger, named, in_ring_order, fills_room, plan));
    }
  }
};

// Table._add_steps, with plan_write and Table._write_rows.
inline Ref add_steps(PyObject* table, PyObject* data, bool single, PyObject* given_streams,
                     PyObject* mask, PyObject* eviction) {
  Ref state_object = ATTRIBUTE(table, "_state");
  State* found_state = State::of(state_object);
  if (!found_state || mask != Py_None) return not_implemented();
  State& state = *found_state;
  Ledger& ledger = state.ledger;
  Streams& streams = state.streams;
  if (!state.is_flat || !state.storage.all_writable ||
      is_true(ATTRIBUTE(state_object, "rows_exposed")))
    return not_implemented();
  std::optional<Incoming> steps = parse(state, data, single);
  if (!steps || steps->count > state.most_steps) return not_implemented();
  i64 count = steps->count;

  // Mark the steps.
  std::vector<i64> numbers(size_t(product(MARKS, count)));
  Marks marks(span_of(numbers), count);
  if (PyLong_CheckExact(given_streams)) {
    int overflow;
    i64 stream = PyLong_AsLongLongAndOverflow(given_streams, &overflow);
    if (u64(stream) >= u64(streams.count)) return not_implemented();
    std::fill_n(numbers.begin(), count, stream);
  } else if (!read_streams(streams, given_streams, marks.row(STREAM))) {
    return not_implemented();
  }
  try {
    Found found = state.marks_steps ? mark(streams, *steps, marks) : Found();
    if (found.gap || (found.start && state.shares_frames)) return not_implemented();
    if (found.end && is_true(ATTRIBUTE(ATTRIBUTE(table, "_reading"), "least_episode")))
      return not_implemented();
  } catch (Unusual&) {
    return not_implemented();
  }

  Ref given = call_python(IMPORTED("rlblocks.storage.incoming", "Incoming"), steps->values,
                          state.fields, to_python(count), state.device, to_python(single));

  // Close the windows, and ask the blocks about the rows.
  Stage* stage = state.stage;
  if (stage && stage->reach.after && !state.columns.empty())
    call_python(IMPORTED("rlblocks.plans.writes", "_refuse_bad_rewards"), state_object, given);
  Ref windows, offered = given;
  std::optional<Offer> offer;
  PyObject* blame = IMPORTED("rlblocks.plans.writes", "_blame_waiting");
  try {
    if (stage)
      std::tie(windows, offered) = close_windows(table, state_object, *stage, given, marks);
    if (offered) offer.emplace(table, state_object, state, offered, eviction);
  } catch (Raised&) {
    if (stage) annotate(blame, state_object);
    throw;
  }
  steps = ready(given, state.no_rows);
  std::optional<Incoming> rows = steps;
  if (stage && offer) rows = ready(offered, state.storage);
  Admission plan = offer ? offer->plan : Admission();
  std::optional<NewFrames> frames;
  if (offer) frames.emplace(state.storage, *rows, plan.slots);
  bool report = is_true(ATTRIBUTE(ATTRIBUTE(state_object, "indexes"), "built")) ||
                is_true(ATTRIBUTE(ATTRIBUTE(table, "_listeners"), "blocks")) ||
                ATTRIBUTE(state_object, "freed") != Py_None ||
                (!state.links && ATTRIBUTE(state_object, "drawable") != Py_None);
  auto spread = [&](i64 step) {
    auto places = from_python<Tensor<i64>>(windows);
    return spread_ids(nullptr, plan.ids, places, step, stage->base, count);
  };
  std::optional<New<i64>> newest;
  if (stage && stage->last_flags) newest = spread(-1);

  // Commit. No Python runs here, so nothing can interrupt it.
  if (offer) {
    assign(state_object, NAME("id_bound"),
           Ref(PyNumber_Add(ATTRIBUTE(state_object, "id_bound"), to_python(ledger.capacity))));
    if (!plan.ring) assign(state_object, NAME("in_ring_order"), Py_False);
    write_rows(state.storage, plan.slots, *rows);
    frames->write();
    for (size_t at = 0; at < offer->priorities.size(); at++) {
      set_priorities(ledger, Twin::of<Priorities>(state.columns[at].second), plan.slots,
                     from_python<Tensor<double>>(offer->priorities[at]), true);
    }
    carry_out(ledger, plan);
  }
  assign(table, NAME("_committed"), Py_True);
  keep_frames(streams, marks, *steps);
  if (stage) keep_waiting(*stage, marks);
  if (state.marks_steps)
    remember_steps(streams, marks, newest ? *newest : stage ? Span<i64>() : plan.ids);
  if (report && offer) {
    with_indexes(table, [&] {
      Ref moved = state.links ? link(ledger, *state.links, plan.slots, marks, {}, true)
                              : tensor_of(plan.slots);
      call_python(ATTRIBUTE(table, "_reindex"), moved);
    });
  } else if (state.links) {
    link(ledger, *state.links, plan.slots, marks, {}, false);
  }
  if (single) return none();
  if (stage) return spread(stage->reach.centre).tensor;
  return state.shares_frames ? held_ids(*state.links, plan.slots, plan.ids).tensor
                             : tensor_of(plan.ids);
}
KERNEL(add_steps);

// Table._update, for priorities by a vector of ids.
inline Ref update_items(PyObject* table, PyObject* given_ids, PyObject* values, PyObject* reduce) {
  Ref state_object = ATTRIBUTE(table, "_state");
  State* state = State::of(state_object);
  std::optional<View> ids = View::of(given_ids);
  if (!state || reduce != Py_None || !PyDict_CheckExact(values) || PyDict_Size(values) != 1)
    return not_implemented();
  if (!ids || !ids->holds<i64>() || ids->shape.size != 1 || !ids->count) return not_implemented();
  if (ATTRIBUTE(state_object, "directory") != Py_None ||
      is_true(ATTRIBUTE(ATTRIBUTE(table, "_listeners"), "blocks")))
    return not_implemented();
  PyObject *name, *given;
  Py_ssize_t first = 0;
  PyDict_Next(values, &first, &name, &given);
  PyObject* column = PyUnicode_CheckExact(name)
                         ? PyDict_GetItem(ATTRIBUTE(state_object, "columns"), name)
                         : nullptr;
  if (!column || (state->shares_frames && is_true(ATTRIBUTE(column, "ranked"))))
    return not_implemented();
  Ref kept_name = borrow(name);
  New<i64> slots(ids->count);
  Tensor<i64> numbers(*ids);
  if (!find_slots(state->ledger, numbers, slots) &&
      first_outside(given_ids, to_python(i64(-1)), ATTRIBUTE(state_object, "id_bound")) >= 0)
    return not_implemented();
  std::vector<double> priorities(size_t(slots.size));
  if (!read_priorities(given, from_python<double>(ATTRIBUTE(column, "least")), span_of(priorities)))
    return not_implemented();
  assign(table, NAME("_committed"), Py_True);
  with_indexes(table, [&] {
    set_priorities(state->ledger, Twin::of<Priorities>(column), Span<i64>(slots),
                   span_of(priorities), false);
    call_python(ATTRIBUTE(ATTRIBUTE(state_object, "indexes"), "revalued"), state_object, kept_name,
                slots.tensor);
  });
  return none();
}
KERNEL(update_items);

// Reading._add. Plain tensors of new names need no more than a look.
inline void add_returned(PyObject* reading, PyObject* returned, PyObject* reader, PyObject* result,
                         PyObject* window, i64 count) {
  bool plain = PyDict_CheckExact(result);
  PyObject *name, *values;
  for (Py_ssize_t at = 0; plain && PyDict_Next(result, &at, &name, &values);) {
    dlpack::Tensor tensor;
    plain = PyUnicode_CheckExact(name) && !PyDict_GetItem(returned, name) &&
            Py_TYPE(values) == tensor_type && ATTRIBUTE(values, "requires_grad") == Py_False &&
            !exchange->look_at(values, &tensor) && tensor.device_type == dlpack::CPU &&
            tensor.ndim && tensor.shape[0] == count;
  }
  PyErr_Clear();
  if (!plain)
    return void(call_python(ATTRIBUTE(reading, "_add"), returned, reader, result, window));
  if (PyDict_Update(returned, result)) throw Raised{};
}

// Reading._complete, which is Python's for nested fields, or frames that no reader has stacked.
inline Ref complete(State& state, PyObject* returned, PyObject* window, const New<i64>& places,
                    i64 centre, i64 count, Ref& ids) {
  Ref covered = ATTRIBUTE(window, "_covered"), prefix = ATTRIBUTE(window, "_prefix");
  Span<i64> own = places.part(centre * count, count);
  Span<i64> last =
      places.part((centre + from_python<i64>(ATTRIBUTE(window, "_end"))) * count, count);
  for (Py_ssize_t at = 0; at < PyTuple_Size(covered); at++) {
    if (!PyDict_GetItem(state.fields, PyTuple_GetItem(covered, at))) throw Unusual{};
  }
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(returned, &at, &name, &value);) {
    if (!PyUnicode_CheckExact(name)) throw Unusual{};
  }
  Gathering gathering(Shape{&count, 1}, state.keys.size());
  Ref fields(PyDict_New());
  for (PyObject* key : state.keys) {
    PyObject* given = PyDict_GetItem(returned, key);
    bool from_last =
        !given && last.data != own.data &&
        (PySequence_Contains(covered, key) > 0 ||
         (prefix != Py_None && PyUnicode_Tailmatch(key, prefix, 0, PY_SSIZE_T_MAX, -1) > 0));
    if (PyDict_SetItem(fields, key,
                       given ? borrow(given)
                             : gathering.add(state.storage.readable(key), from_last ? last : own)))
      throw Raised{};
  }
  ids = gathering.ids(state.ledger, own);
  gathering.copy();
  if (PyDict_Merge(fields, returned, 0)) throw Raised{};
  return fields;
}

// Reading._rows.
inline Ref read_rows(State& state, PyObject* state_object, PyObject* reading, Tensor<i64> slots,
                     Ref& ids) {
  i64 count = slots.size;
  Ref centre = ATTRIBUTE(reading, "centre"), spans = ATTRIBUTE(reading, "_spans"),
      returned(PyDict_New());
  i64 before = from_python<i64>(centre);
  New<i64> places =
      window(state.links, slots, before, from_python<i64>(ATTRIBUTE(reading, "_after")));
  Ref window = call_python(IMPORTED("rlblocks.time.window", "Window"), state_object,
                           ATTRIBUTE(state_object, "kernels"), state.steps, state.time,
                           places.tensor, centre, to_python(count));
  for (Py_ssize_t at = 0; at < PyList_Size(spans); at++) {
    Ref span = borrow(PyList_GetItem(spans, at));
    PyObject* reader = PyTuple_GetItem(span, 0);
    assign(window, NAME("before"), PyTuple_GetItem(span, 1));
    assign(window, NAME("after"), PyTuple_GetItem(span, 2));
    add_returned(reading, returned, reader, call_python(reader, window), window, count);
  }
  try {
    return complete(state, returned, window, places, before, count, ids);
  } catch (Unusual&) {
  }
  Ref both = call_python(ATTRIBUTE(reading, "_complete"), returned, window, Py_True);
  ids = borrow(PyTuple_GetItem(both, 1));
  return call_python(IMPORTED("rlblocks.time.window", "named"), PyTuple_GetItem(both, 0));
}

// replay.py: sample, with _checked and _read.
inline Ref sample(PyObject* state_object, PyObject* view, PyObject* reading, PyObject* sampler,
                  PyObject* size, PyObject* batches) {
  State* state = State::of(state_object);
  if (!state || !state->is_flat || batches != Py_None) return not_implemented();
  if (reading != Py_None && (is_true(ATTRIBUTE(reading, "_has_own_windows")) ||
                             (state->links && state->links->reach.crosses)))
    return not_implemented();
  if (reading == Py_None && state->shares_frames) return not_implemented();
  auto drawable = [&] {
    return state->links ? &state->links->drawable
                        : from_python<SlotSet*>(ATTRIBUTE(state_object, "drawable"));
  };
  if (SlotSet* set = drawable(); set ? set->tree.total() == 0 : !state->ledger.size)
    return not_implemented();

  i64 count = from_python<i64>(size);
  Ref drawn = call_python(sampler, size, view), slots, weights = none(), fields, ids;
  if (PyTuple_CheckExact(drawn) && PyTuple_Size(drawn) == 2) {
    slots = borrow(PyTuple_GetItem(drawn, 0));
    weights = right_weights(state->ledger, drawable(), slots, PyTuple_GetItem(drawn, 1), count);
  }
  if (weights == Py_None) {
    drawn = call_python(IMPORTED("rlblocks.replay", "_checked"), state_object, drawn, size);
    slots = borrow(PyTuple_GetItem(drawn, 0)), weights = borrow(PyTuple_GetItem(drawn, 1));
  }

  auto places = from_python<Tensor<i64>>(slots);
  for (i64 slot : places.part(0, std::min(count, ROWS_AT_ONCE))) {  // these arrive meanwhile
    prefetch(&state->ledger.ids[slot]);
    for (const Field& field : state->storage.fields) prefetch(field.at(slot));
  }
  if (reading == Py_None) {
    Gathering gathering(Shape{&count, 1}, state->keys.size());
    fields = Ref(PyDict_New());
    for (PyObject* key : state->keys) {
      if (PyDict_SetItem(fields, key, gathering.add(state->storage.readable(key), places)))
        throw Raised{};
    }
    ids = gathering.ids(state->ledger, places);
    gathering.copy();
  } else {
    fields = read_rows(*state, state_object, reading, places, ids);
  }
  Ref batch(
      PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(IMPORTED("rlblocks.batch", "Batch")), 0));
  assign(batch, NAME("fields"), fields);
  assign(batch, NAME("ids"), ids);
  assign(batch, NAME("weights"), weights);
  return batch;
}
KERNEL(sample);

}  // namespace rlblocks
