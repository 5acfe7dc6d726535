/* What the examples share. */
#ifndef MLA_EXAMPLE_H
#define MLA_EXAMPLE_H

#include <mla/mla.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static inline float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline void finish(void) {
  while (buffer_count > 0) check(mla_free(ctx, buffers[--buffer_count]));
  mla_context_destroy(ctx);
}

/* Says how it went, destroys the stream and all else, and returns the exit status. */
static inline int report(const mla_device_info* device, void* stream, int wrong_results) {
  uint32_t faults = 0;
  check(mla_get_faults(ctx, &faults));
  printf("%s: %d wrong results, faults %#x\n", device->name, wrong_results, (unsigned)faults);
  check(mla_stream_destroy(ctx, stream));
  finish();
  return wrong_results != 0 || faults != 0;
}

#endif
