// The CUDA runtime and driver of one H100 whose memory is the host's and whose kernels do nothing.
// It counts launches and waits, and refuses what a real one refuses during a capture.
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"
#include "vector_types.h"

long launches;  // kernels, copies and fills
long waits;

// While torch's host code runs, copies move nothing: the values come from the CPU afterwards.
static __thread int rehearsing;
void rehearse(int on) { rehearsing = on; }

// Errors

static __thread int last_error;
static int fail(int error) { return last_error = error; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}
const char* cudaGetErrorString(int error) {
  if (error == cudaErrorStreamCaptureUnsupported) {
    return "operation not permitted when stream is capturing";
  }
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "failed";
}
const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char** text) { return *text = cudaGetErrorString(error), 0; }

// Calls that only write an answer to their first argument

static void* new_handle(void) {
  static intptr_t last = 4096;
  return (void*)__atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
}
#define ANSWER(name, Type, value) \
  int name(Type* answer) { return *answer = value, cudaSuccess; }

ANSWER(cudaGetDeviceCount, int, 1)
ANSWER(cuDeviceGetCount, int, 1)
ANSWER(cudaGetDevice, int, 0)
ANSWER(cuDeviceGet, int, 0)
ANSWER(cuCtxGetDevice, int, 0)
ANSWER(cuCtxGetCurrent, void*, (void*)64)
ANSWER(cudaDriverGetVersion, int, 13000)
ANSWER(cudaRuntimeGetVersion, int, 13000)
ANSWER(cuDriverGetVersion, int, 13000)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 4)
ANSWER(cudaEventElapsedTime, float, 1)
ANSWER(cudaEventCreate, void*, new_handle())
ANSWER(cudaEventCreateWithFlags, void*, new_handle())
ANSWER(cudaStreamCreateWithFlags, void*, new_handle())
ANSWER(cudaStreamCreateWithPriority, void*, new_handle())
ANSWER(cudaGraphInstantiateWithFlags, void*, new_handle())
ANSWER(cuModuleLoadData, void*, new_handle())
ANSWER(cuModuleGetFunction, void*, new_handle())

// The device

static const struct cudaDeviceProp H100 = {
    .name = "Stand-in for an H100",
    .major = 9,
    .totalGlobalMem = 80ul << 30,
    .l2CacheSize = 50 << 20,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {INT32_MAX, 65535, 65535},
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
    .unifiedAddressing = 1,
};
ANSWER(cudaGetDeviceProperties, struct cudaDeviceProp, H100)

static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrComputeCapabilityMinor: return H100.minor;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return H100.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return H100.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return H100.maxGridSize[2];
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    default: return 1;
  }
}
int cudaDeviceGetAttribute(int* value, int which) { return *value = attribute(which), 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = attribute(which), 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, 0; }
int cudaMemGetInfo(size_t* free, size_t* all) { return *free = *all = H100.totalGlobalMem, 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, 0;
}
static int succeed(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                     unsigned long long flags, int* status) {
  *function = succeed;
  if (!strcmp(name, "cuCtxGetCurrent")) *function = cuCtxGetCurrent;
  if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = cuDevicePrimaryCtxGetState;
  if (status) *status = 0;
  return 0;
}

// Memory. Torch caches its blocks, so there are few.

enum { MOST_BLOCKS = 1 << 16 };
static struct Block {
  char* start;
  size_t size;
  enum cudaMemoryType type;
} blocks[MOST_BLOCKS];
static int block_count;
static pthread_mutex_t allocating = PTHREAD_MUTEX_INITIALIZER;

static struct Block* block_at(const void* address) {
  for (struct Block* block = blocks; block < blocks + block_count; block++) {
    if ((size_t)((const char*)address - block->start) < block->size) return block;
  }
  return NULL;
}
static int allocate(void** address, size_t size, enum cudaMemoryType type) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, at = 0;
  *address = mmap(NULL, ++size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*address == MAP_FAILED || block_count == MOST_BLOCKS) return fail(cudaErrorMemoryAllocation);
  pthread_mutex_lock(&allocating);
  while (at < block_count && blocks[at].size) at++;
  blocks[at] = (struct Block){*address, size, type};
  block_count += at == block_count;
  return pthread_mutex_unlock(&allocating);
}
int cudaMalloc(void** address, size_t size) { return allocate(address, size, cudaMemoryTypeDevice); }
int cudaHostAlloc(void** address, size_t size) { return allocate(address, size, cudaMemoryTypeHost); }
int cudaFree(void* address) {
  struct Block* block = block_at(address);
  if (block) munmap(block->start, block->size), block->size = 0;
  return 0;
}
int cudaFreeHost(void* address) { return cudaFree(address); }
int cudaPointerGetAttributes(struct cudaPointerAttributes* answer, void* address) {
  struct Block* block = block_at(address);
  *answer = (struct cudaPointerAttributes){.devicePointer = address, .hostPointer = address};
  answer->type = block ? block->type : cudaMemoryTypeUnregistered;
  return 0;
}
int cuPointerGetAttribute(void** answer, int which, void* address) {
  return *answer = address, !block_at(address);
}

