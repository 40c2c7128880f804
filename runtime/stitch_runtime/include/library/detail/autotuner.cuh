// Picks a library algorithm: by timing when asked to tune, else from the record or by heuristics.
// Part of library.cuh.
//
// Autotuning drops any algorithm whose sampled results are too far from a float64 sum or lose a NaN,
// and keeps the fastest. A forward call never tunes: for a problem that has no record it takes the
// library's first suggestion, and leaves the activation to the epilogue kernel.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "../../detail/graph.cuh"

namespace stitch {

template <class Problem>
std::string full_key(const Problem& problem) {
  const Operands& o = problem.operands;
  std::string key = problem.key() + (problem.tf32 ? " tf32" : "");
  for (const View* view : {&o.a, &o.b, &o.bias, &o.residual, &o.out}) {
    key += std::string(" ") + view->type.name + '@' + std::to_string(view->alignment);
    for (int d = 0; d < view->rank; ++d)
      key += ',' + std::to_string(view->size(d)) + ':' + std::to_string(view->stride(d));
  }
  return key + ' ' + std::to_string(problem.activation.low) + ' ' +
         std::to_string(problem.activation.high) + ' ' + std::to_string(o.scratch_bytes() >> 20);
}

// Never times anything. A choice is recorded as "family/rank".
inline Algorithm choose(Session& session, const std::string& key, const std::vector<Family>& all) {
  const auto recorded = session.choices.find(key);
  for (const Family& family : all) {
    if (recorded == session.choices.end() || recorded->second.rfind(family.name + '/', 0)) continue;
    bool more = false;
    const int rank = std::atoi(recorded->second.c_str() + family.name.size() + 1);
    if (Algorithm algorithm = family.build(maximum(rank, 0), more)) return algorithm;
  }
  for (const Family& family : all) {
    bool more = !family.needs_check;
    for (int rank = 0; more; ++rank)
      if (Algorithm algorithm = family.build(rank, more)) return algorithm;
  }
  throw Error("the library has no algorithm for " + key);
}

__host__ __device__ inline uint64_t scramble(uint64_t x) {
  for (int round = 0; round < 3; ++round) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15ull + 1;
  return x >> 16;
}

// Uniform in [-scale, scale], with a NaN at `nan_at`.
template <class T>
__global__ void random_kernel(T* out, int64_t count, uint64_t seed, float scale, int64_t nan_at) {
  const int64_t i = thread_index();
  if (i >= count) return;
  const float unit = float(scramble(i + (seed << 48)) % (1 << 24)) / (1 << 23) - 1;
  out[i] = T(i == nan_at ? NAN : unit * scale);
}

struct Sample { float got, want; };

// Half the samples are the output's first and last elements, and half lie anywhere.
template <class T, class Result, class Problem>
__global__ void sample_kernel(Problem problem, Sample* samples, int count) {
  const int i = int(thread_index());
  if (i >= count) return;
  const int64_t total = problem.operands.out.numel(), near = i / 4 % total;
  const int64_t offset = i % 4 == 0 ? near : i % 4 == 1 ? total - 1 - near : scramble(i) % total;
  samples[i] = {float(((const Result*)problem.operands.out.data)[offset]),
                expected<T, Result>(problem, offset)};
}

// One problem on random tensors of its own, to check and time algorithms with.
template <class Problem>
class Bench {
 public:
  explicit Bench(const Problem& problem) : problem_(problem) {
    Operands& o = problem_.operands;
    // Sums stay near 4, so that a clamp cuts some results and passes others.
    const float scale = 12 / std::sqrt(float(maximum(problem.k(), 1)));
    uint64_t seed = 0;
    for (View* view : {&o.a, &o.b, &o.bias, &o.residual, &o.out}) {
      if (!view->present()) continue;
      view->data = allocate(view->span() * view->type.bytes);
      with_float_type(view->type, [&](auto element) {
        random_kernel<<<blocks_for(view->span()), block_size, 0, stream_.get()>>>(
            (decltype(element)*)view->data, view->span(), ++seed, view == &o.b ? scale : 1,
            view == &o.a ? 0 : -1);
      });
    }
    scratch_ = allocate(o.scratch_bytes());
    flush_ = allocate(flush_bytes);
    samples_ = (Sample*)allocate(sample_count * sizeof(Sample));
  }

  // Once, over what the last algorithm left. This also loads the kernels, which a graph cannot.
  void run(const Algorithm& algorithm) {
    const Operands& o = problem_.operands;
    STITCH_CHECK(cudaMemsetAsync(o.out.data, 0x7f, o.out.span() * o.out.type.bytes, stream_.get()));
    algorithm({stream_.get(), nullptr, scratch_}, o);
  }

