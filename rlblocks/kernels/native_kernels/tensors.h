// Reading torch's tensors and making new ones, without linking to torch.
#pragma once
#include <atomic>
#include <mutex>
#include <new>
#include <optional>
#include <type_traits>

#include "dlpack.h"
#include "python.h"

using dlpack::DType;
using Shape = Span<const i64>;

inline const dlpack::Exchange* exchange;
inline PyTypeObject* tensor_type;

template <class T>
constexpr DType dtype_of() {
  auto code = std::is_same_v<T, Flag>       ? dlpack::BOOL
              : std::is_floating_point_v<T> ? dlpack::FLOAT
                                            : dlpack::INT;
  return {code, uint8_t(8 * sizeof(T)), 1};
}
inline i64 item_bytes(DType dtype) { return (dtype.bits * dtype.lanes + 7) / 8; }

// The memory of a tensor that a kernel made. Its last user gives it back, from any thread.
class Block {
 public:
  dlpack::ManagedTensor managed;
  PyObject* tensor;  // only ever compared
  i64 bytes;

  static Block* take(i64 bytes, int ndim) {
    i64 header = (i64(sizeof(Block)) + 16 * ndim + 63) / 64 * 64, room = header + bytes + 64;
    Block* block = room >= LARGE ? idle_of(room) : nullptr;
    if (!block) block = static_cast<Block*>(operator new(size_t(room)));
    block->room_ = room;
    block->bytes = bytes;
    auto* shape = reinterpret_cast<i64*>(block + 1);
    auto* data = reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(block) + header + 63) & ~63);
    block->managed = {1,         0, block,
                      give_back, 0, {data, dlpack::CPU, 0, ndim, {}, shape, shape + ndim, 0}};
    return block;
  }

  // The newest blocks are remembered by address, which spares their tensors the checks of `View`.
  void remember(PyObject* made) {
    tensor = made;
    Known& known = known_at(managed.tensor.data);
    known.tensor = made;
    known.bytes = bytes;
    known.data.store(managed.tensor.data, std::memory_order_relaxed);
  }
  static bool is_known(PyObject* tensor, void* data, i64 bytes) {
    Known& known = known_at(data);
    return known.data.load(std::memory_order_relaxed) == data && known.tensor == tensor &&
           bytes <= known.bytes;
  }

 private:
  // The system would take large blocks back, and every page of the next batch would then fault.
  static constexpr i64 LARGE = 1 << 16, MOST_IDLE_BYTES = 1 << 26, MOST_IDLE = 32;
  struct Idle {
    std::mutex lock;  // only ever tried, as a fork may inherit it locked
    Block* blocks[MOST_IDLE + 1];
    i64 count = 0, bytes = 0;
  };
  struct Known {
    std::atomic<void*> data;
    PyObject* tensor;
    i64 bytes;
  };
  i64 room_;

  static Idle& idle() {
    static Idle& kept = *new Idle;  // tensors may outlive static objects
    return kept;
  }
  static Known& known_at(void* data) {
    static Known known[256];
    return known[u64(reinterpret_cast<uintptr_t>(data)) * 0x9E3779B97F4A7C15 >> 56];
  }
  static Block* remove_idle(i64 at) {
    Idle& kept = idle();
    Block* block = kept.blocks[at];
    std::copy(kept.blocks + at + 1, kept.blocks + kept.count--, kept.blocks + at);
    kept.bytes -= block->room_;
    return block;
  }
  static Block* idle_of(i64 room) {
    std::unique_lock guard(idle().lock, std::try_to_lock);
    for (i64 at = guard ? idle().count : 0; at--;) {
      if (idle().blocks[at]->room_ == room) return remove_idle(at);
    }
    return nullptr;
  }
  static void give_back(dlpack::ManagedTensor* managed) {
    auto* block = static_cast<Block*>(managed->context);
    void* data = managed->tensor.data;
    known_at(data).data.compare_exchange_strong(data, nullptr, std::memory_order_relaxed);
    if (block->room_ < LARGE || block->room_ > MOST_IDLE_BYTES) return operator delete(block);
    Idle& kept = idle();
    std::unique_lock guard(kept.lock, std::try_to_lock);
    if (!guard) return operator delete(block);
    kept.blocks[kept.count++] = block;
    kept.bytes += block->room_;
    while (kept.count > MOST_IDLE || kept.bytes > MOST_IDLE_BYTES) operator delete(remove_idle(0));
  }
};

inline i64 product(i64 a, i64 b) {
  if (a < 0 || b < 0 || double(a) * double(b) > 0x1p60) throw std::bad_alloc();
  return a * b;
}

// A new tensor of the shape `leading + trailing`, with its values not yet set.
struct NewTensor {
  Ref tensor;
  Span<char> bytes;

  NewTensor(DType dtype, Shape leading, Shape trailing = {}) {
    i64 size = item_bytes(dtype), stride = 1;
    for (Shape part : {leading, trailing}) {
      for (i64 length : part) size = product(size, length);
    }
    Block* block = Block::take(size, int(leading.size + trailing.size));
    dlpack::Tensor& made = block->managed.tensor;
    made.dtype = dtype;
    std::copy(trailing.begin(), trailing.end(),
              std::copy(leading.begin(), leading.end(), made.shape));
    for (int axis = made.ndim; axis--; stride *= std::max<i64>(made.shape[axis], 1)) {
      made.strides[axis] = stride;
    }
    void* object = nullptr;
    if (exchange->import_managed(&block->managed, &object)) throw Raised{};
    tensor = Ref(static_cast<PyObject*>(object));
    block->remember(tensor);
    bytes = {static_cast<char*>(made.data), size};
  }
};

