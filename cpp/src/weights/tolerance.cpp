#include "weights/tolerance.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>

#include "runtime/check_vectors.hpp"
#include "runtime/native.hpp"
#include "text.hpp"
#include "weights/trials.hpp"

namespace td3::detail::weights {
namespace {

using plan::Dense, plan::Plan;

// Each is tried on its own, so in a deeper network neighbouring layers are decided together.
constexpr std::size_t most_groups = 16;

/// Layers that are rounded together or not at all.
struct Group {
  std::vector<std::size_t> steps;
  std::size_t weights = 0;
  /// Its error alone, squared as it adds up with others, for each weight.
  double cost = 0;
};

/// The layers that `all` has rounded. Those that share their weights stay together.
std::vector<Group> groups_of(const Plan& all) {
  std::map<const void*, std::size_t> numbers;
  std::vector<Group> layers;
  for (std::size_t i = 0; i < all.steps.size(); ++i) {
    const Dense* layer = std::get_if<Dense>(&all.steps[i].work);
    if (!layer || layer->format == Format::float32) continue;
    const auto [entry, is_new] = numbers.try_emplace(layer->weights.get(), layers.size());
    if (is_new) layers.push_back({{}, layer->weights->size()});
    layers[entry->second].steps.push_back(i);
  }
  std::vector<Group> groups(std::min(layers.size(), most_groups));
  for (std::size_t i = 0; i < layers.size(); ++i) {
    Group& group = groups[i * groups.size() / layers.size()];
    group.steps.insert(group.steps.end(), layers[i].steps.begin(), layers[i].steps.end());
    group.weights += layers[i].weights;
  }
  return groups;
}

/// A small policy is quick to try, so it gets more. So does unstable memory, whose errors vary
/// most.
std::size_t episodes_for(const Plan& plan, const Contract& contract) {
  const std::size_t least = contract.memory_kind == MemoryKind::unstable ? 256 : 64;
  return std::clamp<std::size_t>(40'000'000 / (plan::work_per_row(plan) + 1), least, 512);
}

Plan with_group(Plan plan, const Group& group, const Plan& all) {
  for (const std::size_t i : group.steps) plan.steps[i] = all.steps[i];
  return plan;
}

}  // namespace

std::optional<Tolerance> tolerance_of(const PolicyOptions& options) {
  std::optional<Tolerance> found;
  for (const auto& [format, most] : {std::pair(Format::float16, options.float16_tolerance),
                                     std::pair(Format::int8, options.int8_tolerance)}) {
    if (!most) continue;
    if (found) throw Error("give a tolerance for float16 or for int8, not for both");
    if (!(*most > 0 && std::isfinite(*most))) {
      throw Error(join("the ", info(format).name,
                       " tolerance must be a finite number above zero, not ", *most));
    }
    found = {format, *most};
  }
  return found;
}

Plan rounded(Plan plan, Format format) {
  // The key keeps the float32 weights alive, so that no others can take their address.
  std::map<std::pair<decltype(Dense::weights), std::size_t>, const Dense*> done;
  for (plan::Step& step : plan.steps) {
    Dense* layer = std::get_if<Dense>(&step.work);
    if (!layer || !info(format).suits(*layer)) continue;
    const auto [entry, is_new] = done.try_emplace({layer->weights, layer->inputs}, layer);
    if (is_new) info(format).round(*layer);
    layer->weights = entry->second->weights;
    layer->scales = entry->second->scales;
    layer->format = format;
  }
  return plan;
}

double round_within(Tolerance tolerance, Plan& plan, const Policy& exact,
                    const kernels::Kernels& kernels) {
  const Contract& contract = exact.contract();
  const char* const name = info(tolerance.format).name;
  if (contract.check_actions.empty()) {
    throw Error(join(name,
                     " weights need check vectors to be tried on, and this file has none. Add "
                     "them with `td3 import FILE -o policy.onnx`"));
  }
  const Plan all = rounded(plan, tolerance.format);
  std::vector<Group> groups = groups_of(all);
  if (groups.empty()) {
    throw Error(join("this policy has no dense layer that is large enough to gain from ", name,
                     ". Load it in float32"));
  }
  const auto error_of = [&](const Plan& candidate, double enough) {
    const NativeBackend backend(candidate, kernels);
    return std::max(check_vector_error(contract, *backend.make_engine()),
                    largest_error(exact, backend, episodes_for(all, contract), enough));
  };
  const double with_all = error_of(all, HUGE_VAL);
  if (with_all <= tolerance.most) {
    plan = all;
    return with_all;
  }

  for (Group& group : groups) {
    const NativeBackend alone(with_group(plan, group, all), kernels);
    group.cost = std::pow(rough_error(exact, alone), 2) / double(group.weights);
  }
  std::stable_sort(groups.begin(), groups.end(),
                   [](const Group& a, const Group& b) { return a.cost < b.cost; });
  std::optional<double> seen;
  for (const Group& group : groups) {
    Plan candidate = with_group(plan, group, all);
    if (const double error = error_of(candidate, tolerance.most); error <= tolerance.most) {
      plan = std::move(candidate);
      seen = error;
    }
  }
  if (seen) return *seen;
  throw Error(join(std::setprecision(3), "with ", name, " weights, actions are off by up to ",
                   with_all, ", and no layer alone stays within the tolerance of ", tolerance.most,
                   ". Load it in float32, or allow more"));
}

}  // namespace td3::detail::weights
