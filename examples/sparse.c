/* Decode steps of DeepSeek Sparse Attention: append to both caches, select, and attend, as one
 * graph. Each step is checked against plain loops in double precision.
 *
 * There is no model. The values are random eighths, which every format here holds exactly.
 */
#include <math.h>
#include <mla/select.h>
#include <string.h>

#include "graph.h"

enum { HEADS = 16, D_QK = 576, D_V = 512, INDEX_HEADS = 64, INDEX_D = 128, TOPK = 128 };
enum { BATCH = 2, PAGE_SIZE = 64, TABLE_LEN = 8, PAGES = BATCH * TABLE_LEN, STEPS = 4 };
enum { MAX_LEN = TABLE_LEN * PAGE_SIZE };

static int32_t kv_lens[BATCH];
static int32_t page_table[BATCH][TABLE_LEN];
static float keys[BATCH][MAX_LEN][D_QK], index_keys[BATCH][MAX_LEN][INDEX_D];
static float q[BATCH][HEADS][D_QK], index_q[BATCH][INDEX_HEADS][INDEX_D];
static float weights[BATCH][INDEX_HEADS];

static void* stream;
static mla_cache cache = MLA_CACHE_INIT, index_cache = MLA_CACHE_INIT;
static mla_append_args append = MLA_APPEND_ARGS_INIT, index_append = MLA_APPEND_ARGS_INIT;
static mla_select_args select_args = MLA_SELECT_ARGS_INIT;
static mla_selection selection = MLA_SELECTION_INIT;
static mla_attention_args decode = MLA_ATTENTION_ARGS_INIT;

static void queue_appends(void) {
  check(mla_cache_append(ctx, &append, stream));
  check(mla_cache_append(ctx, &index_append, stream));
}

static void queue_step(void) {
  queue_appends();
  check(mla_select(ctx, &select_args, stream));
  check(mla_decode(ctx, &decode, stream));
}

static void describe_caches(void) {
  for (int page = 0; page < PAGES; ++page) page_table[page % BATCH][page / BATCH] = page;
  cache.format = MLA_FORMAT_FP8_656;
  index_cache.format = MLA_FORMAT_FP8_132;
  cache.num_pages = index_cache.num_pages = PAGES;
  cache.page_size = index_cache.page_size = PAGE_SIZE;
  cache.data = on_device(NULL, sizeof(char[PAGES][PAGE_SIZE][656]));
  index_cache.data = on_device(NULL, sizeof(char[PAGES][PAGE_SIZE][132]));

  append.cache = &cache;
  index_append.cache = &index_cache;
  append.tokens = index_append.tokens = BATCH;
  append.slots = index_append.slots = on_device(NULL, sizeof(int32_t[BATCH]));
  append.keys = on_device(NULL, sizeof(uint16_t[BATCH][D_QK]));
  index_append.keys = on_device(NULL, sizeof(uint16_t[BATCH][INDEX_D]));
}

static void describe_step(void) {
  select_args.batch = BATCH;
  select_args.heads = INDEX_HEADS;
  select_args.q_format = MLA_FORMAT_E4M3;
  select_args.q = on_device(NULL, sizeof(uint8_t[BATCH][INDEX_HEADS][INDEX_D]));
  select_args.weights = on_device(NULL, sizeof weights);
  select_args.cache = &index_cache;
  select_args.kv_lens = on_device(NULL, sizeof kv_lens);
  select_args.page_table = on_device(page_table, sizeof page_table);
  select_args.page_table_len = TABLE_LEN;
  select_args.topk = TOPK;
  select_args.indices = on_device(NULL, sizeof(int32_t[BATCH][TOPK]));

  /* The lists hold slots, and both caches have the same pages. */
  selection.topk = TOPK;
  selection.indices = select_args.indices;
  decode.batch = BATCH;
  decode.heads = HEADS;
  decode.softmax_scale = 0.25F;
  decode.q = on_device(NULL, sizeof(uint16_t[BATCH][HEADS][D_QK]));
  decode.cache = &cache;
  decode.selection = &selection;
  decode.out = on_device(NULL, sizeof(uint16_t[BATCH][HEADS][D_V]));

  /* The calls follow each other on one stream, so they can share a workspace. */
  mla_call_info first = MLA_CALL_INFO_INIT;
  mla_call_info second = MLA_CALL_INFO_INIT;
  check(mla_select_query(ctx, &select_args, &first));
  check(mla_decode_query(ctx, &decode, &second));
  select_args.workspace_bytes = decode.workspace_bytes =
      first.workspace_bytes > second.workspace_bytes ? first.workspace_bytes
                                                     : second.workspace_bytes;
  select_args.workspace = decode.workspace = on_device(NULL, decode.workspace_bytes);
  printf("%s, then %s\n", first.kernel, second.kernel);
}

static void upload(const void* device, uint64_t offset, const void* host, uint64_t bytes) {
  /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): every array has been allocated */
  check(mla_copy(ctx, (char*)device + offset, host, bytes, stream));
}

