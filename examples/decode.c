/* One decode step for two requests, on the GPU if there is one. It needs no vendor header.
 *   cc decode.c $(pkg-config --cflags --libs mla)
 */
#include "example.h"

enum { BATCH = 2, HEADS = 16, D_QK = 576, D_V = 512, PAGES = 3, PAGE_SIZE = 64 };
enum { BF16_ONE = 0x3f80, BF16_TWO = 0x4000, BF16_THREE = 0x4040 };

int main(void) {
  /* Page p holds the value p + 1. Zero queries weigh all keys alike, so outputs are means. */
  static uint16_t q[BATCH][HEADS][D_QK], pages[PAGES][PAGE_SIZE * D_QK], out[BATCH][HEADS][D_V];
  const uint16_t values[PAGES] = {BF16_ONE, BF16_TWO, BF16_THREE};
  for (int p = 0; p < PAGES; ++p) {
    for (int i = 0; i < PAGE_SIZE * D_QK; ++i) pages[p][i] = values[p];
  }
  const int32_t kv_lens[BATCH] = {128, 10};
  const int32_t page_table[BATCH][2] = {{2, 0}, {0, -1}};

  check(mla_context_create(NULL, &ctx));

  mla_cache cache = MLA_CACHE_INIT;
  cache.format = MLA_FORMAT_BF16;
  cache.num_pages = PAGES;
  cache.page_size = PAGE_SIZE;
  cache.d_qk = D_QK;
  cache.d_v = D_V;
  cache.data = on_device(pages, sizeof pages);

  mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
  args.batch = BATCH;
  args.heads = HEADS;
  args.q = on_device(q, sizeof q);
  args.cache = &cache;
  args.kv_lens = on_device(kv_lens, sizeof kv_lens);
  args.page_table = on_device(page_table, sizeof page_table);
  args.page_table_len = 2;
  args.out = on_device(NULL, sizeof out);

  mla_call_info info = MLA_CALL_INFO_INIT;
  check(mla_decode_query(ctx, &args, &info));
  args.plan = on_device(NULL, args.plan_bytes = info.plan_bytes);
  args.workspace = on_device(NULL, args.workspace_bytes = info.workspace_bytes);

  check(mla_get_sched_meta(ctx, &args, NULL)); /* once a step */
  check(mla_decode(ctx, &args, NULL));         /* once a layer */
  check(mla_copy(ctx, out, args.out, sizeof out, NULL));

  const int right = out[0][0][0] == BF16_TWO && out[1][HEADS - 1][D_V - 1] == BF16_ONE;
  printf("%s gave %s\n", info.kernel, right ? "the means 2 and 1" : "a wrong result");
  finish();
  return !right;
}
