// Stands in for libnvrtc. "Compiling" builds the kernels' own source for the host, with device.h in front.
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>

#include "status.h"

namespace {
constexpr int COMPILATION_FAILED = 6;
constexpr int ARCHITECTURES[] = {70, 75, 80, 86, 89, 90, 120, 121};

struct Program { std::string source, log, image; };

std::string read_file(const std::string& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }
}  // namespace

extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = 12, give(minor, 9); }
int nvrtcGetNumSupportedArchs(int* count) { return give(count, std::size(ARCHITECTURES)); }
int nvrtcGetSupportedArchs(int* list) { return memcpy(list, ARCHITECTURES, sizeof ARCHITECTURES), SUCCESS; }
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
    file << match->format("extern \"C\" Kernel kernel_$1() { return describe(\"$1\", $1); }\n");
  file.close();
  // Linking with the same flags would bring in the real ThreadSanitizer.
  std::string command = "cd '" + folder + "' && (g++ " MODULE_FLAGS " -c module.cpp && g++ -shared -Wl,-Bsymbolic module.o -o module.so) 2>log";
  int status = system(command.c_str());
  program->log = read_file(folder + "/log");
  std::string library = read_file(folder + "/module.so");
  program->image = std::to_string(library.size()) + '\0' + library;
  std::filesystem::remove_all(folder);
  return status ? COMPILATION_FAILED : SUCCESS;
}
}
