// Places temporaries in one workspace, so that those never alive together share memory.
#pragma once

#include <algorithm>

#include "definition.cuh"

namespace stitch {

struct MemoryPlan {
  size_t workspace_bytes = 0;
  size_t prepared_bytes = 0;
  size_t staging_offset = 0;  // The rest of the workspace is for copies of inputs. See replay.cuh.
};

constexpr size_t max_staged_bytes = 1 << 20;

inline size_t padded_bytes(size_t bytes) { return (bytes + 255) / 256 * 256; }

inline size_t scratch_of(const Step& step, const std::vector<TensorInfo>& tensors) {
#ifdef STITCH_HOST
  return 0;
#else
  size_t bytes = 0;
  for (const TensorId id : step.tensors) bytes += id.index < 0 ? 0 : tensors[id.index].view.bytes();
  return step.library ? scratch_beside(bytes) : 0;
#endif
}

// Sets the offset of every tensor, and of each library step's scratch. Largest first, each goes into
// the lowest gap that is free all its life.
inline MemoryPlan plan_memory(Definition& program) {
  struct Block { int first = -1, last = -1; size_t bytes = 0, offset = 0; };
  auto& tensors = program.tensors;
  std::vector<Block> blocks(tensors.size() + program.steps.size());
  Block* const scratch = blocks.data() + tensors.size();
  std::vector<Block*> waiting, placed;
  MemoryPlan plan;
  size_t input_bytes = 0;

  for (int s = 0; s < int(program.steps.size()); ++s) {
    scratch[s] = {s, s, scratch_of(program.steps[s], tensors)};
    if (scratch[s].bytes) waiting.push_back(&scratch[s]);
    for (const TensorId id : program.steps[s].tensors) {
      if (id.index < 0) continue;
      Block& block = blocks[tensors[id.index].base];
      if (block.first < 0) block.first = s;
      block.last = s;
    }
  }

  for (int t = 0; t < int(tensors.size()); ++t) {
    if (tensors[t].base != t) continue;
    blocks[t].bytes = padded_bytes(tensors[t].view.span() * tensors[t].view.type.bytes);
    if (tensors[t].role == Role::input) input_bytes += blocks[t].bytes;
    if (tensors[t].role == Role::temp && blocks[t].first >= 0) waiting.push_back(&blocks[t]);
    if (tensors[t].role == Role::prepared) {
      blocks[t].offset = plan.prepared_bytes;
      plan.prepared_bytes += blocks[t].bytes;
    }
  }
  std::sort(waiting.begin(), waiting.end(),
            [](Block* a, Block* b) { return a->bytes != b->bytes ? a->bytes > b->bytes : a < b; });

  for (Block* block : waiting) {
    for (const Block* other : placed) {  // in order of offset
      if (other->last < block->first || other->first > block->last) continue;
      if (other->offset >= block->offset + block->bytes) break;
      block->offset = maximum(block->offset, other->offset + other->bytes);
    }
    auto at = placed.begin();
    while (at != placed.end() && (*at)->offset < block->offset) ++at;
    placed.insert(at, block);
    plan.workspace_bytes = maximum(plan.workspace_bytes, block->offset + block->bytes);
  }

  plan.staging_offset = plan.workspace_bytes;
  plan.workspace_bytes += minimum(input_bytes, max_staged_bytes);
  for (TensorInfo& tensor : tensors) tensor.offset += blocks[tensor.base].offset;
  for (size_t s = 0; s < program.steps.size(); ++s) program.steps[s].scratch = scratch[s].offset;
  return plan;
}

}  // namespace stitch
