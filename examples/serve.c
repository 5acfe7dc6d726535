/* One layer of a server, from an empty cache through chunked prefill to decode, as docs/serving.md
 * tells it. Built with -DWITH_CUDA and the CUDA runtime, it replays the decode step as a graph.
 *
 * There is no model. The key at position j holds j in every column and the queries are zeros, so
 * the right output at position j is j / 2. Slicing stands in for the up-projection.
 */
#include <string.h>

#include "graph.h"

enum { HEADS = 16, LATENT = 512, ROPE = 64, D_QK = LATENT + ROPE, NOPE = 128 };
enum { BATCH = 3, PAGE_SIZE = 16, TABLE_LEN = 16, CHUNK = 64, STEPS = 20 };

/* The last place in the batch is padding: it has no keys, and its slot is -1. */
static const int32_t prompt_lens[BATCH] = {150, 40, 0};
static int32_t page_table[BATCH][TABLE_LEN];
static int wrong_results;

static void* stream;
static mla_cache cache = MLA_CACHE_INIT;
static mla_attention_args decode = MLA_ATTENTION_ARGS_INIT;
static struct {
  uint16_t *q, *new_keys, *old_keys, *out, *part_out;
  float *lse, *part_lse;
  int32_t *slots, *kv_lens, *page_table, *range;
  void* workspace;
  uint64_t workspace_bytes;
} dev;

static void upload(void* device, const void* host, uint64_t bytes) {
  check(mla_copy(ctx, device, host, bytes, stream));
}

