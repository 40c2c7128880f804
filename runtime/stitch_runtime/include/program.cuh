// How a .cu file states its forward pass: run-time sizes, tensors, and steps in launch order.
//
// A launcher's parameter types say what it reads and writes. The workspace and the CUDA graphs are
// planned from that at run time, so both stay right after a hand edit, and for any batch size.
#pragma once

#include <initializer_list>
#include <utility>

#include "base.cuh"

namespace stitch {

struct Definition;
struct LibraryCall;

// What a launcher gets besides its tensors.
struct Launch {
  cudaStream_t stream;
  const Definition* definition;
  void* scratch;  // for a library step, and free again after it
  bool are_weights_settled;  // as in In

  int64_t size(const char* name) const;  // a run-time size
};

enum class Role { input, output, state, weight, prepared, temp };
enum class Access { read, write, update };

struct TensorId { int index = -1; };
template <class T> struct Tensor : TensorId {};

// A clamp, which covers ReLU, ReLU6 and hardtanh. The default changes nothing.
struct Activation {
  float low = -INFINITY, high = INFINITY;

  bool present() const { return low != -INFINITY || high != INFINITY; }
  bool is_relu() const { return low == 0 && high == INFINITY; }
};

constexpr Activation ReLU{0, INFINITY}, ReLU6{0, 6};

// What follows a library call: activation(result + bias + residual). Both tensors have the output's
// type. `bias` holds one value per channel, the output's innermost dimension in memory, and
// `residual` has the output's layout.
struct Epilogue {
  TensorId bias, residual;
  Activation activation;
};

// The order of dimensions in memory, outermost first. Empty means PyTorch's contiguous order.
using Order = std::initializer_list<int>;
using Dims = std::initializer_list<int64_t>;
inline const Order channels_last = {0, 2, 3, 1};

class Program {
 public:
  Program(Definition& definition, const int64_t* given) : definition_(definition), given_(given) {}

  int64_t size(const char* name, int64_t example);

  // The same program, for a function that states one of several like layers. There a name is
  // relative to "path.index": under layer("h", 3), "mlp.weight" is "h.3.mlp.weight". A name that
  // begins with "/" is absolute. A field such as {i} or {2*i+1} is filled in from the index, and
  // {_i+1} counts as repeated operators are named: nothing for 1, then _2, _3.
  Program layer(const char* path, int index) const;
  Program layer(int index) const;  // for layers that share no path
  int index() const;

#define STITCH_DECLARE(role)                                             \
  template <class T>                                                     \
  Tensor<T> role(const char* name, Dims dims, Order order = {}) {        \
    return {add(name, Role::role, dtype_of<T>(), dims, order)};          \
  }
  STITCH_DECLARE(input)
  STITCH_DECLARE(output)
  STITCH_DECLARE(state)     // an input that steps update in place, such as a KV cache
  STITCH_DECLARE(weight)    // named by its path in the module
  STITCH_DECLARE(prepared)  // written by a prepare step, from weights
  STITCH_DECLARE(temp)      // lives in the workspace, from its first use to its last
#undef STITCH_DECLARE

  // Another shape over the memory of `of`, starting `offset` elements in.
  template <class T>
  Tensor<T> view(const char* name, Tensor<T> of, Dims dims, Dims strides, int64_t offset = 0) {
    return {add_view(name, of, dims, strides, offset)};
  }

  // Another name for `of`, such as that of state after a store.
  template <class T>
  Tensor<T> view(const char* name, Tensor<T> of) {
    return {add_name(name, of)};
  }

  // A tensor that was declared earlier, in any function.
  template <class T>
  Tensor<T> find(const char* name) const {
    return {find_tensor(name, dtype_of<T>())};
  }

  // Makes a temporary an output, as the last layer's result may be.
  void output(TensorId temp);

  // A step of the forward pass. `source` is the Python line that it stands for.
  template <class... Params, class... Ts>
  void step(const char* id, const char* source, void (*launcher)(const Launch&, Params...),
            Tensor<Ts>... args) {
    add_launcher(false, id, source, {args...}, {access((Params*)nullptr, args)...},
                 AnyFunction(launcher), caller<Params...>(std::index_sequence_for<Params...>{}));
  }

  // A step that runs once, and again whenever the weights change.
  template <class... Params, class... Ts>
  void prepare(const char* id, const char* source, void (*launcher)(const Launch&, Params...),
               Tensor<Ts>... args) {
    add_launcher(true, id, source, {args...}, {access((Params*)nullptr, args)...},
                 AnyFunction(launcher), caller<Params...>(std::index_sequence_for<Params...>{}));
  }

  // A library step: out = epilogue(op(a, b)). See matmul.cuh and conv.cuh.
  template <class Op>
  void step(const char* id, const char* source, const Op& op, TensorId a, TensorId b, TensorId out,
            const Epilogue& epilogue = {}) {
    add_listed(id, source, {a, b, epilogue.bias, epilogue.residual}, {out},
               library_call(op, epilogue.activation));
  }

  // A library step with tensors of its own kind. See recurrent.cuh.
  template <class Op>
  void step(const char* id, const char* source, const Op& op, std::initializer_list<TensorId> reads,
            std::initializer_list<TensorId> results) {
    add_listed(id, source, reads, results, library_call(op));
  }

  // An operator that the caller runs, between two segments.
  void external(const char* id, const char* source, std::initializer_list<TensorId> reads,
                std::initializer_list<TensorId> results) {
    add_listed(id, source, reads, results, nullptr);
  }

 private:
  using AnyFunction = void (*)();
  using Caller = void (*)(AnyFunction launcher, const Launch&, const View*);

  template <class T> static Access access(In<T>*, Tensor<T>) { return Access::read; }
  template <class T> static Access access(Out<T>*, Tensor<T>) { return Access::write; }
  template <class T> static Access access(InOut<T>*, Tensor<T>) { return Access::update; }

  template <class T> static In<T> operand(In<T>*, const View& of) { return {of, (const T*)of.data, of.settled}; }
  template <class T> static Out<T> operand(Out<T>*, const View& of) { return {of, (T*)of.data}; }
  template <class T> static InOut<T> operand(InOut<T>*, const View& of) { return {of, (T*)of.data}; }

  template <class... Params, size_t... I>
  static Caller caller(std::index_sequence<I...>) {
    return [](AnyFunction launcher, const Launch& at, const View* views) {
      reinterpret_cast<void (*)(const Launch&, Params...)>(launcher)(at, operand((Params*)nullptr, views[I])...);
    };
  }

  TensorId add(const char* name, Role, DType, Dims dims, Order order);
  TensorId add_view(const char* name, TensorId of, Dims dims, Dims strides, int64_t offset);
  TensorId add_name(const char* name, TensorId of);
  TensorId find_tensor(const char* name, DType) const;
  void add_launcher(bool prepares, const char* id, const char* source, std::initializer_list<TensorId> tensors,
                    std::initializer_list<Access> accesses, AnyFunction launcher, Caller);
  // Takes over `library`. Without one, the step is external.
  void add_listed(const char* id, const char* source, std::initializer_list<TensorId> reads,
                  std::initializer_list<TensorId> results, LibraryCall* library);

  Definition& definition_;
  const int64_t* given_;
  int layer_ = -1;  // into the definition's layers
};

// The .cu file defines this. It is called once for each set of sizes, and launches nothing.
void define(Program& p);

}  // namespace stitch
