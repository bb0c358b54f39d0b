// Faults that an observation shows by itself: a fall, an impossible value, a frozen sensor.
#pragma once

#include "guard/rules.hpp"

namespace td3::detail {

/// Observations are in the caller's order. All but the constructor is real-time.
class SensorCheck {
 public:
  explicit SensorCheck(const Rules& rules);

  bool is_needed() const noexcept { return is_needed_; }
  /// What one sample shows, NaN and infinity included.
  Status look(const float* observation, std::size_t size) const noexcept;
  /// Adds a sample that look() has passed to those before it. `has_changed` marks the elements of
  /// sensors that have been alive. It is the runner's, so that no reset or swap hides a frozen one.
  Status follow(const float* observation, std::vector<bool>& has_changed) noexcept;
  void reset() noexcept;
  /// As if it had seen no sample.
  void forget() noexcept;

 private:
  struct Track {
    std::vector<float> last;
    /// The joints' signals when it last changed, or `age` calls ago.
    std::vector<float> joints;
    std::uint32_t repeats = 0, age = 0;
    bool has_last = false, has_moved = false;
  };

  bool is_frozen(const FrozenRule& rule, Track& track, const float* observation,
                 std::vector<bool>& has_changed) const noexcept;

  const Rules* rules_;
  std::vector<Track> tracks_;
  bool is_needed_;
};

}  // namespace td3::detail
