/* All that a DeepSeek V4 layer with a compression ratio of 4 does between its projections: five
 * calls, which a decode step replays as one graph.
 *
 * There is no model, so the projections' results are random. As a check, the last token must get
 * the same output from decode steps as from one prefill of the whole sequence.
 */
#include <math.h>
#include <mla/prepare.h>
#include <mla/select.h>
#include <stddef.h>

#include "graph.h"

enum { RANK = 1024, HEADS = 16, D = 512, D_ROPE = 64, INDEX_HEADS = 16, INDEX_D = 128 };
enum { RATIO = 4, RING = 2 * RATIO, WINDOW = 128, TOPK = 32, GROUP = 128 };
enum { PAGE_SIZE = 64, PAGES = 4, TOKENS = 200, DECODE_STEPS = 10 };

/* One token's share of every projection, in bf16. */
typedef struct {
  uint16_t latent[RANK], key[D];
  uint16_t values[2 * D], gates[2 * D], index_values[2 * INDEX_D], index_gates[2 * INDEX_D];
  uint16_t head_weights[INDEX_HEADS];
  uint16_t q[HEADS][D], index_q[INDEX_HEADS][INDEX_D]; /* these two follow from the latent */
} projected;
enum { STRIDE = sizeof(projected) / sizeof(uint16_t) };

static projected sequence[TOKENS];
static char* inputs; /* device: the step's tokens */
static void* stream;

static mla_cache window = MLA_CACHE_INIT, entries = MLA_CACHE_INIT, index_keys = MLA_CACHE_INIT;
static mla_pool pool, index_pool;
static mla_transform latent, key, entry, index_key, q, index_q, output;
static mla_prepare_args prepare = MLA_PREPARE_ARGS_INIT;
static mla_select_args select_args = MLA_SELECT_ARGS_INIT;
static mla_selection selection = MLA_SELECTION_INIT;
static mla_second_cache second = MLA_SECOND_CACHE_INIT;
static mla_attention_args attention = MLA_ATTENTION_ARGS_INIT;

static void queue_prepare(const mla_transform* const* transforms, int count) {
  prepare.transforms = transforms;
  prepare.count = count;
  check(mla_prepare(ctx, &prepare, stream));
}

static void queue_step(void) {
  /* The hidden state's projections would come here... */
  queue_prepare((const mla_transform*[]){&latent, &key, &entry, &index_key}, 4);
  /* ...and those of the normalized latent here. */
  queue_prepare((const mla_transform*[]){&q, &index_q}, 2);
  check(mla_select(ctx, &select_args, stream));
  check((attention.q_len == 1 ? mla_decode : mla_prefill)(ctx, &attention, stream));
  queue_prepare((const mla_transform*[]){&output}, 1);
}

static void upload(const void* device, const void* host, uint64_t bytes) {
  check(mla_copy(ctx, (void*)device, host, bytes, stream));
}

static void describe_cache(mla_cache* cache, mla_format format, int token_bytes) {
  cache->format = format;
  cache->num_pages = PAGES;
  cache->page_size = PAGE_SIZE;
  cache->data = on_device(NULL, (uint64_t)PAGES * PAGE_SIZE * token_bytes);
}

/* Normalizes and turns the rows that lie `offset` bytes into each token's projections. A model
 * would also set norm_weight. */
static mla_transform transform_at(size_t offset, int heads, int width) {
  mla_transform t = MLA_TRANSFORM_INIT;
  t.heads = heads;
  t.width = width;
  t.values = inputs + offset;
  t.strides.token = STRIDE;
  t.norm = MLA_NORM_RMS;
  t.turn = MLA_TURN_LAST;
  return t;
}

/* Pools each four tokens, and the four before them, into one entry of a cache. */
static void compress(mla_transform* t, mla_pool* own, size_t gates_offset, const mla_cache* cache) {
  const int32_t state_index = 0;
  *own = (mla_pool)MLA_POOL_INIT;
  own->overlap = own->states = own->batch = 1;
  own->gates = inputs + gates_offset;
  own->gates_stride = STRIDE;
  own->ring = RING;
  own->state = on_device(NULL, sizeof(float[RING][2][2]) * t->width);
  own->state_indices = on_device(&state_index, sizeof state_index);
  t->ratio = RATIO;
  t->pool = own;
  t->cache = cache;
}

