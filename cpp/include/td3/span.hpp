#pragma once

#include <cstddef>
#include <iterator>
#include <type_traits>
#include <utility>

namespace td3 {

/// A view of contiguous elements: a vector, an array, a std::span, or {pointer, size}.
template <class T>
class Span {
  template <class Container>
  using Element = std::remove_pointer_t<decltype(std::data(std::declval<Container&>()))>;

 public:
  constexpr Span(T* data, std::size_t size) noexcept : data_(data), size_(size) {}

  template <class Container,
            class = std::enable_if_t<std::is_convertible_v<Element<Container> (*)[], T (*)[]>>>
  constexpr Span(Container&& container) noexcept
      : data_(std::data(container)), size_(static_cast<std::size_t>(std::size(container))) {}

  constexpr T* data() const noexcept { return data_; }
  constexpr std::size_t size() const noexcept { return size_; }
  constexpr T& operator[](std::size_t index) const noexcept { return data_[index]; }
  constexpr T* begin() const noexcept { return data_; }
  constexpr T* end() const noexcept { return data_ + size_; }

 private:
  T* data_;
  std::size_t size_;
};

}  // namespace td3
