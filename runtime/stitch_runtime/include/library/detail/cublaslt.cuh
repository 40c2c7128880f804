// Matmuls through cuBLASLt.
#pragma once

#include "library.cuh"

namespace stitch {

// `batch` matrices of rows x columns. Strides count elements.
struct Matrices {
  int64_t batch, rows, columns;
  int64_t batch_stride, row_stride, column_stride;
};

}  // namespace stitch

#ifndef STITCH_HOST
#include <cublasLt.h>

namespace stitch {

inline void check_lt(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(std::string(call) + ": " + cublasLtGetStatusString(status));
}

#define STITCH_CHECK_LT(call) ::stitch::check_lt((call), #call)

// out = a b. cuBLASLt is column-major, so it is asked for the transpose: out' = b' a'.
class LtMatmul {
 public:
  LtMatmul(Session& session, const Operands& o, Matrices a, Matrices b, bool tf32, bool relu) {
    auto& shared = session.handles["cublasLt"];
    if (!shared) {
      cublasLtHandle_t created;
      STITCH_CHECK_LT(cublasLtCreate(&created));
      shared = own(created, cublasLtDestroy);
    }
    handle_ = shared;

    cublasLtMatmulDesc_t created;
    STITCH_CHECK_LT(cublasLtMatmulDescCreate(
        &created, tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F));
    matmul_ = own(created, cublasLtMatmulDescDestroy);
    set(CUBLASLT_MATMUL_DESC_TRANSA, row_major(b) ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, row_major(a) ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE,
        o.bias.present() ? (relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS)
                         : (relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT));
    // Heuristics look at the bias pointer's alignment alone.
    if (o.bias.present()) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t(256 + o.bias.alignment));

    a_ = layout(a, o.a.type);
    b_ = layout(b, o.b.type);
    out_ = layout({a.batch, a.rows, b.columns, a.rows * b.columns, b.columns, 1}, o.out.type);
    suggest(o);
  }

  int suggestions() const { return int(suggested_.size()); }

  void run(int rank, const Launch& at, const Operands& o) {
    const float alpha = 1, beta = o.residual.present() ? 1 : 0;
    if (o.bias.present()) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, o.bias.data);
    const void* addend = o.residual.present() ? o.residual.data : o.out.data;
    check_lt(cublasLtMatmul(cublasLtHandle_t(handle_.get()), matmul_.get(), &alpha, o.b.data,
                            b_.get(), o.a.data, a_.get(), &beta, addend, out_.get(), o.out.data,
                            out_.get(), &suggested_[rank].algo, at.scratch, o.scratch_bytes(), at.stream),
             "cublasLtMatmul");
  }

 private:
  static bool row_major(const Matrices& m) {
    return (m.column_stride == 1 || m.columns == 1) && (m.rows == 1 || m.row_stride >= m.columns);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t name, T value) {
    STITCH_CHECK_LT(cublasLtMatmulDescSetAttribute(matmul_.get(), name, &value, sizeof value));
  }

  static Owned<cublasLtMatrixLayout_t> layout(Matrices m, DType type) {
    if (!row_major(m)) m = {m.batch, m.columns, m.rows, m.batch_stride, m.column_stride, m.row_stride};
    require(row_major(m), "a matrix must have contiguous rows or contiguous columns");
    const cudaDataType_t element = type == dtype_of<float>()     ? CUDA_R_32F
                                   : type == dtype_of<float16>() ? CUDA_R_16F
                                                                 : CUDA_R_16BF;
    cublasLtMatrixLayout_t created;
    STITCH_CHECK_LT(cublasLtMatrixLayoutCreate(&created, element, m.columns, m.rows,
                                               m.rows == 1 ? m.columns : m.row_stride));
    const auto result = own(created, cublasLtMatrixLayoutDestroy);
    if (m.batch == 1) return result;
    const int32_t batch = int32_t(m.batch);
    STITCH_CHECK_LT(cublasLtMatrixLayoutSetAttribute(created, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                                     &batch, sizeof batch));
    STITCH_CHECK_LT(cublasLtMatrixLayoutSetAttribute(
        created, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &m.batch_stride, sizeof(int64_t)));
    return result;
  }

  void suggest(const Operands& o) {
    cublasLtMatmulPreference_t created;
    STITCH_CHECK_LT(cublasLtMatmulPreferenceCreate(&created));
    const auto preference = own(created, cublasLtMatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      STITCH_CHECK_LT(cublasLtMatmulPreferenceSetAttribute(created, name, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(o.scratch_bytes()));
    // Split-K partial sums are added in float32 and in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t(CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t(o.b.alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t(o.a.alignment));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
           uint32_t(minimum(o.residual.alignment, o.out.alignment)));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t(o.out.alignment));
    suggested_.resize(16);
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t(handle_.get()), matmul_.get(), b_.get(), a_.get(), out_.get(), out_.get(),
        created, suggestions(), suggested_.data(), &found);
    suggested_.resize(status == CUBLAS_STATUS_SUCCESS ? found : 0);
  }

  std::shared_ptr<void> handle_;
  Owned<cublasLtMatmulDesc_t> matmul_;
  Owned<cublasLtMatrixLayout_t> a_, b_, out_;
  std::vector<cublasLtMatmulHeuristicResult_t> suggested_;
};

// cuBLASLt with all of the epilogue that it can take, with its linear part, and with none.
inline std::vector<Family> lt_families(Session& session, const Operands& operands, Matrices a,
                                       Matrices b, Activation activation, bool tf32) {
  const auto family = [&](const char* name, bool linear, bool relu) {
    const auto inside = [linear](Operands o) {
      if (!linear) o.bias = o.residual = {};
      return o;
    };
    auto matmul = std::shared_ptr<LtMatmul>();
    return Family{name, relu, [=, &session](int rank, bool& more) mutable -> Algorithm {
      more = false;
      if (!matmul) matmul = std::make_shared<LtMatmul>(session, inside(operands), a, b, tf32, relu);
      more = rank + 1 < matmul->suggestions();
      if (rank >= matmul->suggestions()) return nullptr;
      return [=](const Launch& at, const Operands& o) {
        matmul->run(rank, at, inside(o));
        finish(at.stream, o.out, linear ? View() : o.bias, linear ? View() : o.residual,
               relu ? Activation() : activation);
      };
    }};
  };
  std::vector<Family> families = {family("cublaslt", true, false)};
  if (activation.is_relu()) families.push_back(family("cublaslt-relu", true, true));
  if (operands.bias.present() || operands.residual.present())
    families.push_back(family("cublaslt-bare", false, false));
  return families;
}

}  // namespace stitch
#endif
