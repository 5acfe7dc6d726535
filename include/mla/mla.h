/* libmla: Multi-head Latent Attention for inference servers. C99, no vendor header.
 * SPDX-License-Identifier: MIT
 *
 * A decode step:
 *
 *   mla_attention_args args = MLA_ATTENTION_ARGS_INIT;   ...describe the batch...
 *   mla_decode_query(ctx, &args, &info);                 once: sizes of the plan and workspace
 *   mla_get_sched_meta(ctx, &args, stream);              once a step: balance it over the chip
 *   mla_decode(ctx, &args, stream);                      once a layer
 *
 * Rules that hold for every function:
 *
 * - A struct starts with its own size and grows only at its end. Start from its _INIT macro; zero
 *   is the default of every optional field. A shorter struct from an older header works, and so
 *   does a longer one whose unknown fields are zero.
 * - The caller owns all memory. "Device" memory is whatever the context's device can address: from
 *   mla_malloc, cudaMalloc or hipMalloc, or any host memory on the CPU back end.
 * - `stream` is a cudaStream_t or hipStream_t; NULL is the default stream. The CPU back end ignores
 *   it and finishes each call before returning.
 * - mla_get_sched_meta and mla_decode do not allocate, synchronize or read device memory from the
 *   host, so they can be captured in a graph. The same call gives the same bits every time.
 * - Nothing aborts, prints or throws. A failed call leaves its outputs untouched and a message in
 *   mla_last_error().
 * - Threads may share a context. Calls run on the context's device and leave the thread's current
 *   device as they found it.
 */
#ifndef MLA_MLA_H
#define MLA_MLA_H

#include <stdint.h>

#define MLA_VERSION_MAJOR 0
#define MLA_VERSION_MINOR 1
#define MLA_VERSION_PATCH 0

#if defined(__GNUC__)
#define MLA_API __attribute__((visibility("default")))
#else
#define MLA_API
#endif

/* Zeroes a struct and sets its struct_size. */
#ifdef __cplusplus
#define MLA_STRUCT_INIT(type)         \
  [] {                                \
    type value{};                     \
    value.struct_size = sizeof(type); \
    return value;                     \
  }()
#else
#define MLA_STRUCT_INIT(type) {.struct_size = sizeof(type)}
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Statuses ------------------------------------------------------------------------------- */

typedef int32_t mla_status;
enum {
  MLA_OK = 0,
  MLA_ERROR_INVALID_ARGUMENT = 1, /* the message names the field, its value and what is accepted */
  MLA_ERROR_UNSUPPORTED = 2,      /* a valid request that this build or kernel cannot serve */
  MLA_ERROR_NO_DEVICE = 3,        /* no driver, no such device, or no code built for it */
  MLA_ERROR_OUT_OF_MEMORY = 4,
  MLA_ERROR_DEVICE = 5, /* the GPU runtime reported an error */
  MLA_ERROR_INTERNAL = 6
};

/* The name of a status, such as "MLA_OK". Never NULL. */
MLA_API const char* mla_status_name(mla_status status);

/* Why this thread's latest failed call failed. Never NULL; valid until its next failure. */
MLA_API const char* mla_last_error(void);

/* ---- The build, devices and contexts -------------------------------------------------------- */

typedef int32_t mla_backend;
enum {
  MLA_BACKEND_AUTO = 0, /* the build's GPU platform if it has a device, else the CPU */
  MLA_BACKEND_CPU = 1,
  MLA_BACKEND_CUDA = 2,
  MLA_BACKEND_HIP = 3
};

typedef struct mla_build_info {
  uint32_t struct_size;
  mla_backend gpu_backend;   /* the one GPU platform built in; 0 if there is none */
  const char* version;       /* "major.minor.patch". These strings are static. */
  const char* host_compiler; /* name and version */
  const char* gpu_compiler;  /* name and version, or "" */
  const char* architectures; /* as given to CMake, such as "gfx90a;gfx942", or "" */
} mla_build_info;
#define MLA_BUILD_INFO_INIT MLA_STRUCT_INIT(mla_build_info)

MLA_API mla_status mla_get_build_info(mla_build_info* info);

/* Counts a back end's devices: 1 for the CPU, 0 for a platform that is not built or has no driver.
 * Creating a context says why there is none. */
MLA_API mla_status mla_get_device_count(mla_backend backend, int32_t* count);

/* One device of one back end. A GPU context never falls back to the CPU. */
typedef struct mla_context mla_context;

typedef struct mla_context_args {
  uint32_t struct_size;
  mla_backend backend;
  int32_t device;      /* the runtime's device number; 0 on the CPU */
  int32_t cpu_threads; /* threads of a CPU context; default: the cores this process may use */
} mla_context_args;
#define MLA_CONTEXT_ARGS_INIT MLA_STRUCT_INIT(mla_context_args)

