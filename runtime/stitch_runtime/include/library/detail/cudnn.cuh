// Convolutions through cuDNN's C backend, which builds in seconds where its C++ frontend takes
// minutes. Part of conv.cu.
#pragma once

#include <cudnn.h>

#include "library.cuh"

namespace stitch {

inline void check_dnn(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw Error(std::string(call) + ": " + cudnnGetErrorString(status));
}

#define STITCH_CHECK_DNN(call) ::stitch::check_dnn((call), #call)

// A backend descriptor. It keeps alive the descriptors that were set on it.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created;
    STITCH_CHECK_DNN(cudnnBackendCreateDescriptor(type, &created));
    raw_ = own(created, cudnnBackendDestroyDescriptor);
  }

  template <class T>
  Descriptor& set(Name name, cudnnBackendAttributeType_t type, const T* values, int64_t count) {
    STITCH_CHECK_DNN(cudnnBackendSetAttribute(raw(), name, type, count, values));
    return *this;
  }

  template <class T>
  Descriptor& set(Name name, cudnnBackendAttributeType_t type, T value) {
    return set(name, type, &value, 1);
  }

  Descriptor& set(Name name, const std::vector<Descriptor>& parts) {
    std::vector<cudnnBackendDescriptor_t> raws;
    for (const Descriptor& part : parts) {
      raws.push_back(part.raw());
      parts_.push_back(part.raw_);
      parts_.insert(parts_.end(), part.parts_.begin(), part.parts_.end());
    }
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, raws.data(), raws.size());
  }

  template <class T>
  std::vector<T> get(Name name, cudnnBackendAttributeType_t type, std::vector<T> room) const {
    int64_t count = 0;
    STITCH_CHECK_DNN(cudnnBackendGetAttribute(raw(), name, type, room.size(), &count, room.data()));
    room.resize(minimum(size_t(count), room.size()));
    return room;
  }

  bool try_finalize() { return cudnnBackendFinalize(raw()) == CUDNN_STATUS_SUCCESS; }

  Descriptor& finalize() {
    STITCH_CHECK_DNN(cudnnBackendFinalize(raw()));
    return *this;
  }

  cudnnBackendDescriptor_t raw() const { return raw_.get(); }

 private:
  std::shared_ptr<void> raw_;
  std::vector<std::shared_ptr<void>> parts_;
};

