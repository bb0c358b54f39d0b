/// @file
/// Policies on an NVIDIA GPU. Link `td3::cuda`; no CUDA header or library is needed.
#pragma once

#include "td3/policy.hpp"

struct CUstream_st;

namespace td3::cuda {

/// Both cudaStream_t and CUstream.
using Stream = CUstream_st*;

/// How load() prepares a file for the GPU.
struct Options {
  /// Which GPU, as CUDA counts them.
  int device = 0;
  /// As in PolicyOptions. Sums stay in float32.
  std::optional<double> float16_tolerance = std::nullopt;
};

/// False where td3 was built without nvcc. Then loading throws td3::Unsupported.
bool is_built() noexcept;

/// The number of GPUs. Zero without a driver, or in a build without CUDA.
int device_count() noexcept;

/// Like Policy::load, with the check vectors run on the GPU. A Runner takes the result as any other
/// policy, but its steps are not real-time. Throws td3::Error, also if the GPU is not there.
Policy load(const std::filesystem::path& path, const Options& options = {});
/// The same for a file's bytes.
Policy from_bytes(std::string_view bytes, const Options& options = {});

/// Arrays in the GPU's memory, with their rows end to end.
struct Batch {
  std::size_t rows = 0;
  const float* observations = nullptr;
  float* actions = nullptr;
  /// For a policy with memory. No states start an episode. The two may be the same array.
  const float* states = nullptr;
  float* next_states = nullptr;
};

/// Queues the batch on `stream`, and returns without waiting. Each action is within bounds; a row
/// with a fault gets NaN actions and keeps its state. Any thread may call it. Throws td3::Error.
/// A policy that is captured in a CUDA graph stays loaded until the process ends.
void run(const Policy& policy, const Batch& batch, Stream stream = nullptr);

}  // namespace td3::cuda
