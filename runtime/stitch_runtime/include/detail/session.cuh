// What library steps keep between calls, and how the rest of the runtime reaches them.
#pragma once

#include <map>

#include "definition.cuh"

namespace stitch {

// What lasts as long as a context, whatever the sizes.
struct Session {
  unsigned flags = 0;
  std::vector<void*> weights;  // as stitch_prepare last had them
  void* prepared = nullptr;
  std::map<std::string, std::string> choices;            // problem -> algorithm
  std::map<std::string, std::shared_ptr<void>> handles;  // library -> its handle
};

// A step that a vendor library runs, by one of several algorithms.
struct LibraryCall {
  virtual ~LibraryCall() = default;
  virtual Runner plan(Session&, const View*) const = 0;
  virtual bool is_same_as(const LibraryCall&) const { return false; }
  virtual void tune(Session&, const View*) const = 0;
};

}  // namespace stitch