static void describe_keys(void) {
  static float cos_sin[TOKENS][D_ROPE];
  for (int position = 0; position < TOKENS; ++position) {
    for (int pair = 0; pair < D_ROPE / 2; ++pair) {
      const double angle = position * pow(1.6e5, -2.0 * pair / D_ROPE);
      cos_sin[position][pair] = (float)cos(angle);
      cos_sin[position][D_ROPE / 2 + pair] = (float)sin(angle);
    }
  }
  prepare.cos_sin = on_device(cos_sin, sizeof cos_sin);
  prepare.max_positions = TOKENS;
  prepare.d_rope = D_ROPE;
  prepare.positions = on_device(NULL, sizeof(int32_t[TOKENS]));

  describe_cache(&window, MLA_FORMAT_FP8_584, 584);
  describe_cache(&entries, MLA_FORMAT_FP8_584, 584);
  describe_cache(&index_keys, MLA_FORMAT_FP8_132, 132);
  key = transform_at(offsetof(projected, key), 1, D);
  key.cache = &window;
  key.slots = prepare.positions; /* since the one request has the pages in order */
  entry = transform_at(offsetof(projected, values), 1, D);
  compress(&entry, &pool, offsetof(projected, gates), &entries);
  index_key = transform_at(offsetof(projected, index_values), 1, INDEX_D);
  compress(&index_key, &index_pool, offsetof(projected, index_gates), &index_keys);
  index_key.hadamard = INDEX_D;
  entry.slots = index_key.slots = on_device(NULL, sizeof(int32_t[TOKENS]));
}

static void describe_queries(void) {
  latent = transform_at(offsetof(projected, latent), 1, RANK);
  latent.turn = MLA_TURN_NONE;
  latent.out = on_device(NULL, sizeof(uint16_t[TOKENS][RANK]));
  q = transform_at(offsetof(projected, q), HEADS, D);
  q.out = on_device(NULL, sizeof(uint16_t[TOKENS][HEADS][D]));

  /* With no array for them, the index queries' scales go into their weights. */
  index_q = transform_at(offsetof(projected, index_q), INDEX_HEADS, INDEX_D);
  index_q.norm = MLA_NORM_NONE;
  index_q.hadamard = INDEX_D;
  index_q.out_format = MLA_FORMAT_E4M3;
  index_q.out = on_device(NULL, sizeof(uint8_t[TOKENS][INDEX_HEADS][INDEX_D]));
  index_q.head_weights = inputs + offsetof(projected, head_weights);
  index_q.head_weights_stride = STRIDE;
  index_q.head_factor = 1 / sqrtf(INDEX_HEADS * INDEX_D);
  index_q.folded = on_device(NULL, sizeof(float[TOKENS][INDEX_HEADS]));
}

static void describe_attention(void) {
  const int32_t page_table[PAGES] = {0, 1, 2, 3};
  select_args.batch = attention.batch = 1;
  select_args.q_len = attention.q_len = TOKENS;
  select_args.kv_lens = attention.kv_lens = on_device(NULL, sizeof(int32_t));
  select_args.page_table = attention.page_table = on_device(page_table, sizeof page_table);
  select_args.page_table_len = attention.page_table_len = PAGES;

  select_args.heads = INDEX_HEADS;
  select_args.q_format = MLA_FORMAT_E4M3;
  select_args.q = index_q.out;
  select_args.weights = index_q.folded;
  select_args.cache = &index_keys;
  select_args.mask = MLA_MASK_CAUSAL;
  select_args.ratio = RATIO;
  select_args.topk = selection.topk = TOPK;
  selection.indices = select_args.indices = on_device(NULL, sizeof(int32_t[TOKENS][TOPK]));
  selection.token_lengths = select_args.counts = on_device(NULL, sizeof(int32_t[TOKENS]));

  /* The window needs no list. A layer with no indexer would set second.ratio, and no selection. */
  second.cache = &entries;
  second.selection = &selection;
  attention.heads = HEADS;
  attention.q = q.out;
  attention.cache = &window;
  attention.mask = MLA_MASK_WINDOW;
  attention.window_left = WINDOW - 1;
  attention.second = &second;
  attention.out = on_device(NULL, sizeof(uint16_t[TOKENS][HEADS][D]));

  /* A workspace for the longest step serves the shorter ones, and both calls in turn. */
  mla_call_info scoring = MLA_CALL_INFO_INIT;
  mla_call_info attending = MLA_CALL_INFO_INIT;
  check(mla_select_query(ctx, &select_args, &scoring));
  check(mla_prefill_query(ctx, &attention, &attending));
  select_args.workspace_bytes = attention.workspace_bytes =
      scoring.workspace_bytes + attending.workspace_bytes;
  select_args.workspace = attention.workspace = on_device(NULL, attention.workspace_bytes);

  output = (mla_transform)MLA_TRANSFORM_INIT;
  output.heads = HEADS;
  output.width = D;
  output.values = attention.out;
  output.turn = MLA_TURN_LAST;
  output.inverse = 1;
  output.out_format = MLA_FORMAT_E4M3;
  output.group_size = GROUP;
  output.out = on_device(NULL, sizeof(uint8_t[TOKENS][HEADS][D]));
  output.scales = on_device(NULL, sizeof(float[TOKENS][HEADS][D / GROUP]));
}

