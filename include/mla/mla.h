/* libmla: Multi-head Latent Attention for inference servers. C99, no vendor header.
 * SPDX-License-Identifier: MIT
 *
 * A decode step:
 *
 *   mla_attention_args args = MLA_ATTENTION_ARGS_INIT;   ...describe the batch...
 *   mla_decode_query(ctx, &args, &info);                 once: sizes of the plan and workspace
 *   mla_get_sched_meta(ctx, &args, stream);              once a step: balance it over the chip
 *   mla_cache_append(ctx, &new_keys, stream);            once a layer
 *   mla_decode(ctx, &args, stream);                      once a layer
 *
 * prepare.h, select.h, vsa.h and scan.h have the operators that models run beside attention, and
 * backward.h has the gradients.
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
 * - Compute calls do not allocate, synchronize or read device memory from the host, so they can be
 *   captured in a graph. The same call gives the same bits every time.
 * - Nothing aborts, prints or throws. A failed call leaves a message in mla_last_error(), and
 * unless the GPU runtime failed between two of its launches, its outputs untouched.
 * - Threads may share a context. Calls run on the context's device, and leave the thread's current
 *   device, CUDA context and floating-point mode as they found them.
 * - On CUDA a call runs in its stream's CUDA context. With the default stream, or no stream, that
 *   is the thread's current one if it is on the context's device, and else the primary one.
 * - A forked child may use and destroy a CPU context, whose calls then run on the calling thread
 *   alone. With a GPU context it gets MLA_ERROR_DEVICE, and may only destroy it.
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
#define MLA_STRUCT_INIT(type)              \
  [] {                                     \
    type mla_zeroed{};                     \
    mla_zeroed.struct_size = sizeof(type); \
    return mla_zeroed;                     \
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

/* Lends a CPU context the caller's threads. It calls run(job, i) once for each i below `tasks`, in
 * any order and on any threads, and returns when all have returned. No task waits for
 * another to start. Threads that share the context may call it at the same time. */
typedef void (*mla_task)(void* job, int32_t index);
typedef void (*mla_parallel_for)(void* user_data, int32_t tasks, mla_task run, void* job);

typedef struct mla_context_args {
  uint32_t struct_size;
  mla_backend backend;
  int32_t device; /* the runtime's device number; 0 on the CPU */
  /* Threads of a CPU context; default: the cores that the process's affinity and CPU quota allow.
   */
  int32_t cpu_threads;
  /* Optional. With it a CPU context starts no threads, and cpu_threads says how many it has. */
  mla_parallel_for parallel_for;
  void* user_data;
} mla_context_args;
#define MLA_CONTEXT_ARGS_INIT MLA_STRUCT_INIT(mla_context_args)

/* `args` may be NULL for all defaults. It may be called while a stream is being captured. */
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
  MLA_FAULT_PAGE_ID = 1,   /* a page id outside the cache: its keys are skipped */
  MLA_FAULT_KV_LENGTH = 2, /* negative: no keys. Past the page table or list: those are skipped */
  MLA_FAULT_PAGE_OFFSETS = 4, /* decreasing or outside the table: the request has no keys */
  MLA_FAULT_Q_OFFSETS = 8, /* or out_offsets: decreasing or out of range. The request is left out */
  MLA_FAULT_PLAN = 16,     /* not a plan: the call's outputs are unspecified */
  MLA_FAULT_SLOT = 32,     /* a slot past the end of the cache: the token is not appended */
  MLA_FAULT_POSITION = 64, /* outside the RoPE table, or out of turn: the token is left out */
  MLA_FAULT_KV_START = 128, /* kv_starts or keys->offsets out of range: the request has no keys */
  MLA_FAULT_EXTENT = 256, /* a request too long for its bias, tree mask or block lists: see those */
  MLA_FAULT_PREFIX = 512, /* a shared prefix that cannot be: the call's outputs are unspecified */
  MLA_FAULT_STATE = 1024  /* a state index past the last state: the request is left out */
};

