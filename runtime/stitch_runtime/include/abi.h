/* The C interface of a stitched program, version 2. A caller of version 1 works unchanged.
 *
 * All that the library keeps is in a context. Calls on one context must not overlap; the work that they enqueue
 * may, on different streams with a workspace each. The caller owns every buffer.
 *
 * `sizes` holds one value per run-time size, in the order that stitch_describe lists them. NULL
 * stands for the example's sizes. A function that fails returns nonzero or NULL, and
 * stitch_last_error then says why. Returned strings last until the next call on the context. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define STITCH_ABI_VERSION 2
#define STITCH_ALL_STEPS (-1) /* as `last` */
#define STITCH_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum {
  STITCH_TF32_CONV = 1,   /* float32 convolutions may round their operands to TF32 */
  STITCH_TF32_MATMUL = 2, /* and so may float32 matrix products */
  STITCH_NO_GRAPHS = 4    /* launch every step directly */
};

typedef struct stitch_context stitch_context;

STITCH_API int stitch_abi_version(void);

/* `choices` is what stitch_tune returned earlier for this kind of card, or NULL. */
STITCH_API stitch_context* stitch_create(int device, unsigned flags, const char* choices);
STITCH_API void stitch_destroy(stitch_context* context);
STITCH_API const char* stitch_last_error(stitch_context* context);

/* The program's sizes, tensors, steps and segments, as JSON. Needs no GPU. */
STITCH_API const char* stitch_describe(stitch_context* context, const int64_t* sizes);
STITCH_API int stitch_workspace_size(stitch_context* context, const int64_t* sizes, size_t* bytes);

/* Writes each argument's sizes and then its strides, in slot order: `count` numbers in all. It is far
 * quicker than stitch_describe, for sizes that change in every call. */
STITCH_API int stitch_argument_shapes(stitch_context* context, const int64_t* sizes, int64_t* shapes,
                                      size_t count);

/* Does the work that depends on weights alone. `weights` has one pointer per weight slot, and
 * `prepared` holds "prepared_bytes". Both stay in use until the next stitch_prepare. */
STITCH_API int stitch_prepare(stitch_context* context, void* const* weights, void* prepared,
                              void* stream);

/* Enqueues steps [first, last). `arguments` has one pointer per input, state and output slot.
 * State is updated in place, and overlaps no other tensor. Tensors are aligned to 16 bytes, and
 * `workspace` and `prepared` to 256. */
STITCH_API int stitch_run(stitch_context* context, const int64_t* sizes, void* const* arguments,
                          void* workspace, int first, int last, void* stream);

/* Times the library algorithms for these sizes, keeps the fastest, and returns all choices so far.
 * Allocates memory of its own and blocks. */
STITCH_API const char* stitch_tune(stitch_context* context, const int64_t* sizes);

#ifdef __cplusplus
}
#endif
