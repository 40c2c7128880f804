// Records launches into a CUDA graph. On the host, a graph is the launches themselves.
#pragma once

#include "definition.cuh"

namespace stitch {

using Launches = std::function<void(cudaStream_t)>;

#ifdef STITCH_HOST

inline Launches record_graph(const Launches& launches) { return launches; }
inline bool is_capturing(cudaStream_t) { return false; }

#else

inline Owned<cudaStream_t> make_stream() {
  cudaStream_t stream;
  STITCH_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return own(stream, cudaStreamDestroy);
}

// Runs nothing. It records on a stream of its own, since the default stream cannot be captured.
// A programmatic dependent launch becomes an edge of the same kind.
inline Launches record_graph(const Launches& launches) {
  const auto stream = make_stream();
  cudaGraph_t graph = nullptr;
  STITCH_CHECK(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal));
  try {
    launches(stream.get());
  } catch (...) {
    if (cudaStreamEndCapture(stream.get(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  STITCH_CHECK(cudaStreamEndCapture(stream.get(), &graph));
  const auto owner = own(graph, cudaGraphDestroy);
  cudaGraphExec_t executable;
  STITCH_CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  return [held = own(executable, cudaGraphExecDestroy)](cudaStream_t on) {
    STITCH_CHECK(cudaGraphLaunch(held.get(), on));
  };
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  STITCH_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

#endif

}  // namespace stitch
