// `KERNEL(name)` makes a C++ function a Python one, and converts its arguments by their types.
#pragma once
#include <memory>
#include <tuple>

#include "tensors.h"

// The C++ twin of one of the objects in structures.py. It borrows that object's tensors, and is
// made on first use and kept in its attribute `twin`.
struct Twin {
  explicit Twin(PyObject* object) : object_(object) {}
  Twin(const Twin&) = delete;
  virtual ~Twin() = default;

  template <class T>
  static T& of(PyObject* object) {
    static PyObject* name = PyUnicode_InternFromString("twin");
    Ref capsule(PyObject_GetAttr(object, name));
    if (capsule == Py_None) {
      std::unique_ptr<Twin> twin = std::make_unique<T>(object);
      twin->kind_ = &kind<T>;
      capsule = Ref(PyCapsule_New(twin.get(), nullptr, [](PyObject* dying) {
        delete static_cast<Twin*>(PyCapsule_GetPointer(dying, nullptr));
      }));
      twin.release();
      if (PyObject_SetAttr(object, name, capsule)) throw Raised{};
    }
    auto* twin = static_cast<Twin*>(PyCapsule_GetPointer(capsule, nullptr));
    if (!twin) throw Raised{};
    if (twin->kind_ != &kind<T>)
      fail(PyExc_TypeError, "a kernel got another structure than it takes");
    return *static_cast<T*>(twin);
  }

 protected:
  // These read the object's attributes, for constructors.
  PyObject* keep(Ref object) { return kept_.emplace_back(std::move(object)); }
  PyObject* kept(const char* name) { return keep(attribute(object_, name)); }
  template <class T>
  T get(const char* name);
  template <class T>
  T& scalar(const char* name) {
    return get<Tensor<T>>(name)[0];
  }
  template <class T>
  std::vector<Span<T>> tensors(const char* name) {
    std::vector<Span<T>> found;
    for (Ref& tensor : items(attribute(object_, name)))
      found.push_back(Tensor<T>(view_of(keep(tensor))));
    return found;
  }

 private:
  template <class T>
  static inline char kind;
  const char* kind_ = nullptr;
  PyObject* object_;
  std::vector<Ref> kept_;
};

// A tensor or a pointer to a twin may be None, and is then false.
template <class T>
T from_python(PyObject* object) {
  if constexpr (std::is_same_v<T, PyObject*>) {
    return object;
  } else if constexpr (std::is_reference_v<T>) {
    return Twin::of<std::decay_t<T>>(object);
  } else if constexpr (std::is_pointer_v<T>) {
    return object == Py_None ? nullptr : &Twin::of<std::remove_pointer_t<T>>(object);
  } else if constexpr (std::is_arithmetic_v<T>) {
    auto value = [object] {
      if constexpr (std::is_same_v<T, bool>)
        return object == Py_False ? 0 : PyObject_IsTrue(object);
      if constexpr (std::is_same_v<T, i64>) return PyLong_AsLongLong(object);
      if constexpr (std::is_same_v<T, double>) return PyFloat_AsDouble(object);
    }();
    if (value == -1 && PyErr_Occurred()) throw Raised{};
    return T(value);
  } else if constexpr (std::is_constructible_v<T, PyObject*>) {
    return T(object);
  } else {
    return object == Py_None ? T() : T(view_of(object));
  }
}

template <class T>
T Twin::get(const char* name) {
  return from_python<T>(kept(name));
}

inline Ref to_python(Ref object) { return object; }
inline Ref to_python(bool value) { return borrow(value ? Py_True : Py_False); }
inline Ref to_python(i64 value) { return Ref(PyLong_FromLongLong(value)); }
inline Ref to_python(double value) { return Ref(PyFloat_FromDouble(value)); }
inline Ref to_python(NewTensor made) { return std::move(made.tensor); }
template <class T>
Ref to_python(New<T> made) {
  return std::move(made.tensor);
}

template <class... Values>
Ref tuple_of(Values... values) {
  return Ref(
      PyTuple_Pack(sizeof...(values), static_cast<PyObject*>(to_python(std::move(values)))...));
}

template <class... Objects>
Ref call_python(PyObject* function, const Objects&... arguments) {
  return Ref(PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr));
}

template <class Result, class... Parameters, size_t... at>
Ref call(Result (*kernel)(Parameters...), [[maybe_unused]] PyObject* const* given,
         std::index_sequence<at...>) {
  if constexpr (std::is_void_v<Result>) {
    kernel(from_python<Parameters>(given[at])...);
    return none();
  } else {
    return to_python(kernel(from_python<Parameters>(given[at])...));
  }
}

template <class Result, class... Parameters>
constexpr size_t count_parameters(Result (*)(Parameters...)) {
  return sizeof...(Parameters);
}

template <auto kernel>
inline const char* name_of;

inline Ref call_torch_twin(const char* name, PyObject* const* given, Py_ssize_t count) {
  Ref twin = attribute(Ref(PyImport_ImportModule("rlblocks.kernels.torch_kernels")), name);
  Ref arguments(PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; i++) PyTuple_SetItem(arguments, i, Py_NewRef(given[i]));
  return Ref(PyObject_CallObject(twin, arguments));
}

template <auto kernel>
PyObject* entry(PyObject*, PyObject* const* given, Py_ssize_t count) {
  constexpr size_t wanted = count_parameters(kernel);
  try {
    if (size_t(count) != wanted) fail(PyExc_TypeError, "a kernel got a wrong number of arguments");
    try {
      return call(kernel, given, std::make_index_sequence<wanted>()).release();
    } catch (Unusual&) {
    }
    return call_torch_twin(name_of<kernel>, given, count).release();
  } catch (Raised&) {
  } catch (OutOfBounds&) {
    PyErr_SetString(PyExc_IndexError, "a kernel got an index that is out of bounds");
  } catch (std::exception&) {  // only containers throw these
    PyErr_NoMemory();
  }
  return nullptr;
}

inline std::vector<PyMethodDef> kernels;

template <auto kernel>
bool add_kernel(const char* name) {
  auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry<kernel>));
  name_of<kernel> = name;
  kernels.push_back({name, function, METH_FASTCALL, nullptr});
  return true;
}

#define KERNEL(name) inline const bool name##_is_added = add_kernel<name>(#name)
