// Stands in for libcuda: the few calls that draftree makes, on emulated cards.
//
// It is stricter than a driver. A handle or an address used under another card aborts the process. Work is put off until
// the host or another stream waits for it, so a missing wait gives stale data every time. After an illegal address, every
// call fails.
//
// It runs the modules that nvrtc.cpp builds. It also takes the real NVRTC's cubins, whose kernels compute nothing here but
// have their true shared memory, registers and threads. Each launch is held to the card's limits, and each breach is a
// line on standard error.
//
//   EMULATED_CARD    a name in src/backend/cuda/cards.csv. By default, a small card of compute capability 9.0.
//   EMULATED_CARDS   each card's memory in MiB, such as 8192,200. By default one card, with the memory of its kind.
//   EMULATED_PEERS   "no": the cards cannot write to each other. "lossy": they say that they can, and the data is lost.
//   EMULATED_UPLOADS "early": a copy from pinned memory runs as soon as its stream may, which shows one that runs too soon.
//   EMULATED_CAPABILITY, EMULATED_DRIVER   another compute capability, such as 61, and the driver's CUDA version (12090).
//   EMULATED_COUNTS  a file that gets the counts below at exit, as JSON.
#include <dlfcn.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <sstream>
#include <vector>

#include "card_model.h"
#include "cubin.h"
#include "machine.h"
#include "status.h"

namespace {
constexpr int INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_READY = 600, ILLEGAL_ADDRESS = 700, PEER_ALREADY_ENABLED = 704;
constexpr int NOT_SUPPORTED = 801;
constexpr size_t PAGE = 4096;
const CardModel model = CardModel::named(getenv("EMULATED_CARD"));

std::string setting(const char* name, std::string otherwise) { return getenv(name) ? getenv(name) : otherwise; }

// A card's address is also the handle of its context.
struct Card {
  size_t memory, used = 0;
  int holds = 0;
  std::set<Card*> peers;
};

std::vector<Card> cards = [] {
  std::vector<Card> listed;
  std::stringstream sizes(setting("EMULATED_CARDS", std::to_string(model.memory_gib << 10)));
  for (std::string size; getline(sizes, size, ',');) listed.push_back({stoull(size) << 20});
  return listed;
}();
thread_local Card* current;
int lasting_error = SUCCESS;

struct Counts {
  // Copies from card to card and from a card to pinned memory, and the times that the host stood idle.
  long peer_copies = 0, pinned_downloads = 0, host_waits = 0;
  // Memory, streams, events, modules and graphs that have not been given back.
  long held = 0;
  // Launches of a real cubin's kernels that kept to the limits.
  long checked_launches = 0;

  ~Counts() {
    std::ofstream(setting("EMULATED_COUNTS", "/dev/null"))
        << "{\"peer_copies\":" << peer_copies << ",\"pinned_downloads\":" << pinned_downloads
        << ",\"host_waits\":" << host_waits << ",\"held\":" << held << ",\"checked_launches\":" << checked_launches << "}\n";
  }
} counts;

Card* current_card() {
  if (!current || !current->holds) fail("a call with no context");
  return current;
}

struct Handle { Card* card = current_card(); };

template <class T>
T* own(T* handle) {
  if (handle->card != current_card()) fail("a handle of another card");
  return handle;
}

template <class T>
int create(T** out, T* handle) { return counts.held++, give(out, handle); }
int destroy(Handle* handle) { return own(handle)->card = nullptr, counts.held--, SUCCESS; }

struct Allocation { Card* card; size_t bytes; };

struct Heap : std::map<char*, Allocation> {
  const Allocation* holding(const char* address, size_t bytes) {
    auto after = upper_bound((char*)address);
    if (after == begin()) return nullptr;
    auto& [start, allocation] = *std::prev(after);
    return address + bytes <= start + allocation.bytes ? &allocation : nullptr;
  }
} device_memory, pinned_memory;

bool is_on(Card* card, const char* address, size_t bytes) {
  const Allocation* allocation = device_memory.holding(address, bytes);
  if (allocation && allocation->card != card) fail("an address of another card");
  return allocation;
}

struct Module : Handle { void* library; std::optional<Cubin> cubin; };
struct Function { Module* module; std::string name; Kernel kernel; KernelResources resources; unsigned shared_limit = 48 << 10; };

int breach(const Function* function, const char* what, size_t asked, size_t limit) {
  fprintf(stderr, "BREACH %s: %zu %s, where the limit is %zu\n", function->name.c_str(), asked, what, limit);
  return INVALID_VALUE;
}

typedef std::function<void()> Work;
struct Graph : Handle { std::vector<Work> launches; };

struct Stream : Handle {
  std::deque<Work> queue;
  size_t done = 0;
  Graph* capturing = nullptr;

