#include "src/runtime/thread_pool.hpp"

namespace mla {

ThreadPool::ThreadPool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) threads_.emplace_back([this] { serve(); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(const Job& job) {
  const std::scoped_lock turn(turn_);
  std::unique_lock lock(mutex_);
  job_ = job;
  started_ = finished_ = 0;
  if (job.tasks > 1) has_work_.notify_all();
  drain(lock);
  all_finished_.wait(lock, [this] { return finished_ == job_.tasks; });
}

void ThreadPool::serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    has_work_.wait(lock, [this] { return stopping_ || started_ < job_.tasks; });
    drain(lock);
  }
}

void ThreadPool::drain(std::unique_lock<std::mutex>& lock) {
  while (started_ < job_.tasks) {
    const Job job = job_;
    const int task = started_++;
    lock.unlock();
    job.call(job.body, task);
    lock.lock();
    if (++finished_ == job_.tasks) all_finished_.notify_one();
  }
}

}  // namespace mla
