/* What a kernel sees. One source compiles as C for the host, as OpenCL C and as CUDA C++.
 *
 *   PT_HANDLER(name) { ... }       a handler, which each core of a group runs once, as `core`
 *   pt_result(core, word)          set the core's result; only the leader's is reported
 *   PT_BUFFER(core, n, type)       buffer number n, as a PT_GLOBAL pointer
 *   PT_LENGTH(core, n, type)       how many items it holds; 0 if the command has no such buffer
 *   PT_FOR(i, core, length) ...    a loop over this core's share of 0 .. length - 1
 *
 * The fixed-width integer types and the common functions of <math.h> need no other header.
 * Names that end in an underscore are private.
 */
#ifndef PILOTAGE_CORE_H
#define PILOTAGE_CORE_H

#if defined(__OPENCL_VERSION__) || defined(__CUDACC_RTC__)
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
#else
#include <stddef.h>
#include <stdint.h>
#include <math.h>
#endif

#ifdef __OPENCL_VERSION__
#define PT_GLOBAL __global
#else
#define PT_GLOBAL
#endif

#define PT_ARGS_ 10
#define PT_BUFFERS_ 8

typedef struct {
    uint32_t me;    /* this core's number on the device */
    uint32_t rank;  /* me - first; the leader's is 0 */
    uint32_t first; /* the group's first core, which is its leader */
    uint32_t count; /* the number of cores in the group */
    uint32_t args[PT_ARGS_];
    uint32_t answered_, word_;
    PT_GLOBAL void *buffers_[PT_BUFFERS_];
    uint64_t bytes_[PT_BUFFERS_];
} pt_core;

static inline void pt_result(pt_core *core, uint32_t word) {
    core->answered_ = 1;
    core->word_ = word;
}

/* Shares are contiguous, and the low ranks take the remainder. */
static inline int64_t pt_share_(int64_t length, uint32_t rank, uint32_t count) {
    int64_t remainder = length % count;
    return length <= 0 ? 0 : length / count * rank + (rank < remainder ? rank : remainder);
}

#define PT_BUFFER(core, n, type) ((PT_GLOBAL type *)(core)->buffers_[n])
#define PT_LENGTH(core, n, type) ((int64_t)((core)->bytes_[n] / sizeof(type)))
#define PT_FOR(i, core, length)                                                        \
    for (int64_t i##_length_ = (length),                                               \
                 i##_end_ = pt_share_(i##_length_, (core)->rank + 1, (core)->count),   \
                 i = pt_share_(i##_length_, (core)->rank, (core)->count);              \
         i < i##_end_; i++)

#if !defined(__OPENCL_VERSION__) && !defined(__CUDACC_RTC__)

#define PT_HANDLER(name) __attribute__((visibility("default"))) void pt_entry_##name(pt_core *core)

#else /* Each handler becomes a kernel, launched with one work-group or block for each core. */

#ifdef __OPENCL_VERSION__
#define PT_KERNEL_ __kernel
#define PT_RANK_ get_group_id(0)
/* OpenCL overloads these functions, and lacks C's names for their float forms. */
#define acosf(x) acos((float)(x))
#define asinf(x) asin((float)(x))
#define atanf(x) atan((float)(x))
#define ceilf(x) ceil((float)(x))
#define cosf(x) cos((float)(x))
#define expf(x) exp((float)(x))
#define fabsf(x) fabs((float)(x))
#define floorf(x) floor((float)(x))
#define logf(x) log((float)(x))
#define roundf(x) round((float)(x))
#define sinf(x) sin((float)(x))
#define sqrtf(x) sqrt((float)(x))
#define tanf(x) tan((float)(x))
#define tanhf(x) tanh((float)(x))
#define atan2f(x, y) atan2((float)(x), (float)(y))
#define fmaxf(x, y) fmax((float)(x), (float)(y))
#define fminf(x, y) fmin((float)(x), (float)(y))
#define fmodf(x, y) fmod((float)(x), (float)(y))
#define powf(x, y) pow((float)(x), (float)(y))
#else
#define PT_KERNEL_ extern "C" __global__
#define PT_RANK_ blockIdx.x
#define restrict __restrict__
#endif

/* The parameters are those that queues.py lists. Each of w0 to w5 holds two 32-bit words. */
#define PT_WIDE_(a, b, c, d) uint64_t a, uint64_t b, uint64_t c, uint64_t d
#define PT_POINTERS_(a, b, c, d) \
    PT_GLOBAL char *a, PT_GLOBAL char *b, PT_GLOBAL char *c, PT_GLOBAL char *d
#define PT_HALVES_(w) (uint32_t)(w), (uint32_t)((w) >> 32)

#define PT_HANDLER(name)                                                                         \
    static void pt_handler_##name(pt_core *core);                                                \
    PT_KERNEL_ void pt_entry_##name(                                                             \
        PT_GLOBAL uint32_t *report, PT_POINTERS_(b0, b1, b2, b3), PT_POINTERS_(b4, b5, b6, b7),  \
        PT_WIDE_(n0, n1, n2, n3), PT_WIDE_(n4, n5, n6, n7), uint64_t w0, uint64_t w1,            \
        PT_WIDE_(w2, w3, w4, w5)) {                                                              \
        uint32_t rank = PT_RANK_;                                                                \
        pt_core core = {                                                                         \
            (uint32_t)w0 + rank, rank, PT_HALVES_(w0),                                           \
            {PT_HALVES_(w1), PT_HALVES_(w2), PT_HALVES_(w3), PT_HALVES_(w4), PT_HALVES_(w5)},    \
            0, 0, {b0, b1, b2, b3, b4, b5, b6, b7}, {n0, n1, n2, n3, n4, n5, n6, n7}};           \
        pt_handler_##name(&core);                                                                \
        if (rank == 0) report[0] = core.answered_, report[1] = core.word_;                       \
    }                                                                                            \
    static void pt_handler_##name(pt_core *core)

#endif
#endif
