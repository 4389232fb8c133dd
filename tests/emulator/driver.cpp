// Stands in for libcuda and libnvrtc: the few calls that draftree makes, on an emulated card of compute capability 9.0.
// "Compiling" builds the kernels' own source for the host, with device.h in front.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <regex>
#include <sstream>
#include <string>
#include <vector>

#include "machine.h"

namespace {
constexpr int SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, COMPILATION_FAILED = 6;
constexpr size_t PAGE = 4096, MEMORY_BYTES = 8ull << 30;
// Few, so that the shares of small matrices are long; and odd, so that they cut tiles.
constexpr int MULTIPROCESSORS = 5;

struct Program { std::string source, log, image; };
struct Function { Kernel kernel; unsigned shared_limit = 48 << 10; };
struct LaunchConfig { Dim grid, block; unsigned shared_bytes; };

struct Launch {
  const Function* function;
  LaunchConfig config;
  std::vector<std::string> arguments;

  void run() {
    std::vector<void*> pointers;
    for (std::string& bytes : arguments) pointers.push_back(bytes.data());
    run_grid(function->kernel, pointers.data(), config.grid, config.block.x, config.shared_bytes);
  }
};
typedef std::vector<Launch> Graph;

Graph* capturing;
std::map<char*, size_t> allocations;

std::string read_file(const std::string& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

size_t free_bytes() {
  size_t free = MEMORY_BYTES;
  for (auto [address, bytes] : allocations) free -= bytes;
  return free;
}

bool is_allocated(char* address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && address + bytes <= std::prev(after)->first + std::prev(after)->second;
}

template <class T, class Value>
int give(T* out, Value value) { return *out = (T)value, SUCCESS; }
int copy_out(char* out, const std::string& bytes) { return memcpy(out, bytes.data(), bytes.size()), SUCCESS; }
}  // namespace

#define NOTHING_TO_DO(name) int name() { return SUCCESS; }

extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = 12, give(minor, 9); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, 2); }
int nvrtcGetSupportedArchs(int* list) { return list[0] = 75, give(list + 1, 90); }
const char* nvrtcGetErrorString(int) { return "the host's compiler failed"; }
int nvrtcCreateProgram(Program** out, const char* source) { return give(out, new Program{source}); }
int nvrtcDestroyProgram(Program** program) { return delete *program, SUCCESS; }
int nvrtcGetProgramLogSize(Program* program, size_t* size) { return give(size, program->log.size() + 1); }
int nvrtcGetProgramLog(Program* program, char* out) { return copy_out(out, program->log + '\0'); }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return give(size, program->image.size()); }
int nvrtcGetCUBIN(Program* program, char* out) { return copy_out(out, program->image); }
int nvrtcGetPTXSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetPTX(Program* program, char* out) { return nvrtcGetCUBIN(program, out); }

int nvrtcCompileProgram(Program* program) {
  std::string folder = std::filesystem::temp_directory_path() / "draftree-emulator-XXXXXX";
  if (!mkdtemp(folder.data())) return COMPILATION_FAILED;
  std::ofstream file(folder + "/module.cpp");
  file << program->source;
  const std::regex kernel(R"(\nKERNEL\([^)]*\)\s+(\w+)\()");
  for (std::sregex_iterator match(program->source.begin(), program->source.end(), kernel), end; match != end; ++match)
    file << "extern \"C\" Kernel kernel_" << (*match)[1] << "() { return describe(" << (*match)[1] << "); }\n";
  file.close();
  std::string command = "cd '" + folder + "' && g++ -std=c++20 -O1 -mavx2 -mfma -mf16c -ffp-contract=off -w -fPIC -shared "
                        "-fno-gnu-unique -Wl,-Bsymbolic -include '" SOURCES "/device.h' module.cpp -o module.so 2>log";
  int status = system(command.c_str());
  program->log = read_file(folder + "/log");
  std::string library = read_file(folder + "/module.so");
  program->image = std::to_string(library.size()) + '\0' + library;
  std::filesystem::remove_all(folder);
  return status ? COMPILATION_FAILED : SUCCESS;
}

int cuModuleLoadData(void** out, const char* image) {
  int file = memfd_create("module", 0);
  if (write(file, image + strlen(image) + 1, atol(image)) != atol(image)) return INVALID_VALUE;
  *out = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return *out ? SUCCESS : INVALID_VALUE;
}
int cuModuleGetFunction(Function** out, void* module, const char* name) {
  auto describe = (Kernel(*)())dlsym(module, (std::string("kernel_") + name).c_str());
  return describe ? give(out, new Function{describe()}) : INVALID_VALUE;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int MAX_DYNAMIC_SHARED = 8;
  return attribute != MAX_DYNAMIC_SHARED ? SUCCESS : value > 226 << 10 ? INVALID_VALUE : give(&function->shared_limit, value);
}