/* The MLA_FAULT_* bits raised so far. Does not wait: synchronize first to cover queued calls. */
MLA_API mla_status mla_get_faults(mla_context* context, uint32_t* faults);

/* Lowers the given bits. */
MLA_API mla_status mla_clear_faults(mla_context* context, uint32_t faults);

/* ---- Caches --------------------------------------------------------------------------------- */

/* How values are stored. docs/formats.md has every byte. */
typedef int32_t mla_format;
enum {
  MLA_FORMAT_BF16 = 1,
  MLA_FORMAT_FP16 = 2,
  /* One byte a value, times one scale for the whole buffer. */
  MLA_FORMAT_E4M3 = 3,
  MLA_FORMAT_E5M2 = 4,
  /* Block formats, named for the bytes in a token, with a scale for each group of values. */
  MLA_FORMAT_FP8_656 = 5, /* DeepSeek V3.2; d_qk 576 */
  MLA_FORMAT_FP8_584 = 6, /* V4; d_qk 512, one KV head; the page's scales follow its rows */
  MLA_FORMAT_FP8_528 = 7, /* V4.1; d_qk 512 */
  MLA_FORMAT_FP4_288 = 8, /* V4.1; d_qk 512 */
  MLA_FORMAT_FP8_132 = 9, /* the keys of select.h; d_qk 128; otherwise as FP8_584 */
  /* The codes of FP8_528 and FP4_288 with one KV head, and a page's scales after its rows. */
  MLA_FORMAT_FP8_528_SPLIT = 10,
  MLA_FORMAT_FP4_288_SPLIT = 11,
  MLA_FORMAT_FP8_528_F32 = 12, /* FP8_656 without its RoPE values; d_qk 512 */
  /* FP8_132 with each 16 tokens interleaved, so page_size is a multiple of 16; and with e8m0
     scales. */
  MLA_FORMAT_FP8_132_SHUFFLED = 13,
  MLA_FORMAT_FP8_132_MX = 14,
  /* ggml's q8_0: each 32 values are an fp16 scale and 32 int8. d_qk is any multiple of 32. */
  MLA_FORMAT_Q8_0 = 15,
  MLA_FORMAT_FP4_68 = 16,  /* the keys of select.h in MXFP4; d_qk 128; otherwise as FP8_584 */
  MLA_FORMAT_FP4_352 = 17, /* NVFP4 with e4m3 RoPE values; d_qk 576 */
  /* These are not for a cache. */
  MLA_FORMAT_FP32 = 32,
  MLA_FORMAT_E2M1 = 33, /* two values a byte, the even one in the low nibble */
  MLA_FORMAT_E8M0 = 34  /* a scale that is a power of two, in one byte */
};

/* What a buffer's e4m3 bytes mean, be they values or scales. Either works on every back end. */
typedef int32_t mla_encoding;
enum {
  MLA_ENCODING_OCP = 0, /* bias 7, largest 448 */
  MLA_ENCODING_FNUZ = 1 /* bias 8, largest 240, 0x80 is NaN */
};

/* Strides count elements of their buffer, which are bytes in a quantized format, and the last axis
 * is contiguous. A zero stride means packed: `head` is the row's width, and each other axis is the
 * next one's stride times its size.
 * Any layout works; tuned kernels want pointers, strides and widths in multiples of 16 bytes. If
 * only attention's queries are not, a GPU copies them to the workspace. That needs the room which
 * the call's query adds when it is given such queries; with less, the call is several times slower.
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
  int32_t d_qk;      /* 1 to 1088; a block format has its own, which is the default */
  int32_t d_v;       /* 1 to 1024, at most d_qk; default min(d_qk, d_qk > 576 ? 1024 : 512) */
  int32_t d_rope; /* a key's RoPE values, its last; default d_qk - d_v, or 64 in a block format */
  mla_encoding encoding;

  void* data; /* device: [num_pages, page_size, kv_heads, d_qk], less d_rope if `rope` is set */
  mla_cache_strides strides;
  void* rope; /* optional, device: the RoPE values in their own buffer; only in formats 1 to 4 */
  mla_cache_strides rope_strides;
  /* Optional, device: one factor for K and V in E4M3 and E5M2; default 1. A 16-bit cache ignores
   * it, and the other formats must have none. */
  const float* scale;
} mla_cache;
#define MLA_CACHE_INIT MLA_STRUCT_INIT(mla_cache)