  size_t asked() { return done + queue.size(); }

  int add(Work work) {
    if (capturing) fail("a copy or a wait in a graph");
    return queue.push_back(work), lasting_error;
  }

  void run_until(size_t moment) {
    for (; done < moment; done++, queue.pop_front())
      if (!lasting_error) queue.front()();
  }

  int host_waits_until(size_t moment) { return counts.host_waits += done < moment, run_until(moment), lasting_error; }
};

struct Event : Handle { Stream* stream = nullptr; size_t moment = 0; };
// Early launch is the only attribute in use, so their count tells it.
struct LaunchConfig { Dim grid, block; unsigned shared_bytes; Stream* stream; void* attributes; unsigned is_early; };

int check_limits(const Function* function, const LaunchConfig& config) {
  const Dim& grid = config.grid;
  // Registers are given to whole warps, eight to a thread at a time.
  size_t threads = config.block.x, registers = (function->resources.registers + 7) / 8 * 8 * ((threads + 31) / 32 * 32);
  const std::tuple<const char*, size_t, size_t> limits[] = {
      {"bytes of dynamic shared memory", config.shared_bytes, function->shared_limit},
      {"threads", threads, function->resources.most_threads},
      {"registers", registers, 64 << 10},
      {"blocks along y or z", std::max(grid.y, grid.z), 65535},
      {"axes without a block", !grid.x + !grid.y + !grid.z, 0}};
  for (auto [what, asked, limit] : limits)
    if (asked > limit) return breach(function, what, asked, limit);
  return SUCCESS;
}

void run_kernel(const Function* function, const LaunchConfig& config, std::vector<std::string> arguments) {
  static sigjmp_buf escape;
  std::vector<void*> pointers;
  // Off the stack, where a short string lies unaligned.
  for (std::string& bytes : arguments) bytes.reserve(32), pointers.push_back(bytes.data());
  struct sigaction on_fault = {}, earlier;
  on_fault.sa_handler = [](int) { siglongjmp(escape, 1); };
  sigaction(SIGSEGV, &on_fault, &earlier);
  if (sigsetjmp(escape, true)) lasting_error = ILLEGAL_ADDRESS;
  else run_grid(function->kernel, pointers.data(), config.grid, config.block.x, config.shared_bytes, config.is_early);
  sigaction(SIGSEGV, &earlier, nullptr);
}

Work copying(void* to, const void* from, size_t bytes) { return [=] { memcpy(to, from, bytes); }; }
}  // namespace

