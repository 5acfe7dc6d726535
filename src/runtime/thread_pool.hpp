// The threads of a CPU context.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace mla {

class ThreadPool {
 public:
  // `threads` counts the caller of run().
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Calls body(0) to body(tasks - 1) and waits for them, without allocating. The body must not
  // throw. Concurrent callers take turns.
  template <class Body>
  void run(int tasks, const Body& body) {
    run({tasks, &body,
         [](const void* erased, int task) { (*static_cast<const Body*>(erased))(task); }});
  }

 private:
  struct Job {
    int tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int task) = nullptr;
  };

  void run(const Job& job);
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