/* Which two of the d_rope values turn together by angle i. */
typedef int32_t mla_rope_pairing;
enum {
  MLA_ROPE_INTERLEAVED = 0, /* 2i and 2i + 1, as in GPT-J and DeepSeek's own code */
  MLA_ROPE_HALVES = 1       /* i and i + d_rope / 2, as in GPT-NeoX */
};

/* New keys for a cache. */
typedef struct mla_append_args {
  uint32_t struct_size;
  mla_format format;      /* of keys: BF16 or FP16; default: a 16-bit cache's, else BF16 */
  const mla_cache* cache; /* host */
  int64_t tokens;         /* 0 does nothing */

  /* Device: [tokens], each page * page_size + offset, and no two alike. A negative one, such as
   * the -1 of a padding row, writes nothing. */
  const int32_t* slots;

  const void* keys;      /* device: [tokens, kv_heads, d_qk], less d_rope if keys_rope is set */
  mla_strides strides;   /* `request` must be 0 */
  const void* keys_rope; /* optional, device: [tokens, kv_heads, d_rope] */
  mla_strides rope_strides;

  /* Optional: turns the last d_rope values, an even number, before they are quantized. A pair
   * (x, y) becomes (x cos - y sin, y cos + x sin). `keys` and `keys_rope` stay as they are. */
  const int32_t* positions; /* device: [tokens], rows of cos_sin */
  const float* cos_sin; /* device: [max_positions, d_rope]; a row is all cosines, then all sines */
  int32_t max_positions;
  mla_rope_pairing pairing;

  /* Each of these may stand in for the field of other width above, which must then be NULL. */
  const int64_t* slots_64;
  const int64_t* positions_64;
  const void* cos_sin_16;
  mla_format cos_sin_format; /* of cos_sin_16: BF16 or FP16; else 0 */
  int32_t reserved;          /* must be 0 */
} mla_append_args;
#define MLA_APPEND_ARGS_INIT MLA_STRUCT_INIT(mla_append_args)

/* Quantizes keys to the cache's format and writes them to their slots. Values round to nearest
 * even, and saturate in a quantized format. */
MLA_API mla_status mla_cache_append(mla_context* context, const mla_append_args* args,
                                    void* stream);

/* A range of each request's cached keys, to be read out. Request r fills the rows out_offsets[r]
 * to out_offsets[r + 1] of `out`, with its keys from position starts[r] on. A key that a fault
 * makes absent gives zeros. Other rows stay as they are. */
typedef struct mla_gather_args {
  uint32_t struct_size;
  int32_t batch;          /* requests; 0 does nothing */
  const mla_cache* cache; /* host */

  const int32_t* page_table; /* these four as in mla_attention_args */
  int64_t page_table_len;
  int64_t page_table_stride;
  const int32_t* page_offsets;

  const int32_t* starts;      /* optional, device: [batch]; default 0 */
  const int32_t* out_offsets; /* device: [batch + 1] */
  int64_t out_tokens;         /* the rows that `out` has room for */

  mla_format format; /* of out: BF16 or FP16; default: a 16-bit cache's, else BF16 */
  int32_t reserved;  /* must be 0 */
  void* out;         /* device: [out_tokens, kv_heads, d_qk], less d_rope if out_rope is set */
  mla_strides out_strides; /* `request` must be 0 */
  void* out_rope;          /* optional, device: [out_tokens, kv_heads, d_rope] */
  mla_strides out_rope_strides;
} mla_gather_args;
#define MLA_GATHER_ARGS_INIT MLA_STRUCT_INIT(mla_gather_args)

