// Runs a bundle from `stitch build --bundle DIR`, with no Python, at the example's sizes.
//
//   nvcc -x cu run_bundle.cpp -I DIR -L DIR -lsm_90 -Xlinker -rpath=DIR -o run
//   g++ run_bundle.cpp -I DIR -L DIR -lhost -Wl,-rpath=DIR -o run
//   ./run DIR/weights.safetensors INPUT OUTPUT OUTPUT_BYTES
//
// It is for a program with one input and one output, whose files hold their raw elements.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "abi.h"
#include "weights.h"

static void check(bool passed, const char* message) {
  if (passed) return;
  std::fprintf(stderr, "%s\n", message);
  std::exit(1);
}

// Memory that the program can reach, aligned to 256 bytes. It lasts until the process ends.
static void* allocate(size_t bytes) {
  void* memory = nullptr;
#ifdef __CUDACC__
  cudaMallocManaged(&memory, bytes + 256);
#else
  memory = std::aligned_alloc(256, bytes / 256 * 256 + 256);
#endif
  check(memory, "Out of memory.");
  return memory;
}

static std::string read(const char* path) {
  std::ifstream file(path, std::ios::binary);
  check(file.good(), "A file cannot be read.");
  return {std::istreambuf_iterator<char>(file), {}};
}

static void* copy(const char* data, size_t bytes) {
  return std::memcpy(allocate(bytes), data, bytes);
}

// Two facts of the program's description. A JSON library would give all its tensors' shapes too.
static size_t prepared_bytes(const std::string& description) {
  return std::stoull(description.substr(description.find(':', description.rfind("\"prepared_bytes\"")) + 1));
}

static int count_steps(const std::string& description) {
  const size_t end = description.find("]]", description.rfind("\"segments\""));
  return std::stoi(description.substr(description.rfind(',', end) + 1));
}

int main(int argc, char** argv) {
  check(argc == 5, "Usage: run WEIGHTS INPUT OUTPUT OUTPUT_BYTES");
  const std::string stored = read(argv[1]), input = read(argv[2]);
  const size_t output_bytes = std::stoull(argv[4]);

  std::vector<void*> weights;
  for (const stitch_weight* weight = stitch_weights; weight->name; ++weight) {
    check(weight->offset + weight->bytes <= stored.size(), "The weights are cut short.");
    weights.push_back(copy(stored.data() + weight->offset, weight->bytes));
  }

  stitch_context* context = stitch_create(0, STITCH_TF32_CONV, nullptr);  // as PyTorch's default
  const auto succeed = [&](bool failed) { check(!failed, stitch_last_error(context)); };
  const char* text = stitch_describe(context, nullptr);
  succeed(!text);
  const std::string description = text;
  size_t workspace_bytes = 0;
  succeed(stitch_workspace_size(context, nullptr, &workspace_bytes));
  succeed(stitch_prepare(context, weights.data(), allocate(prepared_bytes(description)), nullptr));

  void* arguments[] = {copy(input.data(), input.size()), allocate(output_bytes)};
  void* workspace = allocate(workspace_bytes);
  succeed(stitch_run(context, nullptr, arguments, workspace, 0, count_steps(description), nullptr));
#ifdef __CUDACC__
  check(cudaDeviceSynchronize() == cudaSuccess, "The program failed on the GPU.");
#endif

  std::ofstream output(argv[3], std::ios::binary);
  check(output.write(static_cast<char*>(arguments[1]), output_bytes).flush().good(),
        "The output cannot be written.");
  stitch_destroy(context);
}
