// What the guard needs from whatever computes the action.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "td3/policy.hpp"
#include "td3/status.hpp"

namespace td3::detail {

/// Rows end to end, each of the contract's size.
struct Batch {
  const float *observations, *states;
  float *actions, *next_states;
  std::size_t rows;
};

/// One thread's means of evaluating a policy. No run's result depends on those before it.
class Engine {
 public:
  virtual ~Engine() = default;

  /// Each buffer has the contract's size. Unless the status is ok, the outputs mean nothing.
  virtual Status run(const float* observation, const float* state, float* action,
                     float* next_state) noexcept = 0;

  /// Does ahead of time what it can for a run with this state. It is only called on a real-time
  /// back end, and the observation is a guess.
  virtual void prepare(const float* /*observation*/, const float* /*state*/) noexcept {}

  /// Why the last run failed, where there is more to say than its status. Not real-time.
  virtual std::string failure() const { return {}; }
};

/// Immutable, and shared by all users of a policy. It must outlive its engines.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::unique_ptr<Engine> make_engine() const = 0;

  virtual const char* name() const noexcept = 0;
  virtual bool is_real_time() const noexcept { return false; }

  /// Its steps, for people; none where another library runs the graph.
  virtual std::vector<std::string> layers() const { return {}; }

  /// Computes all rows, unchecked, if it has a better way than an engine's. Throws td3::Error.
  virtual bool run_batch(const Batch&) const { return false; }

  /// A remote policy was checked where it runs.
  virtual bool is_remote() const { return false; }
};

/// Of weights that were rounded: the user's tolerance, and the largest error in their trials.
struct Rounding {
  double tolerance, error;
};

/// Runs the contract's check vectors on `backend`. With `rounding`, the contract is that of the
/// float32 policy, and the user's tolerance stands in for its own. Throws td3::Error.
Policy make_policy(Contract contract, std::shared_ptr<const Backend> backend,
                   const std::optional<Rounding>& rounding = std::nullopt);

const Backend& backend_of(const Policy& policy) noexcept;

}  // namespace td3::detail
