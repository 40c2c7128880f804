// A library step: the algorithms that could run it, and which one does.
//
// Only conv.cu, matmul.cu and recurrent.cu include this. With the libraries' headers they take about
// 11 s to compile, so they are built once and cached, and a program sees only their light .cuh files.
//
// A Problem has:
//   Operands operands; Activation activation; bool tf32;
//   std::string key()                what tells it from other problems, besides its tensors
//   int64_t k()                      the length of each dot product
//   template <class T> double element(int64_t offset)
//                                    the plain definition of one result, before the epilogue
//   std::vector<Family> families(Session&)        on the GPU only
#pragma once

#include <cstring>

#include "../../abi.h"
#include "epilogue.cuh"
#include "../../detail/session.cuh"

#ifdef STITCH_HOST
#include <stitch_mma.h>
#endif

namespace stitch {

using Algorithm = std::function<void(const Launch&, const Operands&)>;

// A library's suggestions for one way to split the work, best guess first.
struct Family {
  std::string name;
  // Fused activations may turn NaN into 0, so only the autotuner, which checks, may pick one.
  bool needs_check;
  // Suggestion `rank`, or nothing if it cannot be used. Sets `more` if later ones exist.
  std::function<Algorithm(int rank, bool& more)> build;
};

template <class T>
__host__ __device__ double dot(const T* a, int64_t a_step, const T* b, int64_t b_step, int64_t n) {
  double sum = 0;
  int64_t i = 0;
#ifdef STITCH_HOST
  // The CPU build spends its time here.
  for (constexpr int lanes = 16; a_step == 1 && b_step == 1 && i + lanes <= n;) {
    stitch_host::Four partial[lanes / 4] = {};
    for (const int64_t end = minimum(n, i + 1024); i + lanes <= end; i += lanes) {
#pragma GCC unroll 4
      for (int k = 0; k < lanes / 4; ++k) partial[k] += stitch_host::quarter(a + i, k) * stitch_host::quarter(b + i, k);
    }
    const stitch_host::Four four = (partial[0] + partial[1]) + (partial[2] + partial[3]);
    sum += (double(four[0]) + four[1]) + (double(four[2]) + four[3]);
  }
#endif
  for (; i < n; ++i) sum += double(float(a[i * a_step])) * float(b[i * b_step]);
  return sum;
}

// What the output must hold at `offset`: the autotuner's reference, and the CPU build's whole body.
template <class T, class Result, class Problem>
__host__ __device__ float expected(const Problem& problem, int64_t offset) {
  const Operands& o = problem.operands;
  double value = problem.template element<T>(offset);
  if (o.bias.data) value += float(((const Result*)o.bias.data)[offset % o.bias.numel()]);
  if (o.residual.data) value += float(((const Result*)o.residual.data)[offset]);
  return clamp(float(value), problem.activation.low, problem.activation.high);
}

// Calls `body` with values of the operands' type and of the output's, which is that or float.
template <class Body>
void with_types(const Operands& operands, Body body) {
  with_float_type(operands.a.type, [&](auto element) {
    if (operands.out.type == dtype_of<float>()) body(element, float());
    else body(element, element);
  });
}

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(message);
}

inline void check_epilogue(const Operands& o, int64_t channels) {
  require(o.a.type == o.b.type, "the operands' types differ");
  require(o.out.type == o.a.type || o.out.type == dtype_of<float>(),
          "the output must be float or of the operands' type");
  require(!o.bias.present() || (o.bias.type == o.out.type && o.bias.numel() == channels &&
                                o.bias.span() == channels),
          "the bias must hold one value of the output's type per channel");
  if (!o.residual.present()) return;
  bool alike = o.residual.type == o.out.type && o.residual.rank == o.out.rank;
  for (int d = 0; alike && d < o.out.rank; ++d)
    alike = o.residual.size(d) == o.out.size(d) &&
            (o.out.size(d) == 1 || o.residual.stride(d) == o.out.stride(d));
  require(alike, "the residual must have the output's type and layout");
}

}  // namespace stitch

#ifndef STITCH_HOST
#include "autotuner.cuh"
#endif

namespace stitch {

// `state(op, session, operands, activation)` checks the operands and states the Problem.
template <class Op>
class Call : public LibraryCall {
 public:
  Call(Op op, Activation activation) : op_(op), activation_(activation) {}

  Runner plan(Session& session, const View* views) const override {
    const auto problem = state(op_, session, Operands::of(views), activation_);
    if (problem.operands.out.numel() == 0) return [](const Launch&, const View*) {};
#ifdef STITCH_HOST
    return [problem](const Launch&, const View* views) {
      auto now = problem;
      now.operands = Operands::of(views);
      with_types(now.operands, [&](auto element, auto result) {
        using Result = decltype(result);
        const int64_t count = now.operands.out.numel();
        for (int64_t i = 0; i < count; ++i)
          ((Result*)now.operands.out.data)[i] = Result(expected<decltype(element), Result>(now, i));
      });
    };
#else
    const Algorithm algorithm = choose(session, full_key(problem), problem.families(session));
    return [algorithm](const Launch& at, const View* views) { algorithm(at, Operands::of(views)); };
#endif
  }

  void tune(Session& session, const View* views) const override {
#ifndef STITCH_HOST
    const auto problem = state(op_, session, Operands::of(views), activation_);
    const std::string key = full_key(problem);
    if (problem.operands.out.numel() > 0 && !session.choices.count(key))
      session.choices[key] = fastest(problem, problem.families(session));
#endif
  }

  bool is_same_as(const LibraryCall& call) const override {
    const auto* other = dynamic_cast<const Call*>(&call);
    return other && !std::memcmp(&op_, &other->op_, sizeof op_) &&
           !std::memcmp(&activation_, &other->activation_, sizeof activation_);
  }

 private:
  Op op_;
  Activation activation_;
};

}  // namespace stitch
