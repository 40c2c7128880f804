// Implements abi.h around the program's own stitch::define.
#include <list>

#include "abi.h"
#include "arch/driver.cuh"
#include "detail/describe.cuh"
#include "detail/instance.cuh"

struct stitch_context {
  static constexpr size_t max_instances = 32;

  // The instance for these sizes. The least recently used one makes room for it.
  stitch::Instance& at(const int64_t* sizes) {
    if (!example) example = std::make_unique<stitch::Instance>(session, nullptr);
    const auto fits = [sizes](const stitch::Instance& instance) {
      const stitch::Sizes& known = instance.program.sizes;
      for (size_t i = 0; i < known.size(); ++i)
        if (known[i].second != sizes[i]) return false;
      return true;
    };
    if (!sizes || fits(*example)) return *example;
    for (auto it = others.begin(); it != others.end(); ++it) {
      if (!fits(*it)) continue;
      others.splice(others.begin(), others, it);
      return others.front();
    }
    for (auto it = others.end(); others.size() >= max_instances && it != others.begin();)
      if (!(--it)->pinned) it = others.erase(it);
    const stitch::Instance& last = others.empty() ? *example : others.front();
    others.emplace_front(session, sizes).inherit(last);
    return others.front();
  }

  // No exception may cross the C interface.
  template <class Body>
  int guarded(Body body) {
    try {
      body();
      return 0;
    } catch (const std::exception& failure) {
      error = failure.what();
      return 1;
    }
  }

  template <class Body>
  int on_device(Body body) {
    return guarded([&] {
      const stitch::DeviceGuard guard(device, cuda_context);
      body();
    });
  }

  int device = 0;
  CUcontext cuda_context = nullptr;
  stitch::Session session;
  std::unique_ptr<stitch::Instance> example;
  std::list<stitch::Instance> others;
  bool is_prepared = false;
  std::string error, reply;
};

extern "C" {

int stitch_abi_version(void) { return STITCH_ABI_VERSION; }

stitch_context* stitch_create(int device, unsigned flags, const char* choices) {
  auto* context = new stitch_context;
  context->device = device;
  context->session.flags = flags;
  const std::string lines = choices ? choices : "";  // "problem=algorithm\n" each
  for (size_t start = 0, end; (end = lines.find('\n', start)) != lines.npos; start = end + 1) {
    const size_t split = lines.find('=', start);
    if (split < end)
      context->session.choices[lines.substr(start, split - start)] =
          lines.substr(split + 1, end - split - 1);
  }
  return context;
}

void stitch_destroy(stitch_context* context) { delete context; }

const char* stitch_last_error(stitch_context* context) { return context->error.c_str(); }

const char* stitch_describe(stitch_context* context, const int64_t* sizes) {
  const int status = context->guarded([&] { context->reply = describe(context->at(sizes)); });
  return status ? nullptr : context->reply.c_str();
}

int stitch_workspace_size(stitch_context* context, const int64_t* sizes, size_t* bytes) {
  return context->guarded([&] { *bytes = context->at(sizes).memory.workspace_bytes; });
}

int stitch_argument_shapes(stitch_context* context, const int64_t* sizes, int64_t* shapes, size_t count) {
  return context->guarded([&] {
    const std::vector<stitch::TensorInfo>& tensors = context->at(sizes).program.tensors;
    std::vector<int64_t> found;
    for (int t = 0; t < int(tensors.size()); ++t) {
      const stitch::View& view = tensors[t].view;
      if (tensors[t].base != t || !is_argument(tensors[t].role)) continue;
      found.insert(found.end(), view.sizes, view.sizes + view.rank);
      found.insert(found.end(), view.strides, view.strides + view.rank);
    }
    if (found.size() != count) throw stitch::Error("the count is not twice the sum of the arguments' ranks");
    std::copy(found.begin(), found.end(), shapes);
  });
}

int stitch_prepare(stitch_context* context, void* const* weights, void* prepared, void* stream) {
  return context->on_device([&] {
    stitch::Instance& example = context->at(nullptr);
    const std::vector<void*> given(weights, weights + example.program.weight_slots);
    if (given != context->session.weights || prepared != context->session.prepared) {
      example.forget_graphs();
      for (stitch::Instance& other : context->others) other.forget_graphs();
    }
    context->session.weights = given;
    context->session.prepared = prepared;
    context->is_prepared = false;
    example.prepare(cudaStream_t(stream));
    context->is_prepared = true;
  });
}

int stitch_run(stitch_context* context, const int64_t* sizes, void* const* arguments,
               void* workspace, int first, int last, void* stream) {
  return context->on_device([&] {
    if (!context->is_prepared) throw stitch::Error("stitch_prepare must come before stitch_run");
    stitch::Instance& instance = context->at(sizes);
    const int end = last == STITCH_ALL_STEPS ? int(instance.program.steps.size()) : last;
    instance.run(first, end, arguments, workspace, cudaStream_t(stream));
  });
}

const char* stitch_tune(stitch_context* context, const int64_t* sizes) {
  const int status = context->on_device([&] {
    context->at(sizes).tune();
    context->reply.clear();
    for (const auto& [problem, algorithm] : context->session.choices)
      context->reply += problem + '=' + algorithm + '\n';
  });
  return status ? nullptr : context->reply.c_str();
}

}  // extern "C"