extern "C" {
int cuInit() { return SUCCESS; }
int cuDriverGetVersion(int* version) { return give(version, stoi(setting("EMULATED_DRIVER", "12090"))); }
int cuDeviceGetCount(int* count) { return give(count, cards.size()); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name) { return copy_out(name, model.title); }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return give(bytes, cards.at(device).memory); }
int cuDeviceGetAttribute(int* value, int attribute) {
  enum { MULTIPROCESSOR_COUNT = 16, INTEGRATED = 18, L2_BYTES = 38, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
  int capability = stoi(setting("EMULATED_CAPABILITY", std::to_string(model.architecture)));
  const std::map<int, int> values{
      {MULTIPROCESSOR_COUNT, model.multiprocessors}, {INTEGRATED, model.integrated}, {L2_BYTES, model.l2_kib << 10},
      {MAJOR, capability / 10}, {MINOR, capability % 10}, {SHARED_BYTES, model.shared_kib << 10}};
  return values.count(attribute) ? give(value, values.at(attribute)) : INVALID_VALUE;
}
// The real NVRTC asks, for a cache of its own.
int cuGetExportTable() { return NOT_SUPPORTED; }
int cuGetErrorString(int status, const char** text) {
  if (status == ILLEGAL_ADDRESS) return give(text, "an illegal memory access was encountered");
  return give(text, status == OUT_OF_MEMORY ? "out of memory" : "invalid argument");
}

// A card with no memory stands for one that another program has filled.
int cuDevicePrimaryCtxRetain(Card** context, int device) {
  Card& card = cards.at(device);
  return lasting_error ? lasting_error : !card.memory ? OUT_OF_MEMORY : (card.holds++, give(context, &card));
}
int cuDevicePrimaryCtxRelease_v2(int device) { return cards.at(device).holds--, SUCCESS; }
int cuCtxSetCurrent(Card* context) { return give(&current, context); }
int cuDeviceCanAccessPeer(int* can, int device, int peer) { return give(can, device != peer && setting("EMULATED_PEERS", "") != "no"); }
int cuCtxEnablePeerAccess(Card* peer) {
  if (peer == current_card() || setting("EMULATED_PEERS", "") == "no") return INVALID_VALUE;
  return current->peers.insert(peer).second ? SUCCESS : PEER_ALREADY_ENABLED;
}

int cuStreamCreate(Stream** out) { return create(out, new Stream); }
int cuStreamDestroy_v2(Stream* stream) { return stream->run_until(stream->asked()), destroy(stream); }
int cuStreamSynchronize(Stream* stream) { return own(stream)->host_waits_until(stream->asked()); }
int cuEventCreate(Event** out) { return create(out, new Event); }
int cuEventDestroy_v2(Event* event) { return destroy(event); }
int cuEventRecord(Event* event, Stream* stream) {
  own(event)->stream = own(stream), event->moment = stream->asked();
  return lasting_error;
}
int cuEventSynchronize(Event* event) { return own(event)->stream ? event->stream->host_waits_until(event->moment) : lasting_error; }
int cuEventQuery(Event* event) { return own(event)->stream->done < event->moment ? NOT_READY : lasting_error; }
// Each piece of work takes a microsecond.
int cuEventElapsedTime(float* milliseconds, Event* first, Event* last) {
  return own(last)->stream->done < last->moment ? NOT_READY : give(milliseconds, 1e-3 * (last->moment - own(first)->moment));
}
int cuStreamWaitEvent(Stream* stream, Event* event) {
  if (!event->card || !event->stream) fail("a wait for an event that is gone, or was never recorded");
  return own(stream)->add([other = event->stream, moment = event->moment] { other->run_until(moment); });
}

int cuModuleLoadData(Module** out, const char* image) {
  if (Cubin::is_one(image)) return create(out, new Module{{}, nullptr, Cubin(image)});
  int file = memfd_create("module", 0);
  if (write(file, image + strlen(image) + 1, atol(image)) != atol(image)) return INVALID_VALUE;
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  return library ? create(out, new Module{{}, library}) : INVALID_VALUE;
}
int cuModuleUnload(Module* module) { return destroy(module); }
int cuModuleGetFunction(Function** out, Module* module, const char* name) {
  if (own(module)->cubin) {
    auto resources = module->cubin->kernel(name, model.architecture);
    if (resources && !resources->registers) fail("a cubin that does not give a kernel's registers");
    return resources ? give(out, new Function{module, name, {}, *resources}) : INVALID_VALUE;
  }
  auto describe = (Kernel(*)())dlsym(module->library, (std::string("kernel_") + name).c_str());
  return describe ? give(out, new Function{module, name, describe()}) : INVALID_VALUE;
}
int cuFuncGetAttribute(int* value, int attribute, Function* function) {
  constexpr int STATIC_SHARED = 1;
  own(function->module);
  return attribute == STATIC_SHARED ? give(value, function->resources.static_shared_bytes) : INVALID_VALUE;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int MAX_DYNAMIC_SHARED = 8;
  own(function->module);
  if (attribute != MAX_DYNAMIC_SHARED) return SUCCESS;
  size_t all = function->resources.static_shared_bytes + value, limit = model.shared_kib << 10;
  return all > limit ? breach(function, "bytes of shared memory", all, limit) : give(&function->shared_limit, value);
}

struct ArgumentBuffer { size_t pointer_key; char* bytes; size_t size_key, *size, end; };

int cuLaunchKernelEx(const LaunchConfig* config, const Function* function, char** listed, const ArgumentBuffer* buffer) {
  Card* card = own(function->module)->card;
  if (listed || buffer->pointer_key != 1 || buffer->size_key != 2 || buffer->end) fail("arguments that are not one buffer");
  if (int status = check_limits(function, *config)) return status;
  if (function->module->cubin) {
    if (*buffer->size != function->resources.argument_bytes) fail("other arguments than the cubin declares");
    return counts.checked_launches++, SUCCESS;
  }
  std::vector<std::string> copies;
  size_t at = 0;
  for (const ArgumentShape* shape = function->kernel.argument_shapes; shape->size; at += shape++->size) {
    at += -at % shape->alignment;
    if (at + shape->size > *buffer->size) fail("too few arguments");
    copies.emplace_back(buffer->bytes + at, shape->size);
    // Any word may be an address.
    for (size_t word = 0; word < shape->size / 8; word++) is_on(card, ((char**)(buffer->bytes + at))[word], 1);
  }
  if (at != *buffer->size) fail("too many arguments");
  Work launch = [function, config = *config, copies] { run_kernel(function, config, copies); };
  Graph* graph = own(config->stream)->capturing;
  return graph ? (graph->launches.push_back(launch), SUCCESS) : config->stream->add(launch);
}
int cuStreamBeginCapture_v2(Stream* stream) { return create(&own(stream)->capturing, new Graph); }
int cuStreamEndCapture(Stream* stream, Graph** out) { return *out = own(stream)->capturing, give(&stream->capturing, nullptr); }
int cuGraphInstantiateWithFlags(Graph** out, Graph* graph) { return create(out, new Graph(*own(graph))); }
int cuGraphDestroy(Graph* graph) { return destroy(graph); }
int cuGraphExecDestroy(Graph* graph) { return destroy(graph); }
int cuGraphUpload(Graph* graph, Stream* stream) { return own(graph), own(stream), lasting_error; }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  for (const Work& launch : own(graph)->launches) own(stream)->add(launch);
  return lasting_error;
}