/* Dequantizes ranges of a cache into packed rows, rounding to nearest even. */
MLA_API mla_status mla_cache_gather(mla_context* context, const mla_gather_args* args,
                                    void* stream);

/* ---- Attention ------------------------------------------------------------------------------ */

/* Keys and values that are in no cache, as those of a prompt are in MLA's expanded form. The arrays
 * are [batch, kv_len, ...], or flat: [tokens, ...]. Request r has the rows offsets[r] to
 * offsets[r + 1] of flat ones, or with no offsets, all of them. kv_starts and kv_lens narrow that.
 * Whatever lies in rows that are not a request's own, NaN included, reaches none of its results. */
typedef struct mla_keys {
  uint32_t struct_size;
  mla_format format;  /* BF16 or FP16 */
  int32_t kv_heads;   /* default: the query heads, which it must divide */
  int32_t d_qk;       /* 1 to 256 */
  int32_t d_v;        /* 1 to 256; default d_qk */
  int32_t d_rope;     /* a key's last values, which k_rope or q_rope holds; default d_qk - d_v */
  int32_t rope_heads; /* in k_rope: kv_heads, the default, or 1 for a vector that all share */

  int32_t kv_len;         /* rows for each request; 0 if the arrays are flat */
  int64_t tokens;         /* rows of flat arrays; else 0 */
  const int32_t* offsets; /* optional with flat arrays, device: [batch + 1] */

  const void* k;         /* device: [rows, kv_heads, d_qk], less d_rope if k_rope is set */
  mla_strides k_strides; /* in all three, `request` must be 0 if the arrays are flat */
  const void* k_rope;    /* optional, device: [rows, rope_heads, d_rope] */
  mla_strides k_rope_strides;
  const void* v; /* device: [rows, kv_heads, d_v] */
  mla_strides v_strides;
} mla_keys;
#define MLA_KEYS_INIT MLA_STRUCT_INIT(mla_keys)

/* Which of a request's Lk keys each of its Lq queries sees. Query i stands at position
 * i + Lk - Lq, so that the last one is at the last key; or with _TOP_LEFT, at position i. */
typedef int32_t mla_mask;
enum {
  MLA_MASK_NONE = 0,
  MLA_MASK_CAUSAL = 1, /* the keys up to its position */
  MLA_MASK_CAUSAL_TOP_LEFT = 2,
  MLA_MASK_WINDOW = 3, /* from window_left before its position to window_right after it */
  MLA_MASK_WINDOW_TOP_LEFT = 4
};

/* Context parallelism: the call has one rank's share of each request's keys, which were dealt to
 * the ranks in turn, `run` at a time. Masks apply to positions in the whole sequence. Everything
 * else, such as kv_lens, indices and a bias, counts this rank's keys. */
typedef struct mla_partition {
  uint32_t struct_size;
  int32_t ranks;
  int32_t rank;              /* key j of the sequence is here if j / run % ranks is this */
  int32_t run;               /* default 1 */
  const int32_t* total_lens; /* device: [batch], the keys of all ranks together */
} mla_partition;
#define MLA_PARTITION_INIT MLA_STRUCT_INIT(mla_partition)

/* Added to softmax_scale * q.k. -infinity hides a key. Queries and keys count from their request's
 * first; one that is past the array gets no bias, and raises MLA_FAULT_EXTENT. */
typedef struct mla_bias {
  uint32_t struct_size;
  mla_format format; /* FP32, the default, BF16 or FP16 */
  const void* data;  /* device: [batch, q_len, heads, kv_len]; strides give any other order */
  /* An axis of these three that has size 1, the default, serves all. */
  int32_t batch;
  int32_t q_len;
  int32_t heads;
  int32_t kv_len;
  mla_strides strides;
} mla_bias;
#define MLA_BIAS_INIT MLA_STRUCT_INIT(mla_bias)

