#pragma once

#include <unistd.h>

#include <filesystem>
#include <string>

namespace test {

/// A name for a file, which is removed afterwards.
struct ScratchFile {
  ScratchFile() {
    static int count = 0;
    path /= "td3-test-" + std::to_string(getpid()) + '-' + std::to_string(++count);
  }
  ~ScratchFile() { std::filesystem::remove(path); }

  std::filesystem::path path = std::filesystem::temp_directory_path();
};

}  // namespace test