// Captures and waits

static struct {
  void *stream, *graph;
} capture;

static int is_captured(void* stream) { return capture.graph && stream == capture.stream; }
int cudaStreamBeginCapture(void* stream) {
  return capture.stream = stream, capture.graph = new_handle(), 0;
}
int cudaStreamEndCapture(void* stream, void** graph) {
  return *graph = capture.graph, capture.graph = NULL, 0;
}
int cudaStreamIsCapturing(void* stream, int* status) { return *status = is_captured(stream), 0; }
int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph,
                             void** dependencies, void** edges, size_t* count) {
  if (id) *id = (uintptr_t)capture.graph;
  if (graph) *graph = capture.graph;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(void* graph, void* nodes, size_t* count) { return *count = 1, 0; }

static __thread enum cudaStreamCaptureMode mode;
int cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* other) {
  enum cudaStreamCaptureMode earlier = mode;
  return mode = *other, *other = earlier, 0;
}

static int refuse_if(int forbidden) { return forbidden ? fail(cudaErrorStreamCaptureUnsupported) : 0; }
int cudaEventQuery(void) { return refuse_if(capture.graph && mode != cudaStreamCaptureModeRelaxed); }
int cudaEventSynchronize(void) { return waits++, cudaEventQuery(); }
int cudaDeviceSynchronize(void) { return waits++, refuse_if(capture.graph != NULL); }
int cudaStreamSynchronize(void* stream) {
  return refuse_if(is_captured(stream)) ?: cudaEventSynchronize();
}

// Launches

int cudaMemcpyAsync(void* target, const void* source, size_t size, enum cudaMemcpyKind kind) {
  if (!rehearsing) memmove(target, source, size);
  // The host code may size its result by what it reads back, and no kernel has written that.
  if (rehearsing && kind == cudaMemcpyDeviceToHost) memset(target, 0, size);
  return launches++, 0;
}
int cudaMemcpy(void* target, const void* source, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, size, kind), cudaDeviceSynchronize();
}
int cudaMemsetAsync(void* target, int byte, size_t size) {
  if (!rehearsing) memset(target, byte, size);
  return launches++, 0;
}

int cudaLaunchKernel(void* kernel, dim3 grid, dim3 block) {
  unsigned threads = block.x * block.y * block.z;
  int empty = !grid.x || !grid.y || !grid.z || !threads;
  int too_large = grid.y > 65535 || grid.z > 65535 || threads > 1024;
  return launches++, empty || too_large ? fail(cudaErrorInvalidConfiguration) : 0;
}
int __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block) {
  return cudaLaunchKernel(kernel, grid, block);
}
int cudaLaunchKernelExC(const cudaLaunchConfig_t* shape, void* kernel) {
  return cudaLaunchKernel(kernel, shape->gridDim, shape->blockDim);
}
int cuLaunchKernelEx(void) { return launches++, 0; }  // Triton's
int cudaGraphLaunch(void) { return launches++, 0; }

// `kernel<<<...>>>(...)` pushes its configuration, and the kernel's stub pops it.
static __thread cudaLaunchConfig_t pushed[16];
static __thread int depth;
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  return pushed[depth++] = (cudaLaunchConfig_t){grid, block, shared, stream}, 0;
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  cudaLaunchConfig_t* top = &pushed[--depth];
  *grid = top->gridDim, *block = top->blockDim;
  return *shared = top->dynamicSmemBytes, *stream = top->stream, 0;
}

void* __cudaRegisterFatBinary(void) { return new_handle(); }
int __cudaGetKernel(void** kernel, void* stub) { return *kernel = stub, 0; }
int cudaFuncGetAttributes(struct cudaFuncAttributes* answer) {
  // One by one, as the caller's structure may be an older, shorter one.
  answer->sharedSizeBytes = answer->constSizeBytes = answer->localSizeBytes = 0;
  answer->maxThreadsPerBlock = H100.maxThreadsPerBlock;
  answer->maxDynamicSharedSizeBytes = H100.sharedMemPerBlock;
  answer->binaryVersion = answer->ptxVersion = 10 * H100.major;
  return answer->numRegs = 32, 0;
}
int cuFuncGetAttribute(int* value, int which) {
  enum { MOST_THREADS = 0, REGISTERS = 4 };
  return *value = which == MOST_THREADS ? H100.maxThreadsPerBlock : 32 * (which == REGISTERS), 0;
}