/* How a float32 result becomes bf16. fp16 always rounds to nearest even. */
typedef int32_t mla_rounding;
enum {
  MLA_ROUND_NEAREST_EVEN = 0,
  MLA_ROUND_TRUNCATE = 1, /* drops the low 16 bits */
  MLA_ROUND_HALF_AWAY = 2 /* adds 0x8000 first */
};

/* The LSE of a row that sees no key. mla_merge takes either as nothing. */
typedef int32_t mla_empty_lse;
enum {
  MLA_EMPTY_LSE_NEGATIVE = 0, /* -infinity */
  MLA_EMPTY_LSE_POSITIVE = 1  /* +infinity, as in FlashMLA */
};

/* The faster arithmetic that a kernel may use. docs/formats.md has the accuracy of each. */
typedef int32_t mla_products;
enum {
  MLA_PRODUCTS_EXACT = 0, /* queries and keys are multiplied exactly, and summed in float32 */
  /* FP8 matrix instructions, for e4m3 queries and keys. Hopper's keep about 14 bits of a sum, so
   * channels that are far larger than the rest drown those out. */
  MLA_PRODUCTS_FP8 = 1,
  /* A CPU's 16-bit integer instructions, for attention over FP16 or Q8_0 keys. The output stays as
   * accurate as an fp16 one, and the LSE is within 2e-3. */
  MLA_PRODUCTS_INT16 = 2,
  /* Exact in the call itself. mla_prefill_backward may add with atomics, so its last bits vary. It
   * is then faster, except on inputs whose gradients nearly cancel: see docs/backward.md. */
  MLA_PRODUCTS_FAST_BACKWARD = 3
};

typedef int32_t mla_index_kind;
enum {
  /* page * page_size + offset. No lengths or page table are read, and no mask applies. A flat
   * [n, d_qk] array is a cache of n pages of one token. */
  MLA_INDEX_SLOT = 0,
  /* A position in the request, below its kv_lens, found through its page table. */
  MLA_INDEX_POSITION = 1
};

/* Sparse attention: a list of keys for each query token, which all its heads share. Indices may
 * come in any order, and one that is repeated counts again. One that is negative or past the end
 * is a hole, anywhere in the list, and no fault. */
typedef struct mla_selection {
  uint32_t struct_size;
  int32_t topk;           /* entries in a list; 0 only if indices is NULL */
  const int32_t* indices; /* device: [tokens, topk] */
  mla_strides strides;    /* `head` must be 0 */
  /* Optional, device: how many entries count, from the first. [batch] in mla_decode; [tokens] in
   * mla_prefill. */
  const int32_t* lengths;
  mla_index_kind kind;
  int32_t reserved; /* must be 0 */
  /* Optional, device, in place of `lengths`: [tokens] in either call, as mla_select gives them. */
  const int32_t* token_lengths;
} mla_selection;
#define MLA_SELECTION_INIT MLA_STRUCT_INIT(mla_selection)

/* Block-sparse attention: for each head and each block of 64 queries, a list of blocks of 64 keys.
 * Blocks count from their request's first query and key. Indices follow the rules of a selection,
 * and the call's mask applies too. Queries past q_blocks see nothing, and raise MLA_FAULT_EXTENT.
 */
typedef struct mla_block_lists {
  uint32_t struct_size;
  int32_t q_blocks;       /* lists for each request and head */
  int32_t list_size;      /* entries in a list */
  int32_t kv_blocks;      /* entries in a row of `sizes`; later blocks are empty. Else 0 */
  const int32_t* indices; /* device: [batch, heads, q_blocks, list_size] */
  const int32_t* counts;  /* optional, device: [batch, heads, q_blocks], the entries that count */
  const int32_t* sizes;   /* optional, device: [kv_blocks], a block's valid keys, from its first */
  int64_t sizes_stride;   /* entries from one request's sizes to the next; 0 if all share them */
} mla_block_lists;
#define MLA_BLOCK_LISTS_INIT MLA_STRUCT_INIT(mla_block_lists)

