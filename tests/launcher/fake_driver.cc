// A stand-in for libcuda with any number of devices, and a CPU handler that launches through it.
// Together they run the real launcher, from Python's attributes to the driver call, without a GPU.
//
// A "cubin" is the sizes of its kernel's parameters, as text, or a real one with a single kernel.
// Calls are logged as lines of JSON. As in CUDA, a kernel's code reaches each device lazily. A call
// that could load or set anything fails in the execute stage, where it could deadlock on a card.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "driver.h"
#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Handler gpumem_prepare_v1;
extern "C" XLA_FFI_Handler gpumem_launch_v1;

struct CUlib_st {
  std::vector<size_t> parameter_sizes;
  std::map<CUdevice, unsigned> shared_bytes_allowed;
  std::set<CUdevice> loaded_on;
};

namespace {

// Every other call is refused in the execute stage.
constexpr auto kCallsThatNeverWait = std::to_array<std::string_view>(
    {"cuCtxGetDevice", "cuCtxPushCurrent", "cuDriverGetVersion", "cuLaunchKernelEx",
     "cuStreamGetCtx", "cuTensorMapEncodeIm2col", "cuTensorMapEncodeTiled"});
constexpr CUresult kWouldWait = CUDA_ERROR_NOT_PERMITTED;

std::mutex mutex;
std::string calls;
std::string failing_call;
CUresult failure = CUDA_ERROR_UNKNOWN;
// Stands in for every kernel, if it is set.
void (*kernel_body)(void** arguments) = nullptr;
// Setting a kernel up on this device waits until some kernel has been launched.
std::optional<CUdevice> stalled_device;
std::condition_variable launched;
std::atomic<bool> skips_prepare = false;
thread_local std::vector<CUcontext> contexts;
thread_local bool is_executing = false;
thread_local CUstream current_stream = nullptr;

// A stream, its context and its device all have one number.
CUdevice current_device() {
  return static_cast<CUdevice>(reinterpret_cast<intptr_t>(contexts.back()) - 1);
}

template <class T>
std::string list(const T* values, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += (i == 0 ? "" : ", ") + std::to_string(values[i]);
  return "[" + text + "]";
}

std::string triple(unsigned x, unsigned y, unsigned z) {
  const unsigned values[] = {x, y, z};
  return list(values, 3);
}

template <class... Fields>
CUresult record(const std::string& call, const Fields&... fields) {
  const std::scoped_lock lock(mutex);
  if (call == failing_call) return failure;
  if (is_executing && std::ranges::count(kCallsThatNeverWait, call) == 0) return kWouldWait;
  std::ostringstream line;
  line << R"({"call": ")" << call << '"';
  (line << ... << fields) << "}\n";
  calls += line.str();
  return CUDA_SUCCESS;
}

template <class T>
std::string field(const char* name, const T& value) {
  std::ostringstream text;
  text << R"(, ")" << name << R"(": )" << value;
  return text.str();
}

