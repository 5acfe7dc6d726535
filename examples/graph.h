/* Runs a step as a graph, in a program built with -DWITH_CUDA and the CUDA runtime. */
#ifndef MLA_EXAMPLE_GRAPH_H
#define MLA_EXAMPLE_GRAPH_H

#include "example.h"
#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

/* Captures what `queue` puts on the stream the first time, and replays that every time. */
static inline void run_step(void (*queue)(void), void* stream, mla_backend backend) {
#ifdef WITH_CUDA
  static cudaGraphExec_t step;
  if (backend == MLA_BACKEND_CUDA) {
    if (!step) {
      cudaGraph_t graph = NULL;
      if (cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)) abort();
      queue();
      if (cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&step, graph, 0)) abort();
      cudaGraphDestroy(graph);
    }
    if (cudaGraphLaunch(step, stream)) abort();
    return;
  }
#endif
  (void)stream;
  (void)backend;
  queue();
}

#endif
