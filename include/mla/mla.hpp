// RAII and exceptions over the C headers, which are the manual. C++14.
// SPDX-License-Identifier: MIT
#ifndef MLA_MLA_HPP
#define MLA_MLA_HPP

#include <mla/backward.h>
#include <mla/mla.h>
#include <mla/prepare.h>
#include <mla/scan.h>
#include <mla/select.h>
#include <mla/vsa.h>

#include <memory>
#include <stdexcept>

namespace mla {  // NOLINT(modernize-concat-nested-namespaces): that needs C++20
// Keeps these names apart from those inside the static library.
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(mla_status status, const char* message) : std::runtime_error(message), status_(status) {}

  mla_status status() const noexcept { return status_; }

 private:
  mla_status status_;
};

inline void check(mla_status status) {
  if (status != MLA_OK) throw Error(status, mla_last_error());
}

inline mla_build_info build_info() {
  mla_build_info info = MLA_BUILD_INFO_INIT;
  check(mla_get_build_info(&info));
  return info;
}

inline int32_t device_count(mla_backend backend = MLA_BACKEND_AUTO) {
  int32_t count = 0;
  check(mla_get_device_count(backend, &count));
  return count;
}

// Gives back what a context handed out, and keeps the context until then.
template <mla_status (*kRelease)(mla_context*, void*)>
struct Releaser {
  std::shared_ptr<mla_context> context;

  void operator()(void* handle) const noexcept { kRelease(context.get(), handle); }
};

using Buffer = std::unique_ptr<void, Releaser<mla_free>>;
using Stream = std::unique_ptr<void, Releaser<mla_stream_destroy>>;

// Copies share one context.
class Context {
 public:
  explicit Context(const mla_context_args* args = nullptr) {
    mla_context* context = nullptr;
    check(mla_context_create(args, &context));
    context_.reset(context, mla_context_destroy);
  }

  mla_context* get() const noexcept { return context_.get(); }

  mla_device_info device_info() const {
    mla_device_info info = MLA_DEVICE_INFO_INIT;
    check(mla_get_device_info(get(), &info));
    return info;
  }

  mla_kernel_info kernel_info(int32_t index) const {
    mla_kernel_info info = MLA_KERNEL_INFO_INIT;
    check(mla_get_kernel_info(get(), index, &info));
    return info;
  }

  uint32_t faults() const {
    uint32_t raised = 0;
    check(mla_get_faults(get(), &raised));
    return raised;
  }

  void clear_faults(uint32_t raised) const { check(mla_clear_faults(get(), raised)); }

  Buffer allocate(uint64_t bytes) const {
    void* pointer = nullptr;
    check(mla_malloc(get(), bytes, &pointer));
    return {pointer, {context_}};
  }

  Stream create_stream() const {
    void* stream = nullptr;
    check(mla_stream_create(get(), &stream));
    return {stream, {context_}};
  }

  void copy(void* destination, const void* source, uint64_t bytes, void* stream = nullptr) const {
    check(mla_copy(get(), destination, source, bytes, stream));
  }

  void synchronize(void* stream = nullptr) const { check(mla_synchronize(get(), stream)); }

  void cache_append(const mla_append_args& args, void* stream = nullptr) const {
    check(mla_cache_append(get(), &args, stream));
  }

  void cache_gather(const mla_gather_args& args, void* stream = nullptr) const {
    check(mla_cache_gather(get(), &args, stream));
  }

  void prepare(const mla_prepare_args& args, void* stream = nullptr) const {
    check(mla_prepare(get(), &args, stream));
  }

  void prefill_and_prepare(const mla_attention_args& attention, const mla_prepare_args& epilogue,
                           void* stream = nullptr) const {
    check(mla_prefill_and_prepare(get(), &attention, &epilogue, stream));
  }

  mla_call_info decode_query(const mla_attention_args& args) const {
    return query(mla_decode_query, args);
  }

  void get_sched_meta(const mla_attention_args& args, void* stream = nullptr) const {
    check(mla_get_sched_meta(get(), &args, stream));
  }

  void decode(const mla_attention_args& args, void* stream = nullptr) const {
    check(mla_decode(get(), &args, stream));
  }

  mla_call_info prefill_query(const mla_attention_args& args) const {
    return query(mla_prefill_query, args);
  }

  void prefill(const mla_attention_args& args, void* stream = nullptr) const {
    check(mla_prefill(get(), &args, stream));
  }

  void merge(const mla_merge_args& args, void* stream = nullptr) const {
    check(mla_merge(get(), &args, stream));
  }

  void topk(const mla_topk_args& args, void* stream = nullptr) const {
    check(mla_topk(get(), &args, stream));
  }

  mla_call_info select_query(const mla_select_args& args) const {
    return query(mla_select_query, args);
  }

  void select(const mla_select_args& args, void* stream = nullptr) const {
    check(mla_select(get(), &args, stream));
  }

  mla_call_info vsa_query(const mla_vsa_args& args) const { return query(mla_vsa_query, args); }

  void vsa(const mla_vsa_args& args, void* stream = nullptr) const {
    check(mla_vsa(get(), &args, stream));
  }

  mla_call_info scan_query(const mla_scan_args& args) const { return query(mla_scan_query, args); }

  void scan(const mla_scan_args& args, void* stream = nullptr) const {
    check(mla_scan(get(), &args, stream));
  }

  mla_call_info prefill_backward_query(const mla_prefill_backward_args& args) const {
    return query(mla_prefill_backward_query, args);
  }

  void prefill_backward(const mla_prefill_backward_args& args, void* stream = nullptr) const {
    check(mla_prefill_backward(get(), &args, stream));
  }

  mla_call_info vsa_backward_query(const mla_vsa_backward_args& args) const {
    return query(mla_vsa_backward_query, args);
  }

  void vsa_backward(const mla_vsa_backward_args& args, void* stream = nullptr) const {
    check(mla_vsa_backward(get(), &args, stream));
  }

  mla_call_info scan_backward_query(const mla_scan_backward_args& args) const {
    return query(mla_scan_backward_query, args);
  }

  void scan_backward(const mla_scan_backward_args& args, void* stream = nullptr) const {
    check(mla_scan_backward(get(), &args, stream));
  }

 private:
  template <class Args>
  mla_call_info query(mla_status (*function)(mla_context*, const Args*, mla_call_info*),
                      const Args& args) const {
    mla_call_info info = MLA_CALL_INFO_INIT;
    check(function(get(), &args, &info));
    return info;
  }

  std::shared_ptr<mla_context> context_;
};

}  // namespace v1
}  // namespace mla

#endif  // MLA_MLA_HPP
