// Activations for results that are rounded to 16 bits. Each is several times cheaper than float32's, since
// an epilogue slower than the main loop holds the tensor cores up. NaN and infinities give what PyTorch's do.
#pragma once

#include "../kernel.cuh"

namespace stitch {

__device__ inline float exp2_approx(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

// x Phi(x), with log2 Phi(-|x|) as a minimax polynomial that falls without end. The relative error is under
// 5e-5, a fifth of float16's rounding, down the negative tail to where float32's own 1 + erf cancels.
__device__ inline float gelu_16bit(float x) {
  const float a = fabsf(x);
  const float power = ((((-0.00039197937f * a + 0.0064924744f) * a - 0.05038878f) * a - 0.46128771f) * a - 1.150506f) * a - 1;
  return fmaf(a, 0.5f - exp2_approx(power), 0.5f * x);
}

// GELU's tanh form, as x sigmoid(2u), in which nothing cancels.
__device__ inline float gelu_tanh_16bit(float x) {
  return x * __fdividef(1, 1 + exp2_approx(x * (-2.3022082f - 0.10294324f * x * x)));
}

}  // namespace stitch
