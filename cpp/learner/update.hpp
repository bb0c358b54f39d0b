// The TD3 update, as td3_train/_learner.py has it, and on the same tensors.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "network.hpp"

namespace td3::learner {

struct Settings {
  float reward_scale, target_noise, target_noise_clip, tau;
  bool huber, actor_takes_minimum, targets_move_always;
};

/// Networks of one shape that one optimiser moves.
struct Group {
  std::vector<Network> members;
  double rate;
  /// Adam's count.
  float* steps;
};

/// Rows are `row` floats apart, and each is contiguous.
struct Batch {
  Size rows;
  Strided features, actions, returns, next_features, discounts, noise;
};

/// The update stops at the first loss that is not finite, before it has moved those weights.
struct Losses {
  float critic, q_value;
  std::vector<float> actors;
};

/// Its results do not depend on the number of threads.
class Update {
 public:
  /// `actors` has the main one, and perhaps the optimistic one.
  Update(const Kernels& kernels, Settings settings, Group critics, std::vector<Group> actors);
  ~Update();

  Losses run(const Batch& batch, const std::vector<Size>& members, bool actors_turn, Size threads);

  const Kernels& kernels() const { return kernels_; }
  const Network& actor(Size which) const { return actors_.at(which).members.front(); }
  Size critic_count() const { return critics_.members.size(); }

 private:
  struct Passes;

  template <class Task>
  void share(Size tasks, Task task);
  void find_targets(const Worker& worker, const Batch& batch, Range rows);
  bool move_critics(const Batch& batch, float tau, Losses& losses);
  void judge(const Worker& worker, Size which, const std::vector<Size>& judges, Range rows);
  bool move_actor(Size which, Losses& losses);

  const Kernels& kernels_;
  Settings settings_;
  Group critics_;
  std::vector<Group> actors_;
  Size features_, actions_;

  /// Of the present run.
  std::vector<Size> members_;
  Size threads_ = 1;
  std::vector<Worker> workers_;
  std::unique_ptr<Passes> passes_;
};

}  // namespace td3::learner
