// References, errors and checked arrays, over Python's stable ABI.
#pragma once
#include <Python.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

using i64 = int64_t;
using u64 = uint64_t;
using Flag = uint8_t;  // a torch bool, which may be any byte

struct Raised {};  // a Python exception is set
struct OutOfBounds {};
struct Unusual {};  // nothing has changed yet, and the torch kernel of the same name takes the call

[[noreturn]] inline void fail(PyObject* kind, const char* message) {
  PyErr_SetString(kind, message);
  throw Raised{};
}

// The throw stands apart, so that the check is small enough to be inlined in every loop.
[[noreturn]] inline void out_of_bounds() { throw OutOfBounds{}; }
inline void check_bounds(bool within) {
  if (!within) out_of_bounds();
}

// An owned reference. The null that a failed call of Python's API gives throws `Raised`.
class Ref {
 public:
  Ref() = default;
  explicit Ref(PyObject* owned) : object_(owned) {
    if (!owned) throw Raised{};
  }
  Ref(const Ref& other) : object_(other.object_) { Py_XINCREF(object_); }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }
  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

inline Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }
inline Ref none() { return borrow(Py_None); }
inline Ref attribute(PyObject* object, const char* name) {
  return Ref(PyObject_GetAttrString(object, name));
}

// What is looked up for each call is named by a string that is made once.
#define ONCE(object)                               \
  [] {                                             \
    static PyObject* kept = Ref(object).release(); \
    return kept;                                   \
  }()
#define NAME(text) ONCE(PyUnicode_InternFromString(text))
#define ATTRIBUTE(object, name) Ref(PyObject_GetAttr(object, NAME(name)))
#define IMPORTED(module, name) ONCE(attribute(Ref(PyImport_ImportModule(module)), name))

inline void assign(PyObject* object, PyObject* name, PyObject* value) {
  if (PyObject_GenericSetAttr(object, name, value)) throw Raised{};
}

inline std::vector<Ref> items(PyObject* iterable) {
  Ref tuple(PySequence_Tuple(iterable));
  std::vector<Ref> found;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
    found.push_back(borrow(PyTuple_GetItem(tuple, i)));
  }
  return found;
}

// Calls `note(error, argument)` for the exception that is being raised.
inline void annotate(PyObject* note, PyObject* argument) {
  PyObject *kind, *error, *traceback;
  PyErr_Fetch(&kind, &error, &traceback);
  PyErr_NormalizeException(&kind, &error, &traceback);
  Py_XDECREF(PyObject_CallFunctionObjArgs(note, error, argument, nullptr));
  PyErr_Restore(kind, error, traceback);
}

// `dict[key]`, borrowed.
inline PyObject* entry_of(PyObject* dict, PyObject* key) {
  PyObject* value = PyDict_GetItemWithError(dict, key);
  if (!value && !PyErr_Occurred()) PyErr_Format(PyExc_KeyError, "%R", key);
  if (!value) throw Raised{};
  return value;
}

// Lets other threads run while many bytes are copied. Python must not be touched meanwhile.
class WithoutGil {
 public:
  explicit WithoutGil(i64 bytes) : thread_(bytes >= 1 << 19 ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (thread_) PyEval_RestoreThread(thread_);
  }

 private:
  PyThreadState* thread_;
};

// Borrowed values, with every index checked. Without `data` it stands for None.
template <class T>
struct Span {
  T* data = nullptr;
  i64 size = 0;

  T& operator[](i64 index) const {
    check_bounds(u64(index) < u64(size));
    return data[index];
  }
  Span part(i64 start, i64 count) const {
    check_bounds(start >= 0 && count >= 0 && count <= size - start);
    return {data + start, count};
  }
  T* begin() const { return data; }
  T* end() const { return data + size; }
  explicit operator bool() const { return data; }
};

template <class T>
Span<T> span_of(std::vector<T>& values) {
  return {values.data(), i64(values.size())};
}

// Asks for memory that will soon be read, so that the cache misses of a batch overlap.
// The second level can wait for more lines at once than the first, which halves a large gather.
inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address, 0, 1);
  asm volatile("");  // or gcc deletes a loop that only prefetches
#endif
}
