#include "plan/plan.hpp"
#include "text.hpp"
#include "weights/formats.hpp"

namespace td3::detail::plan {
namespace {

std::string name_of(const Map& map) { return op_table[static_cast<std::size_t>(map.op)].name; }

std::string line(const Map& map, std::size_t size) { return join(name_of(map), ' ', size); }
std::string line(const Copy&, std::size_t size) { return join("Copy ", size); }
std::string line(const Lookup&, std::size_t size) { return join("Lookup ", size); }
std::string line(const Normalize&, std::size_t size) { return join("Normalize ", size); }
std::string line(const Reduce& reduce, std::size_t size) {
  return join("Reduce ", size * reduce.size, " -> ", size, ", ",
              reduction_names[static_cast<std::size_t>(reduce.kind)]);
}
std::string line(const Product& product, std::size_t) {
  return join("MatMul ", product.batches * product.rows, " x ", product.inner, " -> ",
              product.columns);
}
std::string line(const Dense& layer, std::size_t) {
  return join(
      "Dense ", layer.rows == 1 ? "" : join(layer.rows, " x "), layer.inputs, " -> ", layer.outputs,
      layer.activation ? ", " + name_of(*layer.activation) : "",
      layer.format == kernels::Format::float32 ? "" : join(", ", weights::info(layer.format).name));
}

}  // namespace

std::size_t work_per_row(const Plan& plan) {
  std::size_t work = plan.buffers[plan.observation].size;
  for (const Step& step : plan.steps) {
    const Dense* layer = std::get_if<Dense>(&step.work);
    work += plan.buffers[step.output].size * (layer ? layer->inputs + 1 : 1);
  }
  return work;
}

std::vector<std::string> describe(const Plan& plan) {
  std::vector<std::string> lines;
  for (const Step& step : plan.steps) {
    const std::size_t size = plan.buffers[step.output].size;
    lines.push_back(std::visit([&](const auto& work) { return line(work, size); }, step.work));
    if (step.is_early) lines.back() += ", from the memory alone";
  }
  return lines;
}

}  // namespace td3::detail::plan