/* Puts `count` tokens of the sequence, from `first`, where the next step reads them. */
static void stage(int first, int count) {
  int32_t positions[TOKENS];
  int32_t entry_slots[TOKENS];
  for (int i = 0; i < count; ++i) {
    positions[i] = first + i;
    entry_slots[i] = positions[i] / RATIO; /* only a group's last token writes there */
  }
  const int32_t length = first + count;
  upload(inputs, &sequence[first], count * sizeof(projected));
  upload(prepare.positions, positions, count * sizeof(int32_t));
  upload(entry.slots, entry_slots, count * sizeof(int32_t));
  upload(attention.kv_lens, &length, sizeof length);
  prepare.tokens = select_args.q_len = attention.q_len = count;
}

/* Dequantizes the output of the step's last token. */
static void read_output(double values[HEADS * D]) {
  static uint8_t codes[HEADS * D];
  static float scales[HEADS * D / GROUP];
  const int64_t last = prepare.tokens - 1;
  check(mla_copy(ctx, codes, (char*)output.out + last * sizeof codes, sizeof codes, stream));
  check(mla_copy(ctx, scales, (char*)output.scales + last * sizeof scales, sizeof scales, stream));
  for (int i = 0; i < HEADS * D; ++i) {
    const int exponent = codes[i] >> 3 & 15;
    const double magnitude =
        exponent > 0 ? ldexp(8 + (codes[i] & 7), exponent - 10) : ldexp(codes[i] & 7, -9);
    values[i] = (codes[i] < 128 ? magnitude : -magnitude) * scales[i / GROUP];
  }
}

int main(void) {
  check(mla_context_create(NULL, &ctx));
  check(mla_stream_create(ctx, &stream));
  mla_device_info device = MLA_DEVICE_INFO_INIT;
  check(mla_get_device_info(ctx, &device));

  /* Each value has a random sign, and a magnitude from 1/4 to 4. */
  static uint16_t halves[TOKENS * STRIDE];
  uint32_t random = 1;
  for (int i = 0; i < TOKENS * STRIDE; ++i) {
    random = random * 1664525U + 1013904223U;
    halves[i] = (uint16_t)(0x3e80 + (random >> 16 & 0x81ff));
  }
  memcpy(sequence, halves, sizeof sequence);
  inputs = on_device(NULL, sizeof sequence);
  describe_keys();
  describe_queries();
  describe_attention();

  static double decoded[HEADS * D];
  stage(0, TOKENS - DECODE_STEPS);
  queue_step();
  for (int position = TOKENS - DECODE_STEPS; position < TOKENS; ++position) {
    stage(position, 1);
    run_step(queue_step, stream, device.backend);
  }
  read_output(decoded);

  static double prefilled[HEADS * D];
  stage(0, TOKENS);
  queue_step();
  read_output(prefilled);

  double errors = 0;
  double norm = 0;
  for (int i = 0; i < HEADS * D; ++i) {
    errors += pow(decoded[i] - prefilled[i], 2);
    norm += pow(prefilled[i], 2);
  }
  /* The two round their sums differently, which moves a few values to the next e4m3 code. */
  printf("decode differs from prefill by %.1e\n", sqrt(errors / norm));
  return report(&device, stream, !(sqrt(errors / norm) <= 3e-2));
}
