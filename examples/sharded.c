/* Context parallelism. The pages of one long request are dealt to the ranks in turn. Each rank
 * attends to its own, and all exchange their results and merge them. Each then checks that against
 * attending to all the keys alone.
 *   mpicc sharded.c $(pkg-config --cflags --libs mla) -lm && mpirun -n 4 ./a.out
 */
#include <math.h>
#include <mpi.h>
#include <string.h>

#include "example.h"

enum { KEYS = 8193, Q_LEN = 2, HEADS = 16, D_QK = 576, D_V = 512, PAGE_SIZE = 64 };
enum { PAGES = (KEYS + PAGE_SIZE - 1) / PAGE_SIZE, ROWS = Q_LEN * HEADS };

/* Attention over some of the keys. All ranks' states travel in one exchange. */
typedef struct {
  uint16_t out[ROWS * D_V];
  float lse[ROWS];
} state;

/* bf16 from -2 to 2, the same on every rank. */
static void fill(uint16_t* row, uint32_t seed) {
  for (int col = 0; col < D_QK; ++col) {
    uint32_t bits = (seed * D_QK + col) * 0x9e3779b1U;
    bits = (bits ^ bits >> 15) * 0x85ebca6bU;
    const float value = (float)(bits >> 16) / 16384 - 2;
    memcpy(&bits, &value, sizeof bits);
    row[col] = (uint16_t)(bits >> 16);
  }
}

/* Over one rank's pages. The result is on the device. */
static state* attend(int rank, int ranks) {
  static uint16_t q[ROWS][D_QK], keys[PAGES * PAGE_SIZE][D_QK];
  int32_t table[PAGES], length = 0;
  const int32_t total = KEYS;
  for (int row = 0; row < ROWS; ++row) fill(q[row], KEYS + row);
  for (int page = 0; page < PAGES; ++page) table[page] = page;
  for (int key = 0; key < KEYS; ++key) {
    if (key / PAGE_SIZE % ranks == rank) fill(keys[length++], key);
  }

  mla_cache cache = MLA_CACHE_INIT;
  cache.format = MLA_FORMAT_BF16;
  cache.num_pages = (PAGES + ranks - 1) / ranks;
  cache.page_size = PAGE_SIZE;
  cache.d_qk = D_QK;
  cache.data = on_device(keys, cache.num_pages * PAGE_SIZE * sizeof keys[0]);

  /* Says where this rank's keys stand in the sequence, for the causal mask. */
  mla_partition partition = MLA_PARTITION_INIT;
  partition.ranks = ranks;
  partition.rank = rank;
  partition.run = PAGE_SIZE;
  partition.total_lens = on_device(&total, sizeof total);

  state* result = on_device(NULL, sizeof(state));
  mla_attention_args args = MLA_ATTENTION_ARGS_INIT;
  args.batch = 1;
  args.q_len = Q_LEN;
  args.heads = HEADS;
  args.mask = MLA_MASK_CAUSAL;
  args.softmax_scale = 0.1F;
  args.q = on_device(q, sizeof q);
  args.cache = &cache;
  args.partition = ranks > 1 ? &partition : NULL;
  args.kv_lens = on_device(&length, sizeof length);
  args.page_table = on_device(table, sizeof table);
  args.page_table_len = cache.num_pages;
  args.out = result->out;
  args.lse = result->lse;

  mla_call_info info = MLA_CALL_INFO_INIT;
  check(mla_decode_query(ctx, &args, &info));
  args.workspace = on_device(NULL, args.workspace_bytes = info.workspace_bytes);
  check(mla_decode(ctx, &args, NULL));
  return result;
}

/* Through the host, which any MPI can do. NCCL, RCCL or a GPU-aware MPI needs neither copy. */
static state* all_gather(const state* own, int rank, int ranks) {
  state* all = calloc(ranks, sizeof(state));
  if (!all) abort();
  check(mla_copy(ctx, &all[rank], own, sizeof(state), NULL));
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, all, sizeof(state), MPI_BYTE, MPI_COMM_WORLD);
  state* gathered = on_device(all, ranks * sizeof(state));
  free(all);
  return gathered;
}

static state* merge(const state* all, int ranks) {
  mla_states states = MLA_STATES_INIT;
  states.format = MLA_FORMAT_BF16;
  states.count = ranks;
  states.out = all->out;
  states.out_step = sizeof(state) / sizeof(uint16_t);
  states.lse = all->lse;
  states.lse_step = sizeof(state) / sizeof(float);
  const mla_states* inputs[] = {&states};

  state* merged = on_device(NULL, sizeof(state));
  mla_merge_args args = MLA_MERGE_ARGS_INIT;
  args.batch = 1;
  args.q_len = Q_LEN;
  args.heads = HEADS;
  args.d_v = D_V;
  args.inputs = 1;
  args.states = inputs;
  args.out = merged->out;
  args.lse = merged->lse;
  check(mla_merge(ctx, &args, NULL));
  return merged;
}

static int agree(const state* merged, const state* alone, int rank) {
  static state got, wanted;
  check(mla_copy(ctx, &got, merged, sizeof got, NULL));
  check(mla_copy(ctx, &wanted, alone, sizeof wanted, NULL));
  double error = 0, norm = 0, lse_error = 0;
  for (int i = 0; i < ROWS * D_V; ++i) {
    error += pow(from_bf16(got.out[i]) - from_bf16(wanted.out[i]), 2);
    norm += pow(from_bf16(wanted.out[i]), 2);
  }
  for (int row = 0; row < ROWS; ++row) lse_error += fabsf(got.lse[row] - wanted.lse[row]) / ROWS;
  error = sqrt(error / norm);
  printf("rank %d differs from one rank by %.1e, and in its LSE by %.1e\n", rank, error, lse_error);
  return error < 4e-3 && lse_error < 1e-5;
}

int main(int argc, char** argv) {
  int rank = 0, ranks = 0;
  int32_t devices = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  check(mla_get_device_count(MLA_BACKEND_AUTO, &devices));
  mla_context_args options = MLA_CONTEXT_ARGS_INIT;
  options.device = rank % devices;
  check(mla_context_create(&options, &ctx));

  const state* merged = merge(all_gather(attend(rank, ranks), rank, ranks), ranks);
  const int right = agree(merged, attend(0, 1), rank);
  finish();
  MPI_Finalize();
  return !right;
}
