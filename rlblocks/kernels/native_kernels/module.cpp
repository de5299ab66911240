// The extension `_compiled`. Each header is the twin of the file of that name in torch_kernels/.

// Indexes
#include "episodes.h"
#include "evicting.h"
#include "groups.h"
#include "hashes.h"
#include "merging.h"
#include "randomness.h"
#include "ranks.h"
#include "rarity.h"
#include "sets.h"
#include "sums.h"
#include "tallies.h"

// Writing and reading
#include "blobs.h"
#include "calls.h"
#include "checks.h"
#include "links.h"
#include "mixing.h"
#include "placing.h"
#include "rows.h"
#include "steps.h"
#include "waiting.h"
#include "windows.h"

PyMODINIT_FUNC PyInit__compiled() {
  static PyModuleDef module = {
      PyModuleDef_HEAD_INIT, "_compiled", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};
  try {
    Ref tensor = attribute(Ref(PyImport_ImportModule("torch")), "Tensor");
    Ref capsule = attribute(tensor, "__dlpack_c_exchange_api__");
    exchange = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (!exchange) throw Raised{};
    if (exchange->major != 1)
      fail(PyExc_ImportError, "this torch has another DLPack than version 1");
    tensor_type = reinterpret_cast<PyTypeObject*>(tensor.release());
    Ref numpy(PyImport_ImportModule("numpy"));
    rlblocks::array_type = reinterpret_cast<PyTypeObject*>(attribute(numpy, "ndarray").release());
    rlblocks::scalar_type = reinterpret_cast<PyTypeObject*>(attribute(numpy, "generic").release());
    kernels.push_back({});
    module.m_methods = kernels.data();
    return PyModule_Create(&module);
  } catch (Raised&) {
    return nullptr;
  }
}