// Draftree ends its list of arguments with a null, which lets us count them.
int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, char** arguments) {
  Launch launch{function, *config, {}};
  for (const size_t* size = function->kernel.argument_sizes; *size; size++, arguments++) {
    if (!*arguments) fail("too few arguments");
    launch.arguments.emplace_back(*arguments, *size).reserve(32);
  }
  if (*arguments) fail("too many arguments");
  if (config->shared_bytes > function->shared_limit || config->grid.x * config->grid.y * config->grid.z == 0) return INVALID_VALUE;
  if (capturing) capturing->push_back(launch);
  else launch.run();
  return SUCCESS;
}
int cuStreamBeginCapture_v2() { return give(&capturing, new Graph); }
int cuStreamEndCapture(void*, Graph** out) { return *out = capturing, give(&capturing, nullptr); }
int cuGraphInstantiateWithFlags(Graph** out, Graph* graph) { return give(out, new Graph(*graph)); }
int cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphLaunch(Graph* graph) {
  for (Launch& launch : *graph) launch.run();
  return SUCCESS;
}

// Each allocation ends at a page that cannot be touched.
int cuMemAlloc_v2(char** out, size_t bytes) {
  if (bytes > free_bytes()) return OUT_OF_MEMORY;
  size_t whole = (bytes + PAGE - 1) / PAGE * PAGE;
  char* start = (char*)mmap(nullptr, whole + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + whole, PAGE, PROT_NONE)) return OUT_OF_MEMORY;
  allocations[start + whole - bytes] = bytes;
  return give(out, start + whole - bytes);
}
int cuMemFree_v2(char* address) {
  size_t before = (size_t)address % PAGE;
  munmap(address - before, before + allocations.at(address) + PAGE);
  return allocations.erase(address), SUCCESS;
}
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *total = MEMORY_BYTES, give(free, free_bytes()); }
int cuMemHostAlloc(void** out, size_t bytes) { return give(out, malloc(bytes)); }
int cuMemFreeHost(void* address) { return free(address), SUCCESS; }
int cuMemsetD8Async(char* to, unsigned char value, size_t bytes) {
  return is_allocated(to, bytes) ? memset(to, value, bytes), SUCCESS : INVALID_VALUE;
}
int cuMemcpyHtoDAsync_v2(char* to, const void* from, size_t bytes) {
  return is_allocated(to, bytes) ? memcpy(to, from, bytes), SUCCESS : INVALID_VALUE;
}
int cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes) {
  return is_allocated(from, bytes) ? cuMemcpyHtoDAsync_v2(to, from, bytes) : INVALID_VALUE;
}
int cuMemcpyDtoHAsync_v2(void* to, char* from, size_t bytes) {
  return is_allocated(from, bytes) ? memcpy(to, from, bytes), SUCCESS : INVALID_VALUE;
}

int cuDriverGetVersion(int* version) { return give(version, 12090); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGetName(char* name) { return copy_out(name, "Emulated GPU"); }
int cuDeviceTotalMem_v2(size_t* bytes) { return give(bytes, MEMORY_BYTES); }
int cuDeviceGetAttribute(int* value, int attribute) {
  enum { MULTIPROCESSOR_COUNT = 16, L2_BYTES = 38, MAJOR = 75, MINOR = 76 };
  const std::map<int, int> values{{MULTIPROCESSOR_COUNT, MULTIPROCESSORS}, {L2_BYTES, 1 << 20}, {MAJOR, 9}, {MINOR, 0}};
  return values.count(attribute) ? give(value, values.at(attribute)) : INVALID_VALUE;
}
int cuGetErrorString(int status, const char** text) { return give(text, status == OUT_OF_MEMORY ? "out of memory" : "invalid argument"); }

NOTHING_TO_DO(cuInit)
NOTHING_TO_DO(cuDeviceGet)
NOTHING_TO_DO(cuDevicePrimaryCtxRetain)
NOTHING_TO_DO(cuDevicePrimaryCtxRelease_v2)
NOTHING_TO_DO(cuCtxSetCurrent)
NOTHING_TO_DO(cuStreamCreate)
NOTHING_TO_DO(cuStreamDestroy_v2)
NOTHING_TO_DO(cuStreamSynchronize)
NOTHING_TO_DO(cuEventCreate)
NOTHING_TO_DO(cuEventRecord)
NOTHING_TO_DO(cuEventSynchronize)
NOTHING_TO_DO(cuEventDestroy_v2)
NOTHING_TO_DO(cuModuleUnload)
NOTHING_TO_DO(cuGraphUpload)
}
