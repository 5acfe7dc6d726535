#include "src/integrations/ggml/threads.hpp"

#include <stdexcept>
#include <string_view>
#include <utility>

namespace mla::ggml {
namespace {

template <class Function>
Function cpu_function(const char* name) {
  ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
  return reinterpret_cast<Function>(cpu != nullptr ? ggml_backend_reg_get_proc_address(cpu, name)
                                                   : nullptr);
}

}  // namespace

bool shares_threads() {
  const auto features = cpu_function<ggml_backend_get_features_t>("ggml_backend_get_features");
  if (features == nullptr) return false;
  for (auto* feature = features(ggml_backend_reg_by_name("CPU")); feature->name != nullptr;
       ++feature) {
    if (std::string_view(feature->name) == "OPENMP") return true;
  }
  return false;
}

void check(mla_status status) {
  if (status != MLA_OK) throw std::runtime_error(mla_last_error());
}

Threads::Threads()
    : cpu_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)),
      set_threads_(cpu_function<ggml_backend_set_n_threads_t>("ggml_backend_set_n_threads")),
      graph_memory_(
          ggml_init({.mem_size = 2 * ggml_tensor_overhead() + ggml_graph_overhead_custom(1, false),
                     .mem_buffer = nullptr,
                     .no_alloc = false})),
      graph_(ggml_new_graph_custom(graph_memory_.get(), 1, false)) {
  if (cpu_ == nullptr) throw std::runtime_error("ggml has no CPU back end");
  ggml_build_forward_expand(graph_, ggml_custom_4d(graph_memory_.get(), GGML_TYPE_F32, 1, 1, 1, 1,
                                                   nullptr, 0, run_share, GGML_N_TASKS_MAX, this));
}

mla_context* Threads::context() {
  Context& context = contexts_.try_emplace(count_, nullptr, mla_context_destroy).first->second;
  if (context == nullptr) {
    mla_context_args args = MLA_CONTEXT_ARGS_INIT;
    args.backend = MLA_BACKEND_CPU;
    args.cpu_threads = count_;
    args.parallel_for = run_job;
    args.user_data = this;
    mla_context* made = nullptr;
    check(mla_context_create(&args, &made));
    context.reset(made);
  }
  return context.get();
}

void Threads::check_jobs() {
  if (std::exchange(has_failed_, false)) throw std::runtime_error("ggml could not run its threads");
}

void Threads::run_job(void* self, int32_t tasks, mla_task run, void* job) {
  auto& own = *static_cast<Threads*>(self);
  own.tasks_ = tasks;
  own.run_ = run;
  own.job_ = job;
  own.set_threads_(own.cpu_.get(), own.count_);
  own.has_failed_ |= ggml_backend_graph_compute(own.cpu_.get(), own.graph_) != GGML_STATUS_SUCCESS;
}

void Threads::run_share(ggml_tensor* /*node*/, int thread, int threads, void* self) {
  const auto& own = *static_cast<const Threads*>(self);
  for (int task = thread; task < own.tasks_; task += threads) own.run_(own.job_, task);
}

}  // namespace mla::ggml
