#include "src/runtime/thread_pool.hpp"

#include <pthread.h>

#include <chrono>
#include <csignal>

namespace mla {
namespace {

// The next job of a call, or the next layer's call, usually comes sooner than this. A thread that
// has slept is slow to wake, and often wakes on the core of the one that woke it.
constexpr std::chrono::microseconds kPollingTime(1000);

template <class Ready>
void await(std::condition_variable& changed, std::unique_lock<std::mutex>& lock, Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kPollingTime;
  while (!ready() && std::chrono::steady_clock::now() < deadline) {
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
  changed.wait(lock, ready);
}

// Threads inherit their creator's signal mask, so those that start in this scope never take the
// application's signals. Faults stay unblocked, or the application's crash handlers would not run.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &saved_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &saved_, nullptr); }

 private:
  sigset_t saved_{};
};

}  // namespace

ThreadPool::ThreadPool(int threads) : is_started_(threads) {
  const SignalsBlocked blocked;
  try {
    for (int i = 1; i < threads; ++i) threads_.emplace_back([this, i] { serve(i); });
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
  started_ = finished_ = next_ = 0;
  is_started_.assign(is_started_.size(), false);
  has_work_.notify_all();
  drain(0, lock);
  await(all_finished_, lock, [this] { return finished_ == job_.tasks; });
}

void ThreadPool::serve(int thread) {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    await(has_work_, lock, [this] { return stopping_ || started_ < job_.tasks; });
    drain(thread, lock);
  }
}

// A thread's own number comes first, since its caches hold what that task used the time before.
int ThreadPool::take_task(int thread) {
  const auto threads = static_cast<int>(is_started_.size());
  int task = thread;
  while (task >= job_.tasks || (task < threads && is_started_[task])) task = next_++;
  if (task < threads) is_started_[task] = true;
  ++started_;
  return task;
}

void ThreadPool::drain(int thread, std::unique_lock<std::mutex>& lock) {
  while (started_ < job_.tasks) {
    const Job job = job_;
    const int task = take_task(thread);
    lock.unlock();
    job.run(task);
    lock.lock();
    if (++finished_ == job_.tasks) all_finished_.notify_one();
  }
}

}  // namespace mla
