// One call of an operator other than attention, with all its data, on the host and on a device.
//
// A `Call` is a plain struct of argument structs, with needs(client) for its query and
// call(client, workspace).
#pragma once

#include <cstring>
#include <deque>

#include "src/harness/generate.hpp"

namespace mla::harness {

// An array of values of three axes and rows, in one of the layouts, and poison until it is drawn.
class Strided {
 public:
  Strided(mla_format format, Layout layout, std::array<int, 3> sizes, int width);

  // Fills a row with normal values, times `factor`, around `centre` if that is given.
  void draw(std::array<int, 3> at, std::mt19937_64& random, float factor = 1,
            std::span<const float> centre = {});

  std::vector<std::byte> bytes;
  size_t lead = 0;                    // bytes before the first value
  std::array<int64_t, 3> declared{};  // the strides, for the arguments

 private:
  mla_format format_;
  int width_;
  std::array<int64_t, 3> strides_{};
};

std::vector<std::byte> poison(size_t bytes);

enum class Role { kInput, kResult };

// Its pointers lead to its own arrays.
template <class Call>
class OnHost : public Call {
 public:
  OnHost() = default;
  OnHost(const OnHost&) = delete;
  OnHost& operator=(const OnHost&) = delete;

  struct Held {
    size_t field;  // its offset in the Call
    std::vector<std::byte> bytes;
    size_t lead;
    Role role;
  };

  // Makes `field` point `lead` bytes into an array. An empty one is a null pointer.
  template <class T>
  void adopt(T*& field, std::vector<std::byte> bytes, size_t lead = 0, Role role = Role::kInput) {
    field = reinterpret_cast<T*>(bytes.data() + lead);
    arrays.push_back({offset_of(&field), std::move(bytes), lead, role});
  }

  template <class T, class Strides>
  void adopt(T*& field, Strides& strides, Strided array, Role role = Role::kInput) {
    strides = {array.declared[0], array.declared[1], array.declared[2]};
    adopt(field, std::move(array.bytes), array.lead, role);
  }

  // Makes an array of poison, which is a result unless `field` points to constants.
  template <class T>
  std::span<std::remove_const_t<T>> allocate(T*& field, size_t count) {
    adopt(field, poison(count * sizeof(T)), 0, std::is_const_v<T> ? Role::kInput : Role::kResult);
    return {const_cast<std::remove_const_t<T>*>(field), count};
  }

  // The whole array of a field.
  template <class T, class Field>
  std::span<T> view(Field*& field) {
    std::vector<std::byte>& bytes =
        std::ranges::find(arrays, offset_of(&field), &Held::field)->bytes;
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  std::deque<Held> arrays;

 private:
  template <class T>
  size_t offset_of(T* const* field) const {
    return reinterpret_cast<uintptr_t>(field) -
           reinterpret_cast<uintptr_t>(static_cast<const Call*>(this));
  }
};

// A copy on a device, with a workspace that starts as poison.
template <class Call>
class OnDevice : public Call {
 public:
  OnDevice(const Client& client, const OnHost<Call>& host) : Call(host), client_(client) {
    for (const auto& array : host.arrays) {
      const Buffer& buffer = buffers_.emplace_back(client, array.bytes.size());
      buffer.write(array.bytes);
      const std::byte* start = buffer.data() + array.lead;
      std::memcpy(reinterpret_cast<char*>(static_cast<Call*>(this)) + array.field,
                  static_cast<const void*>(&start), sizeof start);
    }
    resize_workspace(this->needs(client).workspace_bytes);
  }

  void resize_workspace(size_t bytes) {
    workspace = Buffer(client_, bytes);
    workspace.fill(kPoison);
  }

  // Queues the call.
  mla_status try_run() { return this->call(client_, workspace); }
  void run() { check(try_run()); }

  void download_results(OnHost<Call>& host) const {
    for (size_t i = 0; i < buffers_.size(); ++i) {
      if (host.arrays[i].role == Role::kResult) buffers_[i].read(host.arrays[i].bytes);
    }
  }

  bool holds(const OnHost<Call>& host) const {
    return std::ranges::equal(buffers_, host.arrays, [](const Buffer& buffer, const auto& array) {
      return buffer.holds(array.bytes);
    });
  }

  Buffer workspace;

 private:
  const Client& client_;
  std::deque<Buffer> buffers_;
};

}  // namespace mla::harness
