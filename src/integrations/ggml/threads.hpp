// Runs libmla's CPU work on ggml's own threads, so that no second pool competes for the cores.
#pragma once

#include <ggml-cpp.h>
#include <mla/mla.h>

#include <map>
#include <memory>

namespace mla::ggml {

// Whether ggml's CPU back end has its threads from OpenMP. Only then do all its instances share
// them.
bool shares_threads();

// Throws std::runtime_error with libmla's message if a call failed.
void check(mla_status status);

// The tasks of a job run as a custom operator, in a graph for a CPU back end of ggml's.
class Threads {
 public:
  Threads();
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;

  void set_count(int count) { count_ = count; }

  // Returns a context that runs on the present number of threads.
  mla_context* context();

  // Throws if ggml failed to run a job since the last call.
  void check_jobs();

 private:
  using Context = std::unique_ptr<mla_context, decltype(&mla_context_destroy)>;

  static void run_job(void* self, int32_t tasks, mla_task run, void* job);
  static void run_share(ggml_tensor* node, int thread, int threads, void* self);

  ggml_backend_ptr cpu_;
  ggml_backend_set_n_threads_t set_threads_;
  ggml_context_ptr graph_memory_;
  ggml_cgraph* graph_;
  int count_ = GGML_DEFAULT_N_THREADS;
  // By thread count, since llama.cpp alternates between one for prompts and one for generation.
  std::map<int, Context> contexts_;

  int32_t tasks_ = 0;
  mla_task run_ = nullptr;
  void* job_ = nullptr;
  bool has_failed_ = false;
};

}  // namespace mla::ggml