/* `args` may be NULL for all defaults. */
MLA_API mla_status mla_context_create(const mla_context_args* args, mla_context** context);

/* The context's queued work must have finished, and graphs that captured its calls must not be
 * launched again. NULL is ignored. */
MLA_API void mla_context_destroy(mla_context* context);

typedef struct mla_device_info {
  uint32_t struct_size;
  mla_backend backend; /* never MLA_BACKEND_AUTO */
  int32_t device;
  int32_t compute_units;    /* SMs, CUs or CPU threads */
  uint64_t memory_bytes;    /* total, not free */
  const char* name;         /* These strings last as long as the context. */
  const char* architecture; /* such as "sm_90", "gfx942" or "x86_64" */
} mla_device_info;
#define MLA_DEVICE_INFO_INIT MLA_STRUCT_INIT(mla_device_info)

MLA_API mla_status mla_get_device_info(mla_context* context, mla_device_info* info);

/* ---- Memory and streams, for programs with no vendor binding -------------------------------- */

/* Device memory aligned to 256 bytes. Zero bytes gives NULL, which mla_free ignores. */
MLA_API mla_status mla_malloc(mla_context* context, uint64_t bytes, void** pointer);
MLA_API mla_status mla_free(mla_context* context, void* pointer);

/* Copies in any direction, after the work queued on `stream`, and returns when the copy is done. */
MLA_API mla_status mla_copy(mla_context* context, void* destination, const void* source,
                            uint64_t bytes, void* stream);

/* A stream that runs independently of the default stream. The CPU back end gives NULL. */
MLA_API mla_status mla_stream_create(mla_context* context, void** stream);
MLA_API mla_status mla_stream_destroy(mla_context* context, void* stream);

/* Waits for the work queued on `stream`. */
MLA_API mla_status mla_synchronize(mla_context* context, void* stream);

/* ---- Faults in device data ------------------------------------------------------------------ */

/* The host cannot check arrays that live on the device. A kernel that meets a bad value stays
 * inside the buffers, does as listed here, and raises a sticky flag on the context. */
enum {
  MLA_FAULT_PAGE_ID = 1,      /* a page id outside the cache: its keys are skipped */
  MLA_FAULT_KV_LENGTH = 2,    /* negative: no keys. Past the page table: those keys are skipped */
  MLA_FAULT_PAGE_OFFSETS = 4, /* decreasing or outside the table: the request has no keys */
  MLA_FAULT_Q_OFFSETS = 8,    /* decreasing or outside 0..q_tokens: the request is left out */
  MLA_FAULT_PLAN = 16         /* not a plan: the call's outputs are unspecified */
};

/* The MLA_FAULT_* bits raised so far. Does not wait: synchronize first to cover queued calls. */
MLA_API mla_status mla_get_faults(mla_context* context, uint32_t* faults);

/* Lowers the given bits. */
MLA_API mla_status mla_clear_faults(mla_context* context, uint32_t faults);

/* ---- Attention ------------------------------------------------------------------------------ */

typedef int32_t mla_format;
enum { MLA_FORMAT_BF16 = 1, MLA_FORMAT_FP16 = 2 };

typedef int32_t mla_mask;
enum {
  MLA_MASK_NONE = 0,
  MLA_MASK_CAUSAL = 1 /* bottom-right: query i of Lq sees key j of Lk when j <= i + Lk - Lq */
};

/* Strides count elements of their buffer, and the last axis is contiguous. A zero stride means
 * packed: `head` is the row's width, and each other axis is the next one's stride times its size.
 * Any layout works; tuned kernels want pointers, strides and widths in multiples of 16 bytes.
 * These two structs never grow. */
typedef struct mla_strides {
  int64_t request; /* must be 0 with q_offsets, where requests follow each other along `token` */
  int64_t token;
  int64_t head;
} mla_strides;

typedef struct mla_cache_strides {
  int64_t page;
  int64_t token;
  int64_t head;
} mla_cache_strides;

/* One layer's paged cache. A token's key is d_qk values, of which the first d_v are its value.
 * Whatever lies in unused slots, pages and page table entries, NaN included, reaches no result. */
typedef struct mla_cache {
  uint32_t struct_size;
  mla_format format;
  int64_t num_pages;
  int32_t page_size; /* tokens in a page: any number from 1 */
  int32_t kv_heads;  /* default 1; must divide the query heads */
  int32_t d_qk;      /* 1 to 576 */
  int32_t d_v;       /* 1 to 512, at most d_qk; default: the largest of those */
  int32_t d_rope;    /* width of `rope` and `q_rope`, where used; default d_qk - d_v */
  int32_t reserved;  /* must be 0 */

  void* data; /* device: [num_pages, page_size, kv_heads, d_qk], less d_rope if `rope` is set */
  mla_cache_strides strides;
  void* rope; /* optional, device: each key's last d_rope values, in a buffer of their own */
  mla_cache_strides rope_strides;
} mla_cache;
#define MLA_CACHE_INIT MLA_STRUCT_INIT(mla_cache)

