// The program at one set of sizes: its memory plan, library plans and CUDA graphs.
#pragma once

#include "../abi.h"
#include "replay.cuh"
#include "session.cuh"

namespace stitch {

class Instance {
 public:
  Instance(Session& session, const int64_t* sizes) : session_(session) {
    Program stating(program, sizes);
    define(stating);
    memory = plan_memory(program);
    for (const Step& step : program.preparations)
      for (const TensorId id : step.tensors)
        if (const Role role = program.tensors[id.index].role; is_argument(role) || role == Role::temp)
          throw Error("prepare step " + step.id + " may use only weights and prepared tensors");
    for (const TensorInfo& tensor : program.tensors)
      constant_.push_back(tensor.role == Role::weight || tensor.role == Role::prepared);
    for (const Step& step : program.steps)
      for (size_t i = 0; i < step.tensors.size(); ++i)
        if (step.accesses[i] != Access::read && step.tensors[i].index >= 0)
          constant_[program.tensors[step.tensors[i].index].base] = false;
  }
  Instance(const Instance&) = delete;

  void prepare(cudaStream_t stream) {
    for (Step& step : program.preparations) launch(step, nullptr, nullptr, false, stream);
  }

  // Every step runs exactly once, whether directly or in a graph: steps may update state in place.
  void run(int first, int last, void* const* arguments, void* workspace, cudaStream_t stream) {
    if (first < 0 || first > last || last > int(program.steps.size()))
      throw Error("the range of steps is outside the program");
    // The kernel before the first step is the caller's, and may write weights.
    const auto steps = [this, first](int from, int to, void* const* given, void* memory, cudaStream_t on) {
      for (; from < to; ++from) launch(program.steps[from], given, memory, from > first, on);
    };
    const bool is_captured = is_capturing(stream);
    pinned |= is_captured;
    if (is_captured || last - first < 2 || session_.flags & STITCH_NO_GRAPHS)
      return steps(first, last, arguments, workspace, stream);
    Replay& replay = replays_.try_emplace({first, last}, program, memory, first, last, steps).first->second;
    replay.run(arguments, workspace, stream);
  }

  // Library steps are timed on memory of their own, so no step runs and no state changes.
  void tune() {
    forget_graphs();
    for (Step& step : program.steps) {
      if (!step.library) continue;
      step.library->tune(session_, shapes(step).data());
      if (step.run && pinned) retired_.push_back(step.run);
      step.run = nullptr;
    }
  }

  // Takes over the library plans that the new sizes leave as they are. As a cache grows, that is all.
  void inherit(const Instance& other) {
    for (size_t s = 0; s < minimum(program.steps.size(), other.program.steps.size()); ++s) {
      Step& step = program.steps[s];
      const Step& like = other.program.steps[s];
      const auto is_alike = [&](TensorId a, TensorId b) {
        return a.index < 0 || b.index < 0 ? a.index == b.index
                                          : lie_alike(program.tensors[a.index].view, other.program.tensors[b.index].view);
      };
      if (step.library && like.library && step.library->is_same_as(*like.library) &&
          std::equal(step.tensors.begin(), step.tensors.end(), like.tensors.begin(), like.tensors.end(), is_alike))
        step.run = like.run;
    }
  }

  void forget_graphs() { replays_.clear(); }

  Definition program;
  MemoryPlan memory;
  bool pinned = false;  // a graph of the caller's refers to these plans, so they must stay

 private:
  static bool lie_alike(const View& a, const View& b) {
    return a.type == b.type && a.alignment == b.alignment && std::equal(a.sizes, a.sizes + a.rank, b.sizes, b.sizes + b.rank) &&
           std::equal(a.strides, a.strides + a.rank, b.strides);
  }

  std::vector<View>& shapes(const Step& step) {
    operands_.clear();
    for (const TensorId id : step.tensors)
      operands_.push_back(id.index < 0 ? View() : program.tensors[id.index].view);
    return operands_;
  }

  void launch(Step& step, void* const* arguments, void* workspace, bool are_weights_settled, cudaStream_t stream) {
    try {
      if (step.external) throw Error("the caller must run this step");
      std::vector<View>& operands = shapes(step);
      for (size_t i = 0; i < operands.size(); ++i) {
        if (step.tensors[i].index < 0) continue;
        const TensorInfo& tensor = program.tensors[step.tensors[i].index];
        operands[i].settled = are_weights_settled && constant_[tensor.base];
        void* start = tensor.role == Role::temp       ? workspace
                      : tensor.role == Role::prepared ? session_.prepared
                      : tensor.role == Role::weight   ? session_.weights[tensor.slot]
                                                      : arguments[tensor.slot];
        operands[i].data = static_cast<char*>(start) + tensor.offset;
      }
      if (!step.run) step.run = step.library->plan(session_, operands.data());
      void* scratch = step.library ? static_cast<char*>(workspace) + step.scratch : nullptr;
      step.run({stream, &program, scratch, are_weights_settled}, operands.data());
      check(cudaGetLastError(), "launch");
    } catch (const Error& error) {
      throw Error("step " + step.id + ": " + error.what());
    }
  }

  Session& session_;
  std::vector<bool> constant_;  // for each tensor: it is a weight, or prepared, and no step writes it
  std::vector<View> operands_;
  std::vector<Runner> retired_;
  std::map<std::pair<int, int>, Replay> replays_;  // by range of steps
};

}  // namespace stitch
