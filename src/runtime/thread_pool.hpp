// The threads of a CPU context.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "src/runtime/float_mode.hpp"

namespace mla {

// Numbered tasks, which may run in any order and on any thread.
struct Job {
  int tasks = 0;
  Subnormals subnormals = Subnormals::kKeep;
  const void* body = nullptr;
  void (*call)(const void* body, int task) = nullptr;

  void run(int task) const {
    const FloatMode mode(subnormals);
    call(body, task);
  }
};

class ThreadPool {
 public:
  // `threads` counts the caller of run().
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Returns when all of the job's tasks are done. Concurrent callers take turns.
  void run(const Job& job);

 private:
  void serve(int thread);
  int take_task(int thread);
  void drain(int thread, std::unique_lock<std::mutex>& lock);
  void stop();

  std::mutex turn_;
  std::mutex mutex_;  // guards the next six
  Job job_;
  std::vector<bool> is_started_;  // for the tasks that have a thread's number
  int next_ = 0;                  // all tasks before it have started
  int started_ = 0;
  int finished_ = 0;
  bool stopping_ = false;
  std::condition_variable has_work_;
  std::condition_variable all_finished_;
  std::vector<std::thread> threads_;
};

}  // namespace mla