/* One attention call: out = softmax(softmax_scale * Q K^T) V for each request of a batch.
 * Query head h reads KV head h / (heads / kv_heads). A row that sees no key gets output 0 and
 * LSE -infinity, so that it merges as nothing. No output may overlap another buffer. */
typedef struct mla_attention_args {
  uint32_t struct_size;
  int32_t batch; /* requests; 0 does nothing */
  int32_t heads; /* query heads: any number from 1 */

  /* Query lengths: q_len for every request, or ragged by q_offsets. */
  int32_t q_len;            /* default 1; must be 0 with q_offsets */
  const int32_t* q_offsets; /* optional, device: [batch + 1]; request r has tokens [r] to [r+1] */
  int64_t q_tokens;         /* with q_offsets: the tokens that q, out and lse have room for */

  mla_format q_format; /* of q and out; default: the cache's, which it must match */
  mla_mask mask;
  float softmax_scale; /* positive; default 1 / sqrt(d_qk). Pass your model's: DeepSeek's differs */
  int32_t reserved;    /* must be 0 */

  const void* q; /* device: [tokens, heads, d_qk], less d_rope if q_rope is set */
  mla_strides q_strides;
  const void* q_rope; /* optional, device: [tokens, heads, d_rope] */
  mla_strides q_rope_strides;

  /* Key j of request r is in slot j % page_size of the page that entry j / page_size names. */
  const mla_cache* cache;      /* host */
  const int32_t* kv_lens;      /* device: [batch], the new tokens included */
  const int32_t* page_table;   /* device: [batch, page_table_len], or flat with page_offsets */
  int64_t page_table_len;      /* entries in a row; with page_offsets, in the whole table */
  int64_t page_table_stride;   /* entries between rows; default page_table_len */
  const int32_t* page_offsets; /* optional (CSR), device: [batch + 1], where each row starts */

  void* out; /* device: [tokens, heads, d_v], rounded to nearest even */
  mla_strides out_strides;
  float* lse; /* optional, device: [tokens, heads], ln(sum(exp(softmax_scale * q.k))) */
  mla_strides lse_strides;

  /* Sizes come from mla_decode_query. Both are 16-byte aligned, and serve one stream at a time. */
  void* plan; /* device, written by mla_get_sched_meta. If NULL, mla_decode plans for itself */
  uint64_t plan_bytes;
  void* workspace; /* device; may hold anything on entry */
  uint64_t workspace_bytes;

  const char* kernel; /* optional, host: the name of a kernel to force */
} mla_attention_args;
#define MLA_ATTENTION_ARGS_INIT MLA_STRUCT_INIT(mla_attention_args)

typedef struct mla_call_info {
  uint32_t struct_size;
  int32_t reserved;
  uint64_t plan_bytes;      /* depends on the context alone */
  uint64_t workspace_bytes; /* also enough for any lengths, layout or kernel, and fewer queries */
  const char* kernel;       /* the kernel that the call would use; static */
  const char* declined;     /* a line "name: reason" for each faster kernel that declined, or "";
                               valid until this thread's next query */
} mla_call_info;
#define MLA_CALL_INFO_INIT MLA_STRUCT_INIT(mla_call_info)

/* Says what a decode call needs, from host values alone. Device pointers may be NULL, but set
 * q_offsets to any non-NULL value if the call will be ragged. */
MLA_API mla_status mla_decode_query(mla_context* context, const mla_attention_args* args,
                                    mla_call_info* info);

/* Writes args->plan on the device: where to cut the batch's keys so that the whole chip is busy.
 * Reads only the shapes, kv_lens and q_offsets; other device pointers may be NULL. One plan serves
 * every layer of a step. One made for other lengths or shapes costs balance, never correctness. */
MLA_API mla_status mla_get_sched_meta(mla_context* context, const mla_attention_args* args,
                                      void* stream);

/* Attends each request's queries to its cached keys. */
MLA_API mla_status mla_decode(mla_context* context, const mla_attention_args* args, void* stream);

/* ---- The kernel table ----------------------------------------------------------------------- */

typedef struct mla_kernel_info {
  uint32_t struct_size;
  mla_backend backend;
  const char* name;        /* static; what mla_attention_args.kernel takes */
  const char* description; /* static */
  const char* unavailable; /* why this context cannot run it, or NULL; lasts as the context does */
} mla_kernel_info;
#define MLA_KERNEL_INFO_INIT MLA_STRUCT_INIT(mla_kernel_info)

/* The kernels in this build, fastest first. A call runs on the first that accepts it. */
MLA_API int32_t mla_kernel_count(void);
MLA_API mla_status mla_get_kernel_info(mla_context* context, int32_t index, mla_kernel_info* info);

#ifdef __cplusplus
}
#endif

#endif /* MLA_MLA_H */
