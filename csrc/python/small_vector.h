// A vector that holds its first items in itself. A warm call makes several, and with glibc each large allocation also
// slows the small ones that torch makes after it.
#pragma once

#include <algorithm>
#include <memory>
#include <type_traits>

namespace packattn::python {

template <class T, size_t kRoom>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() {}
  SmallVector(const SmallVector& other) {
    for (const T& item : other) push_back(item);
  }
  SmallVector& operator=(const SmallVector&) = delete;
  bool operator==(const SmallVector& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  void push_back(T item) {
    if (size_ == room_) [[unlikely]]
      grow();
    items_[size_++] = item;
  }

  size_t size() const { return size_; }
  T* begin() const { return items_; }
  T* end() const { return items_ + size_; }
  T& operator[](size_t index) const { return items_[index]; }

 private:
  [[gnu::noinline]] void grow() {
    std::unique_ptr<T[]> larger(new T[room_ *= 2]);
    std::copy(begin(), end(), larger.get());
    items_ = (outside_ = std::move(larger)).get();
  }

  T* items_ = inside_;
  size_t size_ = 0, room_ = kRoom;
  std::unique_ptr<T[]> outside_;
  T inside_[kRoom];
};

}  // namespace packattn::python