/* Says that consecutive requests start with the same keys, which mla_decode then reads once for the
 * group, through its first request's page table. Every query of the group must see all of them.
 * A group may be empty or have length 0, so a captured graph can keep one count of groups.
 *
 * It changes the speed and the rounding, not the meaning. It goes unused in mla_prefill; with keys,
 * lists, kv_starts, a bias, a window, a top-left mask or batch_invariant; and if q_len is above 1
 * and q's request stride is not q_len token strides. */
typedef struct mla_shared_prefix {
  uint32_t struct_size;
  int32_t groups;
  const int32_t* offsets; /* device: [groups + 1], from 0 to batch; g has requests [g] to [g + 1] */
  const int32_t* lengths; /* device: [groups], in keys; any number */
} mla_shared_prefix;
#define MLA_SHARED_PREFIX_INIT MLA_STRUCT_INIT(mla_shared_prefix)

/* More keys for the same softmax, such as compressed ones. The cache has its own format, encoding
 * and page size, and the first one's kv_heads, d_qk and d_v. No mask applies to it.
 *
 * The call has a selection, or else a window with two limits over a cache of at most 2^31 slots.
 * With a window, the second cache needs no selection either. The workspace then grows with the
 * window and with this page table. */
typedef struct mla_second_cache {
  uint32_t struct_size;
  int32_t reserved;               /* must be 0 */
  const mla_cache* cache;         /* host */
  const mla_selection* selection; /* host */

  const int32_t* kv_lens; /* these five as in mla_attention_args, unless the lists hold slots */
  const int32_t* page_table;
  int64_t page_table_len;
  int64_t page_table_stride;
  const int32_t* page_offsets;

  /* Optional without a selection or a partition: each key stands for this many tokens, so a query
   * at position p sees the first (p + 1) / ratio. By default it sees all. */
  int64_t ratio;
} mla_second_cache;
#define MLA_SECOND_CACHE_INIT MLA_STRUCT_INIT(mla_second_cache)

/* One attention call: out = softmax(softmax_scale * Q K^T) V for each request of a batch.
 * Query head h reads KV head h / (heads / kv_heads). A row that sees no key gets output 0 and
 * max logit -infinity, and by default that LSE too. No output may overlap another buffer.
 * Whatever one query holds, NaN and infinities included, reaches no other row's results. Nor does
 * a key reach a row that it is hidden from.
 */