// Each allocation ends at a page that cannot be touched.
int cuMemAlloc_v2(char** out, size_t bytes) {
  Card* card = current_card();
  if (bytes > card->memory - card->used) return OUT_OF_MEMORY;
  size_t whole = (bytes + PAGE - 1) / PAGE * PAGE;
  char* start = (char*)mmap(nullptr, whole + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + whole, PAGE, PROT_NONE)) return OUT_OF_MEMORY;
  device_memory[start + whole - bytes] = {card, bytes}, card->used += bytes;
  watch_memory(start + whole - bytes, bytes);
  return create(out, start + whole - bytes);
}
int cuMemFree_v2(char* address) {
  size_t before = (size_t)address % PAGE, bytes = own(&device_memory.at(address))->bytes;
  munmap(address - before, before + bytes + PAGE), forget_memory(address, bytes);
  return device_memory.erase(address), current->used -= bytes, counts.held--, SUCCESS;
}
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *total = current_card()->memory, give(free, *total - current->used); }
int cuMemHostAlloc(char** out, size_t bytes, unsigned flags) {
  constexpr unsigned PORTABLE = 1;
  if (flags != PORTABLE) fail("pinned memory that is mapped, or pinned for one card only");
  char* address = (char*)malloc(bytes);
  return pinned_memory[address] = {current_card(), bytes}, create(out, address);
}
int cuMemFreeHost(char* address) {
  own(&pinned_memory.at(address));
  return pinned_memory.erase(address), free(address), counts.held--, SUCCESS;
}

int cuMemsetD8Async(char* to, unsigned char value, size_t bytes, Stream* stream) {
  return is_on(own(stream)->card, to, bytes) ? stream->add([=] { memset(to, value, bytes); }) : INVALID_VALUE;
}
// Pinned memory is read when the copy runs, and other memory at once.
int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
  if (!is_on(own(stream)->card, to, bytes)) return INVALID_VALUE;
  if (pinned_memory.holding(from, bytes)) {
    stream->add(copying(to, from, bytes));
    if (setting("EMULATED_UPLOADS", "") == "early") stream->run_until(stream->asked());
    return lasting_error;
  }
  return stream->add([to, held = std::string(from, bytes)] { copy_out(to, held); });
}
int cuMemcpyDtoHAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
  if (!is_on(own(stream)->card, from, bytes)) return INVALID_VALUE;
  stream->add(copying(to, from, bytes));
  return pinned_memory.holding(to, bytes) ? (counts.pinned_downloads++, lasting_error) : cuStreamSynchronize(stream);
}
int cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
  Card* card = own(stream)->card;
  return is_on(card, to, bytes) && is_on(card, from, bytes) ? stream->add(copying(to, from, bytes)) : INVALID_VALUE;
}
struct CopyEnd { size_t x, y; int memory_type; char *host, *device; void* array; size_t pitch; };
struct Copy2D { CopyEnd from, to; size_t width, height; };
int cuMemcpy2DAsync_v2(const Copy2D* copy, Stream* stream) {
  constexpr int HOST = 1;
  auto [from, to, width, height] = *copy;
  for (size_t row = 0; row < height; row++) {
    int status = from.memory_type == HOST ? cuMemcpyHtoDAsync_v2(to.device + row * to.pitch, from.host + row * from.pitch, width, stream)
                                          : cuMemcpyDtoHAsync_v2(to.host + row * to.pitch, from.device + row * from.pitch, width, stream);
    if (status != SUCCESS) return status;
  }
  return SUCCESS;
}
// A driver would pass the data through the host by itself, without a word.
int cuMemcpyPeerAsync(char* to, Card* receiver, char* from, Card* sender, size_t bytes, Stream* stream) {
  if (sender != receiver && !sender->peers.count(receiver)) fail("a peer copy between cards with no peer access");
  if (!is_on(receiver, to, bytes) || !is_on(sender, from, bytes)) return INVALID_VALUE;
  counts.peer_copies++;
  return own(stream)->add(copying(to, from, setting("EMULATED_PEERS", "") == "lossy" ? 0 : bytes));
}
}
