#include "update.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "runtime/float_mode.hpp"
#include "runtime/thread_pool.hpp"

namespace td3::learner {
namespace {

// Products in one critic's forward pass that are worth another thread.
constexpr Size work_per_thread = 300'000;

// Long enough for a quick env's step between two updates.
constexpr detail::Linger linger{2000};

/// Counts a step of the group's optimiser.
Stride next_stride(const Group& group, float tau) {
  const double step = *group.steps += 1;
  return {static_cast<float>(group.rate / (1 - std::pow(0.9, step))),
          static_cast<float>(1 / std::sqrt(1 - std::pow(0.999, step))), tau};
}

/// The lowest of the passes' values in a row, or the highest. NaN if any is.
float extreme(const std::vector<Pass>& passes, const std::vector<Size>& members, Size row,
              bool highest) {
  float found = *passes[members.front()].output()[row];
  for (const Size member : members) {
    const float value = *passes[member].output()[row];
    if (std::isnan(value) || (highest ? value > found : value < found)) found = value;
  }
  return found;
}

void copy_rows(Strided from, Size columns, Range rows, const Matrix& to, Size first_column = 0) {
  for (Size row = rows.first; row < rows.first + rows.count; ++row) {
    std::copy_n(from.data + row * from.row, columns, to[row] + first_column);
  }
}

}  // namespace

/// All that depends on the size of the batch.
struct Update::Passes {
  Passes(const Update& update, Size size)
      : rows(size),
        now(size, update.features_ + update.actions_),
        next(size, update.features_ + update.actions_),
        action_slope(size, update.actions_),
        per_row(size),
        target_actor(update.actor(0), size, Pass::Use::target) {
    for (const Network& critic : update.critics_.members) {
      critics.emplace_back(critic, size, Pass::Use::learning);
      target_critics.emplace_back(critic, size, Pass::Use::target);
    }
    for (const Group& actor : update.actors_) {
      actors.emplace_back(actor.members.front(), size, Pass::Use::learning);
    }
  }

