#pragma once

#include <stdexcept>

namespace td3 {

/// Thrown at set-up, never by a step. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The file may be valid, but it needs an operator, attribute or type that the native plan lacks.
class Unsupported : public Error {
 public:
  using Error::Error;
};

}  // namespace td3
