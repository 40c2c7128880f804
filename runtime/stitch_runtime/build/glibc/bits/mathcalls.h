// glibc declares C23's sinpi and cospi from 2.41 on, and rsqrt from 2.42, as noexcept. CUDA declares
// them too, without that (rsqrt until 13.2), and nvcc then compiles nothing. So glibc's
// declarations get other names. <math.h> includes this file once for each floating-point type.
#define cospi(x) glibc_cospi(x)
#define cospif(x) glibc_cospif(x)
#define rsqrt(x) glibc_rsqrt(x)
#define rsqrtf(x) glibc_rsqrtf(x)
#define sinpi(x) glibc_sinpi(x)
#define sinpif(x) glibc_sinpif(x)

#include_next <bits/mathcalls.h>

#undef cospi
#undef cospif
#undef rsqrt
#undef rsqrtf
#undef sinpi
#undef sinpif