// A new tensor of numbers, indexed as if flat.
template <class T>
struct New : Span<T> {
  Ref tensor;

  explicit New(Shape shape, Shape trailing = {}) {
    NewTensor made(dtype_of<T>(), shape, trailing);
    this->data = reinterpret_cast<T*>(made.bytes.data);
    this->size = made.bytes.size / i64(sizeof(T));
    tensor = std::move(made.tensor);
  }
  explicit New(i64 count) : New(Shape{&count, 1}) {}
  New(i64 rows, i64 columns) : New(Shape{&rows, 1}, Shape{&columns, 1}) {}
};

inline Ref tensor_of(Span<i64> numbers) {
  New<i64> copy(numbers.size);
  std::copy(numbers.begin(), numbers.end(), copy.begin());
  return std::move(copy.tensor);
}

// A plain tensor: of torch's own class, on the CPU, with its values in memory, and contiguous but
// for its first axis. It is valid until Python code runs.
struct View {
  char* data;
  DType dtype;
  Shape shape;
  i64 count, row_bytes, stride;  // of all values; of a row; the bytes from one row to the next

  bool is_contiguous() const { return stride == row_bytes; }
  template <class T>
  bool holds() const {
    return dtype == dtype_of<T>() && is_contiguous() &&
           reinterpret_cast<uintptr_t>(data) % sizeof(T) == 0;
  }
  bool is_vector(i64 length) const { return shape.size == 1 && count == length; }

  static std::optional<View> of(PyObject* object) {
    dlpack::Tensor tensor;
    if (Py_TYPE(object) != tensor_type) return {};
    if (exchange->look_at(object, &tensor)) return PyErr_Clear(), std::nullopt;
    if (tensor.device_type != dlpack::CPU) return {};
    i64 item = item_bytes(tensor.dtype), inner = 1, rows = tensor.ndim ? tensor.shape[0] : 1;
    bool dense = true;
    for (int axis = tensor.ndim - 1; axis > 0; inner *= tensor.shape[axis--]) {
      dense &= tensor.shape[axis] == 1 || tensor.strides[axis] == inner;
    }
    View view{nullptr,      tensor.dtype, {tensor.shape, tensor.ndim},
              rows * inner, inner * item, inner * item};
    alignas(16) static char nothing;
    if (!view.count) return view.data = &nothing, view;
    if (!dense || !tensor.data) return {};
    view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    if (rows > 1) view.stride = tensor.strides[0] * item;
    i64 extent = (rows - 1) * view.stride + view.row_bytes;
    if (Block::is_known(object, view.data, extent) || is_whole(object, view, extent)) return view;
    return {};
  }

 private:
  static Ref ask(PyObject* object, PyObject* method) {
    return Ref(PyObject_CallMethodObjArgs(object, method, nullptr));
  }
  // DLPack shows neither a pending negation or conjugation, nor a storage that has shrunk.
  static bool is_whole(PyObject* object, const View& view, i64 extent) {
    static PyObject *is_neg = PyUnicode_InternFromString("is_neg"),
                    *is_conj = PyUnicode_InternFromString("is_conj"),
                    *storage = PyUnicode_InternFromString("untyped_storage"),
                    *offset = PyUnicode_InternFromString("storage_offset"),
                    *nbytes = PyUnicode_InternFromString("nbytes");
    if (ask(object, is_neg) == Py_True) return false;
    if (view.dtype.code == dlpack::COMPLEX && ask(object, is_conj) == Py_True) return false;
    i64 start = PyLong_AsLongLong(ask(object, offset)) * item_bytes(view.dtype);
    return start + extent <= PyLong_AsLongLong(ask(ask(object, storage), nbytes));
  }
};

inline View view_of(PyObject* object) {
  std::optional<View> view = View::of(object);
  if (!view) fail(PyExc_TypeError, "a kernel needs a plain tensor on the CPU");
  return *view;
}

// The values of a contiguous tensor, indexed as if flat.
template <class T>
struct Tensor : Span<T> {
  Shape shape;

  Tensor() = default;
  Tensor(Span<T> flat) : Span<T>(flat) {}
  explicit Tensor(const View& view)
      : Span<T>{reinterpret_cast<T*>(view.data), view.count}, shape(view.shape) {
    if (!view.holds<T>())
      fail(PyExc_TypeError, "a kernel got another dtype or layout than it takes");
  }
  // Row `at` of a matrix.
  Span<T> row(i64 at) const {
    check_bounds(u64(at) < u64(shape[0]));
    return this->part(at * shape[1], shape[1]);
  }
};

// float32 or float64 values, read as float64.
struct Reals {
  Span<float> singles;
  Span<double> doubles;
  i64 size = 0;

  Reals() = default;
  explicit Reals(const View& view) : size(view.count) {
    if (view.holds<float>()) {
      singles = Tensor<float>(view);
    } else {
      doubles = Tensor<double>(view);
    }
  }
  static bool fit(const View& view) { return view.holds<float>() || view.holds<double>(); }
  double operator[](i64 index) const { return singles ? singles[index] : doubles[index]; }
  explicit operator bool() const { return singles || doubles; }
};
