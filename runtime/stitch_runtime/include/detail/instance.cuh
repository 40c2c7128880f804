// The program at one set of sizes: its memory plan, library plans and CUDA graphs.
#pragma once

#include <tuple>

#include "../abi.h"
#include "memory.cuh"
#include "session.cuh"
#ifndef STITCH_HOST
#include "graph.cuh"
#endif

namespace stitch {

// The caller's memory.
struct Buffers {
  void* const* arguments = nullptr;
  void* const* weights = nullptr;
  void* prepared = nullptr;
  void* workspace = nullptr;
};

class Instance {
 public:
  explicit Instance(const int64_t* sizes) {
    Program stating(program, sizes);
    define(stating);
    memory = plan_memory(program);
    for (const Step& step : program.preparations)
      if (uses(step, Role::input) || uses(step, Role::output) || uses(step, Role::temp))
        throw Error("prepare step " + step.id + " may use only weights and prepared tensors");
    for (const Step& step : program.steps)
      replayable_.push_back(!step.external && !uses(step, Role::input) && !uses(step, Role::output));
    for (const TensorInfo& tensor : program.tensors)
      constant_.push_back(tensor.role == Role::weight || tensor.role == Role::prepared);
    for (const Step& step : program.steps)
      for (size_t i = 0; i < step.tensors.size(); ++i)
        if (step.written[i] && step.tensors[i].index >= 0) constant_[program.tensors[step.tensors[i].index].base] = false;
  }

  void prepare(Session& session, const Buffers& buffers, cudaStream_t stream) {
    opening_ = nullptr;
    for (Step& step : program.preparations) launch(step, session, buffers, stream);
  }

  // Steps that touch the caller's tensors are launched directly, and each stretch between them is
  // one graph. So a graph holds no address that changes between calls, nothing is copied in or
  // out, and a result that the caller kept is never overwritten.
  void run(Session& session, const Buffers& buffers, int first, int last, cudaStream_t stream) {
    if (first < 0 || first > last || last > int(program.steps.size()))
      throw Error("the range of steps is outside the program");
    opening_ = program.steps.data() + first;
#ifndef STITCH_HOST
    if (is_capturing(stream)) {
      pinned = true;
    } else if (!(session.flags & STITCH_NO_GRAPHS)) {
      for (int end; first < last; first = end) {
        end = first + 1;
        while (end < last && replayable_[first] && replayable_[end]) ++end;
        if (end - first > 1) replay(session, buffers, first, end, stream);
        else launch(program.steps[first], session, buffers, stream);
      }
    }
#endif
    for (; first < last; ++first) launch(program.steps[first], session, buffers, stream);
  }

  void tune(Session& session) {
    forget_graphs();
    for (Step& step : program.steps) {
      if (!step.library) continue;
      step.library->tune(session, views(step, nullptr).data());
      if (step.run && pinned) retired_.push_back(step.run);
      step.run = nullptr;
    }
  }

  void forget_graphs() { graphs_.clear(); }

  Definition program;
  MemoryPlan memory;
  bool pinned = false;  // a graph of the caller's refers to these plans, so they must stay

 private:
  bool uses(const Step& step, Role role) const {
    for (const TensorId id : step.tensors)
      if (id.index >= 0 && program.tensors[id.index].role == role) return true;
    return false;
  }

  std::vector<View> views(const Step& step, const Buffers* buffers) const {
    std::vector<View> result(step.tensors.size());
    for (size_t i = 0; i < result.size(); ++i) {
      if (step.tensors[i].index < 0) continue;
      const TensorInfo& tensor = program.tensors[step.tensors[i].index];
      result[i] = tensor.view;
      if (!buffers) continue;
      result[i].settled = constant_[tensor.base] && opening_ && opening_ != &step;
      void* start = tensor.role == Role::temp       ? buffers->workspace
                    : tensor.role == Role::prepared ? buffers->prepared
                    : tensor.role == Role::weight   ? buffers->weights[tensor.slot]
                                                    : buffers->arguments[tensor.slot];
      result[i].data = static_cast<char*>(start) + tensor.offset;
    }
    return result;
  }

  void launch(Step& step, Session& session, const Buffers& buffers, cudaStream_t stream) {
    try {
      if (step.external) throw Error("the caller must run this step");
      const std::vector<View> operands = views(step, &buffers);
      if (!step.run) step.run = step.library->plan(session, operands.data());
      void* scratch = step.library ? static_cast<char*>(buffers.workspace) + step.scratch : nullptr;
      step.run({stream, &program, scratch}, operands.data());
      check(cudaGetLastError(), "launch");
    } catch (const Error& error) {
      throw Error("step " + step.id + ": " + error.what());
    }
  }

#ifndef STITCH_HOST
  // The first visit launches directly, which loads kernels and builds plans. The second records.
  void replay(Session& session, const Buffers& buffers, int first, int last, cudaStream_t stream) {
    const auto launches = [&](cudaStream_t on) {
      for (int s = first; s < last; ++s) launch(program.steps[s], session, buffers, on);
    };
    if (graphs_.size() > max_workspaces * program.steps.size()) forget_graphs();
    const auto [entry, unseen] = graphs_.try_emplace({buffers.workspace, first, last});
    if (unseen) return launches(stream);
    if (!entry->second) entry->second = record_graph(launches);
    STITCH_CHECK(cudaGraphLaunch(static_cast<cudaGraphExec_t>(entry->second.get()), stream));
  }
#endif

  static constexpr size_t max_workspaces = 8;
  std::vector<bool> replayable_;
  std::vector<bool> constant_;     // for each tensor: it is a weight, or prepared, and no step writes it
  const Step* opening_ = nullptr;  // of this run. The kernel before it is the caller's, and may write weights.
  std::vector<Runner> retired_;
  std::map<std::tuple<void*, int, int>, std::shared_ptr<void>> graphs_;
};

}  // namespace stitch