template <class T>
T read(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

// A cubin's .nv.info sections are lists of records, and one kind of record describes a parameter.
std::vector<size_t> parameter_sizes_in_elf(const char* cubin) {
  constexpr char kHasPayload = 4;
  constexpr char kParameter = 0x17;
  std::vector<size_t> sizes;
  const auto header = read<Elf64_Ehdr>(cubin);
  for (size_t i = 0; i < header.e_shnum; ++i) {
    const auto section = read<Elf64_Shdr>(cubin + header.e_shoff + (i * header.e_shentsize));
    if (section.sh_type != SHT_LOPROC) continue;
    for (size_t at = 0; at < section.sh_size; at += 4) {
      const char* entry = cubin + section.sh_offset + at;
      if (entry[0] == kHasPayload) at += read<uint16_t>(entry + 2);
      if (entry[1] != kParameter) continue;
      const size_t index = read<uint16_t>(entry + 8);
      sizes.resize(std::max(sizes.size(), index + 1));
      sizes[index] = read<uint32_t>(entry + 12) >> 18;
    }
  }
  return sizes;
}

std::vector<size_t> parameter_sizes_in(const char* cubin) {
  if (std::strncmp(cubin, ELFMAG, SELFMAG) == 0) return parameter_sizes_in_elf(cubin);
  std::vector<size_t> sizes;
  std::istringstream text(cubin);
  for (size_t size = 0; text >> size;) sizes.push_back(size);
  return sizes;
}

CUstream stream_for(const XLA_FFI_CallFrame& frame) {
  XLA_FFI_DeviceOrdinal_Get_Args query{.struct_size = XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE,
                                       .ctx = frame.ctx};
  frame.api->XLA_FFI_DeviceOrdinal_Get(&query);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<CUstream>(intptr_t{query.device_ordinal} + 1);
}

// This stage has a current context, but no stream.
XLA_FFI_Error* prepare(XLA_FFI_CallFrame frame) {
  frame.stage = XLA_FFI_ExecutionStage_PREPARE;
  contexts.push_back(reinterpret_cast<CUcontext>(current_stream));
  XLA_FFI_Error* error = gpumem_prepare_v1(&frame);
  contexts.pop_back();
  return error;
}

XLA_FFI_Error* execute(XLA_FFI_CallFrame frame) {
  XLA_FFI_Api api = *frame.api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* query) -> XLA_FFI_Error* {
    query->stream = current_stream;
    return nullptr;
  };
  frame.api = &api;
  is_executing = true;
  XLA_FFI_Error* error = gpumem_launch_v1(&frame);
  is_executing = false;
  return error;
}

XLA_FFI_Error* internal_error(const XLA_FFI_Api& api, const char* message) {
  XLA_FFI_Error_Create_Args error{.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE,
                                  .message = message,
                                  .errc = XLA_FFI_Error_Code_INTERNAL};
  return api.XLA_FFI_Error_Create(&error);
}

}  // namespace

const char* gpumem::launcher::driver_library() {
  Dl_info self;
  dladdr(&calls, &self);
  return self.dli_fname;
}

#pragma GCC visibility push(default)
// Runs the launcher's exported handlers in turn, as XLA's GPU runtime does.
extern "C" XLA_FFI_Error* fake_launch(XLA_FFI_CallFrame* frame) {
  const auto* extension = frame->extension_start;
  if (extension != nullptr && extension->type == XLA_FFI_Extension_Metadata) {
    return gpumem_launch_v1(frame);
  }
  current_stream = stream_for(*frame);
  XLA_FFI_Error* error = skips_prepare ? nullptr : prepare(*frame);
  if (error == nullptr) error = execute(*frame);
  return contexts.empty() ? error : internal_error(*frame->api, "a context was left current");
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
extern "C" {

const char* fake_take_calls() {
  static std::string taken;
  const std::scoped_lock lock(mutex);
  taken = std::exchange(calls, "");
  return taken.c_str();
}

void fake_fail(const char* call, CUresult result) {
  const std::scoped_lock lock(mutex);
  failing_call = call;
  failure = result;
}

void fake_run(void (*body)(void**)) { kernel_body = body; }

void fake_skip_prepare(bool skip) { skips_prepare = skip; }

void fake_stall(CUdevice device) {
  const std::scoped_lock lock(mutex);
  stalled_device = device;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  switch (result) {
    case CUDA_ERROR_UNKNOWN: *name = "CUDA_ERROR_UNKNOWN"; break;
    case CUDA_ERROR_OUT_OF_MEMORY: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
    case kWouldWait: *name = "a call that could wait, in the execute stage"; break;
    default: *name = "CUDA_ERROR_INVALID_VALUE";
  }
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** description) {
  *description = "faked";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return record(__func__);
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(stream);
  return record(__func__);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  const CUresult result = record("cuCtxPushCurrent");
  if (result == CUDA_SUCCESS) contexts.push_back(context);
  return result;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device();
  return record(__func__);
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* cubin, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  const CUresult result = record(__func__);
  if (result != CUDA_SUCCESS) return result;
  *library = new CUlib_st;
  (*library)->parameter_sizes = parameter_sizes_in(static_cast<const char*>(cubin));
  return result;
}

CUresult cuLibraryUnload(CUlibrary library) {
  delete library;
  return record(__func__);
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char*) {
  *kernel = reinterpret_cast<CUkernel>(library);
  return record(__func__);
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  *function = reinterpret_cast<CUfunction>(kernel);
  return record(__func__);
}

CUresult cuFuncLoad(CUfunction function) {
  const CUresult result = record(__func__, field("device", current_device()));
  if (result == CUDA_SUCCESS) {
    const std::scoped_lock lock(mutex);
    reinterpret_cast<CUlibrary>(function)->loaded_on.insert(current_device());
  }
  return result;
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t*, size_t* size) {
  const auto& sizes = reinterpret_cast<CUlibrary>(kernel)->parameter_sizes;
  if (index >= sizes.size()) return CUDA_ERROR_INVALID_VALUE;
  *size = sizes[index];
  return record(__func__);
}

// Every kernel has 1000 bytes of static shared memory, and room for 512 threads.
CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel, CUdevice) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 512 : 1000;
  return record(__func__);
}

