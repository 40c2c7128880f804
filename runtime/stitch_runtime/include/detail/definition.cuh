// What a program has stated, as the rest of the support code sees it.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "../program.cuh"

namespace stitch {

using Error = std::runtime_error;

// Owns an opaque CUDA or library handle, which `destroy` releases.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <class Object, class Destroy>
std::shared_ptr<Object> own(Object* handle, Destroy destroy) {
  return {handle, destroy};
}

using Sizes = std::vector<std::pair<std::string, int64_t>>;
using Runner = std::function<void(const Launch&, const View*)>;

// Whether the caller passes it to each call.
inline bool is_argument(Role role) { return role == Role::input || role == Role::output || role == Role::state; }

struct TensorInfo {
  std::string name;
  Role role;
  View view;
  int base;           // the tensor that owns the memory: this one, unless it is a view
  int slot = -1;      // arguments and weights: which of the caller's pointers
  size_t offset = 0;  // bytes from that pointer, or into the workspace or the prepared buffer
};

struct Step {
  std::string id, source;
  std::vector<TensorId> tensors;
  std::vector<Access> accesses;
  Runner run;
  std::shared_ptr<LibraryCall> library;
  bool external = false;
  size_t scratch = 0;  // for a library step: bytes into the workspace
};

// A library step's scratch, for split-K and padded copies. It is a temporary like any other, and gets
// as much as the step's tensors take, from 4 to 32 MB.
inline size_t scratch_beside(size_t bytes) {
  return minimum(maximum((bytes >> 20) + 1, size_t(4)), size_t(32)) << 20;
}

// What a call of Program::layer stands for.
struct LayerScope {
  std::string path;  // such as "model.layers.3"
  int index;
};

struct Definition {
  Sizes sizes;
  std::vector<LayerScope> layers;
  std::vector<TensorInfo> tensors;
  std::vector<Step> preparations, steps;
  int argument_slots = 0, weight_slots = 0;
};

}  // namespace stitch
