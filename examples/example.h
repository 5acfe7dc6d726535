/* What the examples share. */
#ifndef MLA_EXAMPLE_H
#define MLA_EXAMPLE_H

#include <mla/mla.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_BUFFERS = 32 };

static mla_context* ctx;
static void* buffers[MAX_BUFFERS];
static int buffer_count;

static inline void check(mla_status status) {
  if (status == MLA_OK) return;
  (void)fprintf(stderr, "%s: %s\n", mla_status_name(status), mla_last_error());
  exit(1);
}

/* Device memory until finish(), filled from `host` unless that is NULL. */
static inline void* on_device(const void* host, uint64_t bytes) {
  if (buffer_count == MAX_BUFFERS) abort();
  void** device = &buffers[buffer_count++];
  check(mla_malloc(ctx, bytes, device));
  if (host) check(mla_copy(ctx, *device, host, bytes, NULL));
  return *device;
}

static inline void finish(void) {
  while (buffer_count > 0) check(mla_free(ctx, buffers[--buffer_count]));
  mla_context_destroy(ctx);
}

#endif