// One convolution, with or without its epilogue, and the engines that cuDNN suggests for it.
class DnnConvolution {
 public:
  DnnConvolution(Session& session, const Operands& o, const Window& window, Activation activation,
                 bool tf32)
      : tf32_(tf32), float32_(o.a.type == dtype_of<float>()), scratch_bytes_(o.scratch_bytes()) {
    auto& shared = session.handles["cudnn"];
    if (!shared) {
      cudnnHandle_t created;
      STITCH_CHECK_DNN(cudnnCreate(&created));
      shared = own(created, cudnnDestroy);
    }
    handle_ = shared;

    graph_.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations(o, window, activation))
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle());
    if (!graph_.try_finalize()) return;
    suggest(CUDNN_HEUR_MODE_A);
    suggest(CUDNN_HEUR_MODE_FALLBACK);
  }

  int suggestions() const { return int(configs_.size()); }

  Algorithm build(int rank, bool compiled) const {
    if (!acceptable(configs_[rank], compiled)) return nullptr;
    Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle())
        .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {configs_[rank]});
    if (!plan.try_finalize()) return nullptr;
    const auto bytes = plan.get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, {0});
    if (size_t(bytes.at(0)) > scratch_bytes_) return nullptr;

    return [plan, graph = graph_, owner = handle_](const Launch& at, const Operands& o) {
      std::vector<int64_t> ids;
      std::vector<void*> pointers;
      int64_t id = 0;
      for (const View* view : {&o.a, &o.b, &o.bias, &o.residual, &o.out}) {
        ++id;
        if (view->present()) ids.push_back(id), pointers.push_back(view->data);
      }
      Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
      pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids.data(), ids.size())
          .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers.data(), ids.size())
          .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, at.scratch)
          .finalize();
      STITCH_CHECK_DNN(cudnnSetStream(cudnnHandle_t(owner.get()), at.stream));
      check_dnn(cudnnBackendExecute(cudnnHandle_t(owner.get()), plan.raw(), pack.raw()),
                "cudnnBackendExecute");
    };
  }

 private:
  enum : int64_t { x_id = 1, weight_id, bias_id, residual_id, out_id, first_virtual_id };

  cudnnHandle_t handle() const { return cudnnHandle_t(handle_.get()); }

  // Channels-last strides, spelled out even for sizes of 1, with 1-D taken as 2-D of width 1.
  static Descriptor tensor(View view, int64_t id) {
    if (view.rank == 3) view.sizes[view.rank++] = 1;
    int64_t stride = view.sizes[1];
    view.strides[1] = 1;
    for (int d = view.rank - 1; d >= 2; stride *= view.sizes[d--]) view.strides[d] = stride;
    view.strides[0] = stride;
    const bool is_virtual = id >= first_virtual_id;
    const cudnnDataType_t type = is_virtual || view.type == dtype_of<float>() ? CUDNN_DATA_FLOAT
                                 : view.type == dtype_of<float16>()           ? CUDNN_DATA_HALF
                                                                              : CUDNN_DATA_BFLOAT16;
    return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, view.sizes, view.rank)
        .set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, view.strides, view.rank)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t(view.alignment))
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual)
        .finalize();
  }

  // Convolution, residual, bias, activation: the order that the precompiled fused engines match.
  static std::vector<Descriptor> operations(const Operands& o, const Window& window,
                                            Activation activation) {
    int remaining = o.residual.present() + o.bias.present() + activation.present();
    const auto next = [&] {
      const int64_t id = remaining ? first_virtual_id + remaining : out_id;
      return --remaining, tensor(o.out, id);
    };
    const int64_t axes = maximum(o.a.rank - 2, 2);
    Descriptor geometry(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    geometry.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, axes)
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, window.padding, axes)
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, window.padding, axes)
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, window.dilation, axes)
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, window.stride, axes)
        .finalize();

    Descriptor result = next();
    std::vector<Descriptor> ops = {
        Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, {tensor(o.a, x_id)})
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, {tensor(o.b, weight_id)})
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, {result})
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, {geometry})
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0f)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0f)
            .finalize()};

    const auto append = [&](cudnnPointwiseMode_t mode, const std::vector<Descriptor>& operand) {
      Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
      function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
          .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
      if (mode == CUDNN_POINTWISE_RELU_FWD) {
        function.set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION, CUDNN_PROPAGATE_NAN);
        if (!activation.is_relu())
          function.set(CUDNN_ATTR_POINTWISE_RELU_LOWER_CLIP, CUDNN_TYPE_FLOAT, activation.low)
              .set(CUDNN_ATTR_POINTWISE_RELU_UPPER_CLIP, CUDNN_TYPE_FLOAT, activation.high);
      }
      Descriptor op(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
      op.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {function.finalize()})
          .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, {result});
      if (!operand.empty()) op.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, operand);
      result = next();
      ops.push_back(op.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, {result}).finalize());
    };
    if (o.residual.present()) append(CUDNN_POINTWISE_ADD, {tensor(o.residual, residual_id)});
    if (o.bias.present()) {
      View bias = o.bias;
      bias.rank = o.out.rank;
      for (int d = 0; d < bias.rank; ++d) bias.sizes[d] = d == 1 ? o.out.size(1) : 1;
      append(CUDNN_POINTWISE_ADD, {tensor(bias, bias_id)});
    }
    if (activation.present()) append(CUDNN_POINTWISE_RELU_FWD, {});
    return ops;
  }

  void suggest(cudnnBackendHeurMode_t mode) {
    Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {graph_})
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
    if (!heuristic.try_finalize()) return;
    std::vector<Descriptor> room;
    std::vector<cudnnBackendDescriptor_t> raws;
    for (int i = 0; i < 48; ++i) raws.push_back(room.emplace_back(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).raw());
    const size_t found = heuristic.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, raws).size();
    configs_.insert(configs_.end(), room.begin(), room.begin() + found);
  }

  // FFT and Winograd spread one NaN or outlier over a whole tile, and the others trade away precision.
  bool acceptable(const Descriptor& config, bool compiled) const {
    Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    config.get<cudnnBackendDescriptor_t>(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, {engine.raw()});
    for (const auto note : engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                                      std::vector<cudnnBackendNumericalNote_t>(CUDNN_NUMERICAL_NOTE_TYPE_COUNT))) {
      if (note == CUDNN_NUMERICAL_NOTE_FFT || note == CUDNN_NUMERICAL_NOTE_WINOGRAD ||
          note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
          note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
          note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
          (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && float32_ && !tf32_))
        return false;
    }
    bool needs_compiling = false;
    for (const auto note : engine.get(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                                      std::vector<cudnnBackendBehaviorNote_t>(CUDNN_BEHAVIOR_NOTE_TYPE_COUNT)))
      needs_compiling |= note == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    return needs_compiling == compiled;
  }

  bool tf32_, float32_;
  size_t scratch_bytes_;
  std::shared_ptr<void> handle_;
  Descriptor graph_{CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR};
  std::vector<Descriptor> configs_;
};

// cuDNN followed by an epilogue kernel, and cuDNN with the whole epilogue fused.
//
// With cuDNN 9.19 on an H200, precompiled TF32 engines fuse a residual, a bias and a ReLU, keep NaN,
// and plan in milliseconds. Other clamps get a fast engine only by run-time compilation, at 30 ms for
// each plan after the first.
inline std::vector<Family> dnn_families(Session& session, const Operands& operands, Window window,
                                        Activation activation, bool tf32) {
  constexpr int max_compiled = 8;  // each of those plans runs a compiler
  const auto family = [&](const char* name, bool fused, bool compiled) {
    const auto inside = [fused](Operands o) {
      if (!fused) o.bias = o.residual = {};
      return o;
    };
    auto convolution = std::shared_ptr<DnnConvolution>();
    return Family{name, fused, [=, &session](int rank, bool& more) mutable -> Algorithm {
      more = false;
      if (!convolution)
        convolution = std::make_shared<DnnConvolution>(session, inside(operands), window,
                                                       fused ? activation : Activation(), tf32);
      more = rank + 1 < convolution->suggestions() && !(compiled && rank >= max_compiled);
      if (rank >= convolution->suggestions()) return nullptr;
      const Algorithm engine = convolution->build(rank, compiled);
      if (!engine || fused) return engine;
      return [=](const Launch& at, const Operands& o) {
        engine(at, inside(o));
        finish(at.stream, o.out, o.bias, o.residual, activation);
      };
    }};
  };
  std::vector<Family> families = {family("cudnn", false, false)};
  if (operands.bias.present() || operands.residual.present() || activation.present())
    families.push_back(family("cudnn-fused", true, false));
  // For any other epilogue, a precompiled engine is as fast.
  if (activation.present() && !activation.is_relu()) families.push_back(family("cudnn-jit", true, true));
  return families;
}

}  // namespace stitch