CUresult cuDeviceGetAttribute(int* shared_bytes, CUdevice_attribute, CUdevice) {
  *shared_bytes = 101'000;
  return record(__func__);
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  const CUresult result = record(__func__, field("device", device), field("value", value));
  if (result == CUDA_SUCCESS && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    const std::scoped_lock lock(mutex);
    reinterpret_cast<CUlibrary>(kernel)->shared_bytes_allowed[device] = value;
  }
  return result;
}

// Device d holds 10 + d clusters.
CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction, const CUlaunchConfig*) {
  *clusters = 10 + current_device();
  const CUresult result = record(__func__);
  std::unique_lock lock(mutex);
  const auto is_free = [] { return stalled_device != current_device(); };
  return launched.wait_for(lock, std::chrono::seconds(20), is_free) ? result : CUDA_ERROR_UNKNOWN;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void*,
                                const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  std::memset(map, 0xFF, sizeof(*map));
  return record(__func__, field("type", type), field("extents", list(extents, rank)),
                field("strides", list(strides, rank - 1)), field("box", list(box, rank)),
                field("steps", list(steps, rank)), field("swizzle", swizzle), field("fill", fill));
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void*,
                                 const cuuint64_t* extents, const cuuint64_t* strides,
                                 const int* lower, const int* upper, cuuint32_t channels,
                                 cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave,
                                 CUtensorMapSwizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  std::memset(map, 0xFF, sizeof(*map));
  return record(__func__, field("extents", list(extents, rank)),
                field("strides", list(strides, rank - 1)), field("lower", list(lower, rank - 2)),
                field("upper", list(upper, rank - 2)), field("channels", channels),
                field("pixels", pixels), field("steps", list(steps, rank)));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  auto* library = reinterpret_cast<CUlibrary>(function);
  {
    const std::scoped_lock lock(mutex);
    if (!library->loaded_on.contains(current_device())) return kWouldWait;
    if (config->sharedMemBytes > library->shared_bytes_allowed[current_device()]) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    stalled_device.reset();
    launched.notify_all();
  }
  std::string bytes;
  for (size_t i = 0; i < library->parameter_sizes.size(); ++i) {
    if (arguments[i] == nullptr) return CUDA_ERROR_INVALID_VALUE;
    bytes += (i == 0 ? "" : ", ") +
             list(static_cast<const uint8_t*>(arguments[i]), library->parameter_sizes[i]);
  }
  if (kernel_body != nullptr) kernel_body(arguments);
  std::string cluster = "null";
  if (config->numAttrs > 0) {
    const auto& size = config->attrs[0].value.clusterDim;
    cluster = triple(size.x, size.y, size.z);
  }
  return record(__func__, field("device", current_device()), field("cluster", cluster),
                field("grid", triple(config->gridDimX, config->gridDimY, config->gridDimZ)),
                field("block", triple(config->blockDimX, config->blockDimY, config->blockDimZ)),
                field("shared_bytes", config->sharedMemBytes),
                field("arguments", "[" + bytes + "]"));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
#pragma GCC visibility pop