  // The last result's relative L2 error on the samples. Infinite if a NaN was lost or made up.
  double error() {
    const Operands& o = problem_.operands;
    with_types(o, [&](auto element, auto result) {
      sample_kernel<decltype(element), decltype(result)>
          <<<blocks_for(sample_count, 32), 32, 0, stream_.get()>>>(problem_, samples_, sample_count);
    });
    std::vector<Sample> samples(sample_count);
    STITCH_CHECK(cudaMemcpyAsync(samples.data(), samples_, sample_count * sizeof(Sample),
                                 cudaMemcpyDeviceToHost, stream_.get()));
    STITCH_CHECK(cudaStreamSynchronize(stream_.get()));
    double distance = 0, norm = 1e-30;
    for (const auto [got, want] : samples) {
      if (std::isnan(got) != std::isnan(want)) return INFINITY;
      if (std::isnan(want)) continue;
      distance += double(got - want) * (got - want);
      norm += double(want) * want;
    }
    return std::sqrt(distance / norm);
  }

  // Median milliseconds as a graph, with the weights cold and the input as warm as it fits. It gives
  // up on an algorithm that is far slower than `best`.
  float time(const Algorithm& algorithm, float best) {
    const Operands& o = problem_.operands;
    const auto graph = record_graph([&](cudaStream_t on) { algorithm({on, nullptr, scratch_}, o); });
    const auto start = make_event(), stop = make_event();
    const size_t warm = minimum(size_t(o.a.span()) * o.a.type.bytes, flush_bytes / 8);
    std::vector<float> times;
    for (float spent = 0; times.size() < (spent < 3 ? 9 : 3); spent += times.back()) {
      if (times.size() == 2 && minimum(times[0], times[1]) > 1.25f * best) break;
      STITCH_CHECK(cudaMemsetAsync(flush_, 0, flush_bytes, stream_.get()));
      STITCH_CHECK(cudaMemcpyAsync(flush_, o.a.data, warm, cudaMemcpyDeviceToDevice, stream_.get()));
      STITCH_CHECK(cudaEventRecord(start.get(), stream_.get()));
      graph(stream_.get());
      STITCH_CHECK(cudaEventRecord(stop.get(), stream_.get()));
      STITCH_CHECK(cudaEventSynchronize(stop.get()));
      STITCH_CHECK(cudaEventElapsedTime(&times.emplace_back(), start.get(), stop.get()));
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  // Twice what rounding to the narrowest allowed type costs, and float32's share of 1e-4.
  double allowed() const {
    const DType type = problem_.operands.out.type;
    return type == dtype_of<bfloat16>()                   ? 4.7e-3
           : type == dtype_of<float16>() || problem_.tf32 ? 5.9e-4
                                                          : 3e-5;
  }

 private:
  static Owned<cudaEvent_t> make_event() {
    cudaEvent_t event;
    STITCH_CHECK(cudaEventCreate(&event));
    return own(event, cudaEventDestroy);
  }

  void* allocate(size_t bytes) {
    void* memory;
    STITCH_CHECK(cudaMalloc(&memory, maximum(bytes, size_t(1))));
    memory_.push_back(own(memory, cudaFree));
    return memory;
  }

  static constexpr size_t flush_bytes = size_t(128) << 20;
  static constexpr int sample_count = 2048;
  Problem problem_;
  Owned<cudaStream_t> stream_ = make_stream();
  std::vector<std::shared_ptr<void>> memory_;
  void *scratch_, *flush_;
  Sample* samples_;
};

// The fastest algorithm that is accurate enough, or "" to leave it to heuristics.
template <class Problem>
std::string fastest(const Problem& problem, const std::vector<Family>& families) {
  constexpr int per_family = 8;
  const bool verbose = std::getenv("STITCH_TUNE_LOG");
  if (verbose) std::fprintf(stderr, "%s\n", full_key(problem).c_str());
  Bench<Problem> bench(problem);
  std::string best;
  float best_ms = INFINITY;
  for (const Family& family : families) {
    bool more = true;
    for (int rank = 0, tried = 0; more && tried < per_family; ++rank) {
      const std::string name = family.name + '/' + std::to_string(rank);
      try {
        const auto began = std::chrono::steady_clock::now();
        const Algorithm algorithm = family.build(rank, more);
        if (!algorithm) continue;
        ++tried;
        const std::chrono::duration<double> planning = std::chrono::steady_clock::now() - began;
        bench.run(algorithm);
        const float ms = bench.time(algorithm, best_ms);
        const double error = ms < best_ms || verbose ? bench.error() : 0;
        if (verbose)
          std::fprintf(stderr, "  %-22s %9.1f us  error %.1e  planned in %.3f s\n", name.c_str(),
                       ms * 1e3, error, planning.count());
        if (error <= bench.allowed() && ms < best_ms) best = name, best_ms = ms;
      } catch (const Error& failure) {
        if (verbose) std::fprintf(stderr, "  %-22s %s\n", name.c_str(), failure.what());
        cudaGetLastError();
        STITCH_CHECK(cudaDeviceSynchronize());  // a refusal is survivable, a fault is not
      }
    }
  }
  return best;
}

}  // namespace stitch