/* Stands in for the model: makes the key and the slot of one new token. */
static void stage_token(int row, int request, int position) {
  const float value = (float)position;
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  uint16_t key[D_QK];
  for (int col = 0; col < D_QK; ++col) key[col] = (uint16_t)(bits >> 16);
  const int32_t slot =
      position < 0 ? -1
                   : page_table[request][position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE;
  upload(dev.new_keys + (size_t)row * D_QK, key, sizeof key);
  upload(dev.slots + row, &slot, sizeof slot);
}

static void verify(int row, int width, int position) {
  uint16_t result = 0;
  check(mla_copy(ctx, &result, dev.out + (size_t)row * HEADS * width, sizeof result, stream));
  const float value = from_bf16(result);
  const float right = (float)position / 2;
  wrong_results += !(value >= 0.99F * right && value <= 1.01F * right);
}

static void append(int tokens) {
  mla_append_args args = MLA_APPEND_ARGS_INIT;
  args.cache = &cache;
  args.tokens = tokens;
  args.slots = dev.slots;
  args.keys = dev.new_keys;
  check(mla_cache_append(ctx, &args, stream));
}

/* `count` latent rows, in the expanded form. */
static mla_keys describe_keys(const uint16_t* rows, int count) {
  mla_keys keys = MLA_KEYS_INIT;
  keys.format = MLA_FORMAT_BF16;
  keys.kv_heads = keys.rope_heads = 1;
  keys.d_qk = NOPE + ROPE;
  keys.d_v = NOPE;
  keys.tokens = count;
  keys.k = keys.v = rows;
  keys.k_rope = rows + LATENT;
  keys.k_strides.token = keys.v_strides.token = keys.k_rope_strides.token = D_QK;
  return keys;
}

static mla_attention_args describe_prefill(int tokens, const mla_keys* keys) {
  mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
  args.batch = 1;
  args.heads = HEADS;
  args.q_len = tokens;
  args.q = dev.q;
  args.keys = keys;
  return args;
}

static void attend(int tokens, const uint16_t* rows, int count, mla_mask mask, void* out,
                   float* lse) {
  const mla_keys keys = describe_keys(rows, count);
  mla_attention_args args = describe_prefill(tokens, &keys);
  args.mask = mask;
  args.out = out;
  args.lse = lse;
  args.workspace = dev.workspace;
  args.workspace_bytes = dev.workspace_bytes;
  check(mla_prefill(ctx, &args, stream));
}

/* Reads CHUNK of a request's cached keys into dev.old_keys. */
static void gather(int request, int first) {
  const int32_t range[] = {first, 0, CHUNK};
  upload(dev.range, range, sizeof range);
  mla_gather_args args = MLA_GATHER_ARGS_INIT;
  args.batch = 1;
  args.cache = &cache;
  args.page_table = dev.page_table + (size_t)request * TABLE_LEN;
  args.page_table_len = TABLE_LEN;
  args.starts = dev.range;
  args.out_offsets = dev.range + 1;
  args.out_tokens = CHUNK;
  args.out = dev.old_keys;
  check(mla_cache_gather(ctx, &args, stream));
}

/* Folds dev.part_out into dev.out. */
static void merge(int tokens) {
  mla_states so_far = MLA_STATES_INIT;
  so_far.format = MLA_FORMAT_BF16;
  so_far.out = dev.out;
  so_far.lse = dev.lse;
  mla_states part = so_far;
  part.out = dev.part_out;
  part.lse = dev.part_lse;

  mla_merge_args args = MLA_MERGE_ARGS_INIT;
  args.batch = tokens;
  args.heads = HEADS;
  args.d_v = NOPE;
  args.inputs = 2;
  args.states = (const mla_states*[]){&so_far, &part};
  args.out = dev.out;
  args.lse = dev.lse;
  check(mla_merge(ctx, &args, stream));
}

static void prefill(int request) {
  for (int done = 0; done < prompt_lens[request]; done += CHUNK) {
    const int tokens = prompt_lens[request] - done < CHUNK ? prompt_lens[request] - done : CHUNK;
    for (int row = 0; row < tokens; ++row) stage_token(row, request, done + row);
    append(tokens);
    attend(tokens, dev.new_keys, tokens, MLA_MASK_CAUSAL, dev.out, dev.lse);
    for (int first = 0; first < done; first += CHUNK) {
      gather(request, first);
      attend(tokens, dev.old_keys, CHUNK, MLA_MASK_NONE, dev.part_out, dev.part_lse);
      merge(tokens);
    }
    for (int row = 0; row < tokens; ++row) verify(row, NOPE, done + row);
  }
}

static void queue_step(void) {
  check(mla_get_sched_meta(ctx, &decode, stream)); /* once; the next two, for each layer */
  append(BATCH);
  check(mla_decode(ctx, &decode, stream));
}

static void allocate(void) {
  static const uint16_t zeros[CHUNK][HEADS][D_QK];
  for (int page = 0; page < BATCH * TABLE_LEN; ++page)
    page_table[page % BATCH][page / BATCH] = page;
  cache.format = MLA_FORMAT_BF16;
  cache.num_pages = (int64_t)BATCH * TABLE_LEN;
  cache.page_size = PAGE_SIZE;
  cache.d_qk = D_QK;
  cache.data = on_device(NULL, sizeof(uint16_t[BATCH][TABLE_LEN][PAGE_SIZE][D_QK]));
  dev.q = on_device(zeros, sizeof zeros);
  dev.new_keys = on_device(NULL, sizeof(uint16_t[CHUNK][D_QK]));
  dev.old_keys = on_device(NULL, sizeof(uint16_t[CHUNK][D_QK]));
  dev.out = on_device(NULL, sizeof(uint16_t[CHUNK][HEADS][LATENT]));
  dev.part_out = on_device(NULL, sizeof(uint16_t[CHUNK][HEADS][NOPE]));
  dev.lse = on_device(NULL, sizeof(float[CHUNK][HEADS]));
  dev.part_lse = on_device(NULL, sizeof(float[CHUNK][HEADS]));
  dev.slots = on_device(NULL, sizeof(int32_t[CHUNK]));
  dev.kv_lens = on_device(NULL, sizeof(int32_t[BATCH]));
  dev.range = on_device(NULL, sizeof(int32_t[3]));
  dev.page_table = on_device(page_table, sizeof page_table);
}

int main(void) {
  check(mla_context_create(NULL, &ctx));
  check(mla_stream_create(ctx, &stream));
  mla_device_info device = MLA_DEVICE_INFO_INIT;
  check(mla_get_device_info(ctx, &device));
  allocate();

  decode.batch = BATCH;
  decode.heads = HEADS;
  decode.q = dev.q;
  decode.cache = &cache;
  decode.kv_lens = dev.kv_lens;
  decode.page_table = dev.page_table;
  decode.page_table_len = TABLE_LEN;
  decode.out = dev.out;
  mla_call_info info = MLA_CALL_INFO_INIT;
  check(mla_decode_query(ctx, &decode, &info));
  decode.plan = on_device(NULL, decode.plan_bytes = info.plan_bytes);
  /* One workspace serves both calls, if it has the larger of their sizes. */
  dev.workspace_bytes = info.workspace_bytes;
  const mla_keys keys = describe_keys(dev.new_keys, CHUNK);
  const mla_attention_args largest = describe_prefill(CHUNK, &keys);
  check(mla_prefill_query(ctx, &largest, &info));
  if (info.workspace_bytes > dev.workspace_bytes) dev.workspace_bytes = info.workspace_bytes;
  decode.workspace_bytes = dev.workspace_bytes;
  decode.workspace = dev.workspace = on_device(NULL, dev.workspace_bytes);

  for (int request = 0; request < BATCH; ++request) prefill(request);

  for (int step = 0; step < STEPS; ++step) {
    int32_t kv_lens[BATCH];
    for (int request = 0; request < BATCH; ++request) {
      kv_lens[request] = prompt_lens[request] > 0 ? prompt_lens[request] + step + 1 : 0;
      stage_token(request, request, kv_lens[request] - 1);
    }
    upload(dev.kv_lens, kv_lens, sizeof kv_lens);
    run_step(queue_step, stream, device.backend);
    for (int request = 0; request < BATCH; ++request)
      verify(request, LATENT, kv_lens[request] > 0 ? kv_lens[request] - 1 : 0);
  }
  return report(&device, stream, wrong_results);
}