typedef struct mla_attention_args {
  uint32_t struct_size;
  int32_t batch; /* requests; 0 does nothing */
  int32_t heads; /* query heads: any number from 1 */

  /* Query lengths: q_len for every request, or ragged by q_offsets. */
  int32_t q_len;            /* default 1; must be 0 with q_offsets */
  const int32_t* q_offsets; /* optional, device: [batch + 1]; request r has tokens [r] to [r+1] */
  int64_t q_tokens;         /* with q_offsets: the tokens that q, out and lse have room for */

  /* BF16, FP16, E4M3 or FP32; default: a 16-bit cache's, else BF16. Whichever of q, out and the
   * caches are 16-bit must be in the same format. */
  mla_format q_format;
  mla_mask mask;
  float softmax_scale; /* positive; default 1 / sqrt(d_qk). Pass your model's: DeepSeek's differs */
  mla_encoding q_encoding;

  const void* q; /* device: [tokens, heads, d_qk], less d_rope if q_rope is set */
  mla_strides q_strides;
  const void* q_rope; /* optional, device: [tokens, heads, d_rope] */
  mla_strides q_rope_strides;

  /* Key j of request r is in slot j % page_size of the page that entry j / page_size names. */
  const mla_cache* cache;      /* host; NULL with `keys`, and so is the page table */
  const int32_t* kv_lens;      /* device: [batch], the new tokens included; optional with `keys` */
  const int32_t* page_table;   /* device: [batch, page_table_len], or flat with page_offsets */
  int64_t page_table_len;      /* entries in a row; with page_offsets, in the whole table */
  int64_t page_table_stride;   /* entries between rows; default page_table_len */
  const int32_t* page_offsets; /* optional (CSR), device: [batch + 1], where each row starts */

  void* out; /* device: [tokens, heads, d_v] */
  mla_strides out_strides;
  float* lse; /* optional, device: [tokens, heads], ln(sum(exp(softmax_scale * q.k))) */
  mla_strides lse_strides;

  /* Sizes come from the call's query. Both are 16-byte aligned. mla_decode only reads the plan, so
   * any number of streams may share one. A workspace serves one stream at a time. */
  void* plan; /* device, written by mla_get_sched_meta. If NULL, mla_decode plans for itself */
  uint64_t plan_bytes;
  void* workspace; /* device; may hold anything on entry */
  uint64_t workspace_bytes;

  const char* kernel; /* optional, host: the name of a kernel to force */

  const mla_selection* selection; /* optional, host: makes the call sparse */
  const mla_second_cache* second; /* optional, host */

  /* Optional, device: [heads]. Multiplies a head's output by sigmoid(LSE - sink), and leaves LSE
   * alone. -infinity changes nothing, and +infinity gives zeros. */
  const float* sinks;
  float* max_logits; /* optional, device: [tokens, heads], max(softmax_scale * q.k) */
  mla_strides max_logits_strides;

  const float* q_scale; /* optional, device, E4M3 queries only: one factor; default 1 */
  /* BF16, FP16 or FP32; default: the queries', or with E4M3 ones a 16-bit cache's, else BF16. */
  mla_format out_format;
  mla_rounding out_rounding;

  const mla_keys* keys; /* host: in place of a cache */
  /* Optional, device: [batch]. A request's keys start this far into its pages or rows. */
  const int32_t* kv_starts;

  /* For MLA_MASK_WINDOW and its top-left form; else 0. Negative is no limit, and (n - 1, 0) is a
   * causal window of n keys. Pages that no query's window reaches are not looked up. */
  int32_t window_left;
  int32_t window_right;
  /* Optional, device: [tokens], with no mask or MLA_MASK_CAUSAL. The last Lq keys are the queries'
   * own, and a query sees the t-th of those only if bit t of its word is set. Lq is at most 64: in
   * a longer ragged request the words are ignored, and MLA_FAULT_EXTENT is raised. */
  const uint64_t* tree_mask;
  const mla_partition* partition; /* optional, host */
  const mla_bias* bias;           /* optional, host */
  const mla_block_lists* blocks;  /* optional, host */
  /* A selection or a second cache goes with none of keys, tree_mask, bias and blocks. */

  const mla_shared_prefix* prefix; /* optional, host */

  /* If 1, a request's bits depend on neither the rest of the batch nor the plan. They still depend
   * on the kernel, the kind of device and the library's version. It takes more workspace. */
  int32_t batch_invariant;
  mla_empty_lse empty_lse;

  mla_products products;
  /* Optional, positive: a logit x becomes softcap * tanh(x / softcap), before any bias is added. */
  float softcap;
} mla_attention_args;
#define MLA_ATTENTION_ARGS_INIT MLA_STRUCT_INIT(mla_attention_args)