  Size rows;
  /// Features, and then an action.
  Matrix now, next;
  Matrix action_slope;
  /// The critics' targets, and later what an actor's actions are worth.
  std::vector<float> per_row;
  Pass target_actor;
  std::vector<Pass> critics, target_critics, actors;
};

Update::Update(const Kernels& kernels, Settings settings, Group critics, std::vector<Group> actors)
    : kernels_(kernels),
      settings_(settings),
      critics_(std::move(critics)),
      actors_(std::move(actors)),
      features_(actor(0).layers.front().inputs),
      actions_(actor(0).layers.back().outputs) {}

Update::~Update() = default;

/// Calls `task(worker, index)` for each index. A thread starts on the tasks that it had the last
/// time, whose numbers are in its cache, and then helps with what is left.
template <class Task>
void Update::share(Size tasks, Task task) {
  std::vector<std::atomic<bool>> taken(tasks);
  const auto work = [&](Size thread) noexcept {
    const detail::FloatMode mode;
    const auto try_task = [&](Size index) {
      if (!taken[index].exchange(true)) task(workers_[thread], index);
    };
    for (Size index = thread; index < tasks; index += threads_) try_task(index);
    for (Size index = tasks; index-- > 0;) try_task(index);
  };
  detail::share_work(std::min(threads_, tasks) - 1, true, work, linger);
}

Losses Update::run(const Batch& batch, const std::vector<Size>& members, bool actors_turn,
                   Size threads) {
  const detail::FloatMode mode;
  if (!passes_ || passes_->rows != batch.rows)
    passes_ = std::make_unique<Passes>(*this, batch.rows);
  Size work = 0;
  for (const Layer& layer : critics_.members.front().layers) work += layer.inputs * layer.outputs;
  threads_ = std::clamp<Size>(work * batch.rows / work_per_thread, 1, threads);
  if (threads_ > 1) threads_ = std::min(threads_, detail::processors());
  while (workers_.size() < threads_) workers_.emplace_back(kernels_);
  members_ = members;

  Losses losses{};
  const bool targets_move = actors_turn || settings_.targets_move_always;
  bool is_sound = move_critics(batch, targets_move ? settings_.tau : 0, losses);
  for (Size which = 0; is_sound && actors_turn && which < actors_.size(); ++which) {
    is_sound = move_actor(which, losses);
  }
  if (is_sound && targets_move && !actors_turn) {
    for (const Layer& layer : actor(0).layers) {
      kernels_.follow(layer.weights.target, layer.weights.values, layer.inputs * layer.outputs,
                      settings_.tau);
      kernels_.follow(layer.bias.target, layer.bias.values, layer.outputs, settings_.tau);
    }
  }
  return losses;
}

void Update::find_targets(const Worker& worker, const Batch& batch, Range rows) {
  Passes& passes = *passes_;
  const float limit = settings_.target_noise_clip;
  copy_rows(batch.next_features, features_, rows, passes.next);
  passes.target_actor.forward(worker, passes.next, rows);
  for (Size row = rows.first; row < rows.first + rows.count; ++row) {
    const float *action = passes.target_actor.output()[row],
                *noise = batch.noise.data + row * batch.noise.row;
    for (Size i = 0; i < actions_; ++i) {
      const float smoothing = std::clamp(noise[i] * settings_.target_noise, -limit, limit);
      passes.next[row][features_ + i] = std::clamp(action[i] + smoothing, -1.f, 1.f);
    }
  }
  for (const Size member : members_)
    passes.target_critics[member].forward(worker, passes.next, rows);
  for (Size row = rows.first; row < rows.first + rows.count; ++row) {
    passes.per_row[row] = batch.returns.data[row * batch.returns.row] * settings_.reward_scale +
                          batch.discounts.data[row * batch.discounts.row] *
                              extreme(passes.target_critics, members_, row, false);
  }
}

bool Update::move_critics(const Batch& batch, float tau, Losses& losses) {
  Passes& passes = *passes_;
  const Range all{0, batch.rows};
  copy_rows(batch.features, features_, all, passes.now);
  copy_rows(batch.actions, actions_, all, passes.now, features_);
  share(threads_ + members_.size(), [&](const Worker& worker, Size task) {
    if (task < threads_) return find_targets(worker, batch, part_of(batch.rows, task, threads_));
    passes.critics[members_[task - threads_]].forward(worker, passes.now, all);
  });

  const auto rows = static_cast<float>(batch.rows);
  double loss = 0, values = 0;
  for (const Size member : members_) {
    const Pass& pass = passes.critics[member];
    for (Size row = 0; row < batch.rows; ++row) {
      const float value = *pass.output()[row], error = value - passes.per_row[row];
      const float slope = settings_.huber ? std::clamp(error, -1.f, 1.f) : 2 * error;
      loss += settings_.huber ? slope * (error - slope / 2) : error * error;
      values += value;
      *pass.output_slope()[row] = slope / rows;
    }
  }
  losses.critic = static_cast<float>(loss / rows);
  losses.q_value = static_cast<float>(values / rows / static_cast<double>(members_.size()));
  if (!std::isfinite(losses.critic)) return false;

  const Stride stride = next_stride(critics_, tau);
  share(critic_count(), [&](const Worker& worker, Size member) {
    Pass& pass = passes.critics[member];
    if (!std::binary_search(members_.begin(), members_.end(), member)) {
      return pass.coast(worker, stride);
    }
    pass.backward(worker, all);
    pass.descend(worker, passes.now, stride, 0, 1);
  });
  return true;
}

/// Finds what the actor's actions are worth, and how that changes with each of its sums.
void Update::judge(const Worker& worker, Size which, const std::vector<Size>& judges, Range rows) {
  Passes& passes = *passes_;
  Pass& actor = passes.actors[which];
  const Size end = rows.first + rows.count;
  actor.forward(worker, passes.now, rows);
  copy_rows(actor.output().as_left(0), actions_, rows, passes.now, features_);
  for (const Size member : judges) passes.critics[member].forward(worker, passes.now, rows);

  for (Size row = rows.first; row < end; ++row) {
    const float worth = passes.per_row[row] = extreme(passes.critics, judges, row, which > 0);
    // Critics that tie share the gradient, as in torch.
    const auto decides = [&](Size member) {
      return *passes.critics[member].output()[row] == worth;
    };
    const auto ties = static_cast<Size>(std::count_if(judges.begin(), judges.end(), decides));
    for (const Size member : judges) {
      *passes.critics[member].output_slope()[row] =
          decides(member) ? -1 / static_cast<float>(passes.rows * ties) : 0;
    }
    std::fill_n(actor.output_slope()[row], actions_, 0.f);
  }
  for (const Size member : judges) {
    passes.critics[member].backward(worker, rows);
    passes.critics[member].input_slope(worker, rows, features_, passes.action_slope);
    for (Size row = rows.first; row < end; ++row) {
      const float* const action = actor.output()[row];
      for (Size i = 0; i < actions_; ++i) {
        actor.output_slope()[row][i] += passes.action_slope[row][i] * (1 - action[i] * action[i]);
      }
    }
  }
  actor.backward(worker, rows);
}

bool Update::move_actor(Size which, Losses& losses) {
  Passes& passes = *passes_;
  const bool takes_all = which > 0 || settings_.actor_takes_minimum;
  const std::vector<Size> judges = takes_all ? members_ : std::vector<Size>{members_.front()};
  share(threads_, [&](const Worker& worker, Size part) {
    judge(worker, which, judges, part_of(passes.rows, part, threads_));
  });
  double worth = 0;
  for (const float each : passes.per_row) worth += each;
  losses.actors.push_back(static_cast<float>(-worth / static_cast<double>(passes.rows)));
  if (!std::isfinite(losses.actors.back())) return false;

  const Stride stride = next_stride(actors_[which], settings_.tau);
  share(threads_, [&](const Worker& worker, Size part) {
    passes.actors[which].descend(worker, passes.now, stride, part, threads_);
  });
  return true;
}

}  // namespace td3::learner