/* Stands in for the model: fills `values`, and row `row` of a device array in the given format. */
static void draw(float* values, int count, mla_format format, const void* device, int row) {
  static const uint8_t e4m3_eighths[] = {0, 0x20, 0x28, 0x2c, 0x30, 0x32, 0x34, 0x36};
  static uint32_t random = 1;
  uint16_t halves[D_QK];
  uint8_t codes[D_QK];
  for (int i = 0; i < count; ++i) {
    random = random * 1664525U + 1013904223U;
    const int eighths = (int)(random >> 16) % 15 - 7;
    values[i] = (float)eighths / 8;
    uint32_t bits = 0;
    memcpy(&bits, &values[i], sizeof bits);
    halves[i] = (uint16_t)(bits >> 16);
    codes[i] = (uint8_t)(e4m3_eighths[abs(eighths)] | (eighths < 0 ? 0x80 : 0));
  }
  const uint64_t at = (uint64_t)row * count;
  if (format == MLA_FORMAT_FP32) upload(device, 4 * at, values, 4 * (uint64_t)count);
  if (format == MLA_FORMAT_BF16) upload(device, 2 * at, halves, 2 * (uint64_t)count);
  if (format == MLA_FORMAT_E4M3) upload(device, at, codes, count);
}

/* Gives a request its next key, or leaves it out of the appends. */
static void stage_key(int request, int grows) {
  const int at = kv_lens[request];
  const int32_t slot =
      grows ? page_table[request][at / PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE : -1;
  upload(append.slots, request * sizeof slot, &slot, sizeof slot);
  draw(keys[request][at], D_QK, MLA_FORMAT_BF16, append.keys, request);
  draw(index_keys[request][at], INDEX_D, MLA_FORMAT_BF16, index_append.keys, request);
  kv_lens[request] += grows;
}

static void stage_queries(int request) {
  draw(weights[request], INDEX_HEADS, MLA_FORMAT_FP32, select_args.weights, request);
  for (int head = 0; head < INDEX_HEADS; ++head)
    draw(index_q[request][head], INDEX_D, MLA_FORMAT_E4M3, select_args.q,
         request * INDEX_HEADS + head);
  for (int head = 0; head < HEADS; ++head)
    draw(q[request][head], D_QK, MLA_FORMAT_BF16, decode.q, request * HEADS + head);
}

static double dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += (double)a[i] * b[i];
  return sum;
}

static void choose(int request, int* is_chosen) {
  double scores[MAX_LEN] = {0};
  for (int key = 0; key < kv_lens[request]; ++key) {
    for (int head = 0; head < INDEX_HEADS; ++head)
      scores[key] += weights[request][head] *
                     fmax(dot(index_q[request][head], index_keys[request][key], INDEX_D), 0);
  }
  for (int key = 0; key < kv_lens[request]; ++key) {
    int better = 0;
    for (int other = 0; other < kv_lens[request]; ++other)
      better += scores[other] > scores[key] || (scores[other] == scores[key] && other < key);
    is_chosen[key] = better < TOPK;
  }
}

/* ||out - reference|| / ||reference|| */
static double error_of(int request) {
  int is_chosen[MAX_LEN] = {0};
  choose(request, is_chosen);
  uint16_t out[HEADS][D_V];
  check(mla_copy(ctx, out, (char*)decode.out + request * sizeof out, sizeof out, stream));
  double errors = 0;
  double norm = 0;
  for (int head = 0; head < HEADS; ++head) {
    double sums[D_V] = {0};
    double total = 0;
    for (int key = 0; key < kv_lens[request]; ++key) {
      const double weight = is_chosen[key] * exp(decode.softmax_scale *
                                                 dot(q[request][head], keys[request][key], D_QK));
      total += weight;
      for (int col = 0; col < D_V; ++col) sums[col] += weight * keys[request][key][col];
    }
    for (int col = 0; col < D_V; ++col) {
      errors += pow(from_bf16(out[head][col]) - sums[col] / total, 2);
      norm += pow(sums[col] / total, 2);
    }
  }
  return sqrt(errors / norm);
}

int main(void) {
  check(mla_context_create(NULL, &ctx));
  check(mla_stream_create(ctx, &stream));
  mla_device_info device = MLA_DEVICE_INFO_INIT;
  check(mla_get_device_info(ctx, &device));
  describe_caches();
  describe_step();

  /* The second request passes TOPK keys on the way. */
  const int prompt_lens[BATCH] = {400, TOPK - 2};
  for (int at = 0; at < prompt_lens[0]; ++at) {
    for (int request = 0; request < BATCH; ++request) stage_key(request, at < prompt_lens[request]);
    queue_appends();
  }

  int wrong_results = 0;
  for (int step = 0; step < STEPS; ++step) {
    for (int request = 0; request < BATCH; ++request) {
      stage_key(request, 1);
      stage_queries(request);
    }
    upload(select_args.kv_lens, 0, kv_lens, sizeof kv_lens);
    run_step(queue_step, stream, device.backend);
    for (int request = 0; request < BATCH; ++request) {
      const double error = error_of(request);
      printf("step %d, %d keys: error %.1e\n", step, kv_lens[request], error);
      wrong_results += !(error <= 4e-3);
    }
  }
  return report(&device, stream, wrong_results);
}