typedef struct mla_call_info {
  uint32_t struct_size;
  int32_t reserved;
  uint64_t plan_bytes;      /* depends on the context alone; 0 for prefill */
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

/* Writes args->plan on the device: how to split the batch's keys so that the whole chip is busy.
 * Reads only the shapes, page_table_len among them, q_offsets, kv_lens or keys->offsets, the
 * selections' lengths, the kv_lens of a second cache that has no selection, and the shared prefix;
 * other device pointers may be NULL. One plan serves every layer of a step. One made for other
 * lengths or shapes costs balance, never correctness. */
MLA_API mla_status mla_get_sched_meta(mla_context* context, const mla_attention_args* args,
                                      void* stream);

/* Attends each request's queries to its cached keys. */
MLA_API mla_status mla_decode(mla_context* context, const mla_attention_args* args, void* stream);

/* As mla_decode_query, for a prefill call. */
MLA_API mla_status mla_prefill_query(mla_context* context, const mla_attention_args* args,
                                     mla_call_info* info);

/* The same attention for the many queries of a prompt, over `keys` or a cache in any format. A
 * selection has a length for each token, and there is no plan: args->plan is ignored. */
MLA_API mla_status mla_prefill(mla_context* context, const mla_attention_args* args, void* stream);

/* ---- Merging -------------------------------------------------------------------------------- */

/* The results of the same queries over `count` sets of keys, evenly spaced in memory, as an
 * all-gather leaves them. */
typedef struct mla_states {
  uint32_t struct_size;
  mla_format format; /* of out: BF16, FP16 or FP32 */
  int64_t count;     /* default 1 */

  const void* out; /* device: [count, batch, q_len, heads, d_v] */
  mla_strides out_strides;
  int64_t out_step; /* elements from one state to the next; default batch * q_len * heads * d_v */
  const float* lse; /* device: [count, batch, q_len, heads] */
  mla_strides lse_strides;
  int64_t lse_step; /* default batch * q_len * heads */
} mla_states;
#define MLA_STATES_INIT MLA_STRUCT_INIT(mla_states)

typedef struct mla_merge_args {
  uint32_t struct_size;
  int32_t batch; /* 0 does nothing. For ragged queries, pass their tokens here */
  int32_t q_len; /* default 1 */
  int32_t heads;
  int32_t d_v; /* 1 to 1024 */

  int32_t inputs;                  /* 1 to 32, each of any count */
  const mla_states* const* states; /* host: [inputs] */

  /* Each output may be that of one of the states, with the same format and strides, which keeps a
   * running result in place. FP32 spares such a one a rounding at every step. */
  mla_format out_format; /* BF16, FP16 or FP32; default: the first input's */
  mla_rounding out_rounding;
  void* out; /* device: [batch, q_len, heads, d_v] */
  mla_strides out_strides;
  float* lse; /* optional, device: [batch, q_len, heads] */
  mla_strides lse_strides;

  /* Optional, as in mla_attention_args. Give them to the last merge alone, and not to attention. */
  const float* sinks;
} mla_merge_args;
#define MLA_MERGE_ARGS_INIT MLA_STRUCT_INIT(mla_merge_args)

/* Combines results over disjoint keys into the result over all of them. A row whose LSE is infinite
 * adds nothing, whatever its values: -infinity is how this library marks a row with no keys, and
 * +infinity is how others do. */
MLA_API mla_status mla_merge(mla_context* context, const mla_merge_args* args, void* stream);

/* ---- The kernel table ----------------------------------------------------------------------- */

typedef int32_t mla_operator;
enum {
  MLA_OPERATOR_ATTENTION = 0, /* mla_decode and mla_prefill */
  MLA_OPERATOR_SELECT = 1,
  MLA_OPERATOR_TOPK = 2,
  MLA_OPERATOR_VSA = 3,
  MLA_OPERATOR_SCAN = 4,
  MLA_OPERATOR_PREFILL_BACKWARD = 5,
  MLA_OPERATOR_VSA_BACKWARD = 6,
  MLA_OPERATOR_SCAN_BACKWARD = 7
};

typedef struct mla_kernel_info {
  uint32_t struct_size;
  mla_backend backend;
  const char* name;        /* static; what a call's `kernel` takes */
  const char* description; /* static */
  const char* unavailable; /* why this context cannot run it, or NULL; lasts as the context does */
  mla_operator serves;
  int32_t reserved;
} mla_kernel_info;
#define MLA_KERNEL_INFO_INIT MLA_STRUCT_INIT(mla_kernel_info)

/* The kernels in this build, each operator's fastest first. A call runs on the first that accepts
 * it. */
MLA_API int32_t mla_kernel_count(void);
MLA_API mla_status mla_get_kernel_info(mla_context* context, int32_t index, mla_kernel_info* info);

#ifdef __cplusplus
}
#endif

#endif /* MLA_MLA_H */
