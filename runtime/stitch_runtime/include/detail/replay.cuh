// Runs a range of steps as CUDA graphs: as one, wherever the caller's addresses allow.
//
// A graph holds addresses, so one is kept for each of the last few sets of them. Results are written
// where the caller asks, and so one that it kept is never overwritten. An argument whose address keeps
// changing is left out: a small input is staged at a fixed place, and the steps that use any other
// are launched directly, between graphs.
#pragma once

#include <list>
#include <map>

#include "graph.cuh"
#include "memory.cuh"
#include "staging.cuh"

namespace stitch {

class Replay {
 public:
  using Addresses = std::vector<void*>;
  // Launches steps [first, last) on these arguments.
  using Steps = std::function<void(int first, int last, void* const* arguments, void* workspace, cudaStream_t)>;

  Replay(const Definition& program, const MemoryPlan& memory, int first, int last, Steps steps)
      : first_(first), last_(last), steps_(std::move(steps)), memory_(memory), arguments_(program.argument_slots + 1) {
    for (int s = first; s < last; ++s) {
      arguments_.back().steps.push_back(s);
      for (const TensorId id : program.steps[s].tensors) {
        if (id.index < 0 || !is_argument(program.tensors[id.index].role)) continue;
        const TensorInfo& whole = program.tensors[program.tensors[id.index].base];
        Argument& argument = arguments_[whole.slot];
        argument.bytes = whole.view.span() * whole.view.type.bytes;
        argument.is_input = whole.role == Role::input;
        argument.steps.push_back(s);
      }
    }
  }

  // The first visit with a set of addresses launches directly, which also loads kernels and builds
  // library plans. The second records.
  void run(void* const* given, void* workspace, cudaStream_t stream) {
    addresses_.assign(given, given + arguments_.size() - 1);
    addresses_.push_back(workspace);
    note_resting();
    const auto found = std::find_if(recordings_.begin(), recordings_.end(), [&](auto& each) { return holds(each); });
    if (found == recordings_.end()) {
      note_new();
      return steps_(first_, last_, given, workspace, stream);
    }
    recordings_.splice(recordings_.begin(), recordings_, found);

    Staging staging;
    for (const auto& [slot, offset] : staged_) {
      char* const place = static_cast<char*>(workspace) + offset;
      staging.copies[staging.count++] = {static_cast<char*>(given[slot]), place, int(arguments_[slot].bytes)};
      addresses_[slot] = place;
    }
    if (found->pieces.empty()) found->pieces = record();
    if (staging.count) stage(staging, stream);
    for (const Piece& piece : found->pieces) {
      if (piece.graph) piece.graph(stream);
      else steps_(piece.first, piece.last, addresses_.data(), workspace, stream);
    }
  }

 private:
  static constexpr size_t max_recordings = 8;
  // An argument moves if it has this many new addresses, with at most `calm_calls` between any two.
  // It has stopped once it keeps an address for twice as long.
  static constexpr int max_changes = 5, calm_calls = 32;
  // Below these, the launches that a graph or staging replaces cost no more than it does.
  static constexpr int min_graph_steps = 3, min_staged_steps = 8;

  struct Argument {
    std::vector<int> steps;  // that use it
    size_t bytes = 0;
    bool is_input = false, moves = false;
    int changes = 0;
    void* last = nullptr;  // its address, since the call `since`
    int64_t since = 0;
  };

  struct Piece {
    int first, last;
    Launches graph;  // or none, for steps that are launched directly
  };

  struct Recording {
    Addresses addresses;
    std::vector<Piece> pieces;
  };

  bool differs(const Recording& recording, size_t slot) const {
    const Argument& argument = arguments_[slot];
    return recording.addresses[slot] != addresses_[slot] && !argument.moves && !argument.steps.empty();
  }

  bool holds(const Recording& recording) const {
    for (size_t slot = 0; slot < arguments_.size(); ++slot)
      if (differs(recording, slot)) return false;
    return true;
  }

  void note_resting() {
    ++calls_;
    for (size_t slot = 0; slot < arguments_.size(); ++slot) {
      Argument& argument = arguments_[slot];
      if (argument.last != addresses_[slot]) argument.last = addresses_[slot], argument.since = calls_;
      if (argument.moves && calls_ - argument.since > 2 * calm_calls) set_moves(argument, false);
    }
  }

  void note_new() {
    for (size_t slot = 0; slot < arguments_.size() && !recordings_.empty(); ++slot) {
      if (calls_ - last_new_ > calm_calls) arguments_[slot].changes = 0;
      arguments_[slot].changes += differs(recordings_.front(), slot);
    }
    for (Argument& argument : arguments_)
      if (argument.changes == max_changes) set_moves(argument, true);
    last_new_ = calls_;
    if (recordings_.size() == max_recordings) recordings_.pop_back();
    recordings_.push_front({addresses_, {}});
  }

  void set_moves(Argument& argument, bool moves) {
    argument.moves = moves;
    argument.changes = 0;
    recordings_.clear();
    choose_staged();
  }

  // The smallest first. One that only the first step reads is as well served by launching that.
  void choose_staged() {
    std::multimap<size_t, int> by_size;
    bool is_worthwhile = false;
    for (int slot = 0; slot < int(arguments_.size()); ++slot)
      if (arguments_[slot].moves && arguments_[slot].is_input) by_size.emplace(arguments_[slot].bytes, slot);
    staged_.clear();
    size_t offset = memory_.staging_offset;
    for (const auto& [bytes, slot] : by_size) {
      if (offset + bytes > memory_.workspace_bytes || staged_.size() == Staging::max_inputs) break;
      staged_.emplace_back(slot, offset);
      offset += padded_bytes(bytes);
      is_worthwhile |= arguments_[slot].steps.back() > first_;
    }
    if (!is_worthwhile || last_ - first_ < min_staged_steps || arguments_.back().moves) staged_.clear();
  }

  std::vector<Piece> record() const {
    std::vector<Piece> pieces;
    std::vector<bool> is_direct(last_);
    for (int slot = 0; slot < int(arguments_.size()); ++slot) {
      const auto is_own = [slot](const auto& staged) { return staged.first == slot; };
      if (!arguments_[slot].moves || std::any_of(staged_.begin(), staged_.end(), is_own)) continue;
      for (const int s : arguments_[slot].steps) is_direct[s] = true;
    }
    for (int first = first_, last; first < last_; first = last) {
      for (last = first + 1; last < last_ && is_direct[last] == is_direct[first];) ++last;
      pieces.push_back({first, last, nullptr});
      if (is_direct[first] || last - first < min_graph_steps) continue;
      try {
        pieces.back().graph = record_graph([steps = steps_, first, last, fixed = addresses_](cudaStream_t on) {
          steps(first, last, fixed.data(), fixed.back(), on);
        });
      } catch (const Error&) {
        // A launcher may do what no graph can hold, such as wait. A real fault shows when it runs.
      }
    }
    return pieces;
  }

  int first_, last_;
  Steps steps_;
  MemoryPlan memory_;
  std::vector<Argument> arguments_;             // by slot, and then the workspace
  std::vector<std::pair<int, size_t>> staged_;  // slots, and their offsets in the workspace
  std::list<Recording> recordings_;             // the most recently used first
  Addresses addresses_;                         // of this call
  int64_t calls_ = 0, last_new_ = 0;
};

}  // namespace stitch
