// The interface in a build with nvcc.
#include "cuda/load.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/backend.hpp"

namespace td3 {
namespace detail::cuda {
namespace {

/// Runs each step as a batch that fills one tile and begins a second, and expects all rows alike.
/// Through it, the check vectors try a pipeline that a lone step never takes.
class WholeTiles final : public Backend {
 public:
  WholeTiles(const CudaBackend& backend, const Pipeline& pipeline, const Contract& contract)
      : batcher_(contract, 1, [&](const Batch& row) { repeat(backend, pipeline, contract, row); }) {
  }

  std::unique_ptr<Engine> make_engine() const override { return batcher_.make_engine(); }
  const char* name() const noexcept override { return "native"; }

 private:
  static void repeat(const CudaBackend& backend, const Pipeline& pipeline, const Contract& contract,
                     const Batch& row) {
    const std::size_t rows = pipeline.rows() + 1;
    const auto repeated = [&](const float* values, std::size_t size) {
      std::vector<float> all;
      for (std::size_t i = 0; i < rows; ++i) all.insert(all.end(), values, values + size);
      return all;
    };
    const auto take = [&](const std::vector<float>& all, float* to) {
      const std::size_t size = all.size() / rows;
      if (size && std::memcmp(all.data(), &all[size], (all.size() - size) * sizeof(float))) {
        throw Error("the GPU gives equal rows of a batch different results");
      }
      std::copy_n(all.begin(), size, to);
    };
    const auto observations = repeated(row.observations, contract.observation_size);
    const auto states = repeated(row.states, contract.state_size);
    std::vector<float> actions(rows * contract.action_size), next_states(states.size());
    backend.run_batch(
        {observations.data(), states.data(), actions.data(), next_states.data(), rows}, pipeline);
    take(actions, row.actions);
    take(next_states, row.next_states);
  }

  mutable DynamicBatcher batcher_;
};

}  // namespace

Policy load(const PolicyFile& file, const td3::cuda::Options& options) {
  const Device& device = Device::open(options.device);
  PolicyOptions weights;
  weights.float16_tolerance = options.float16_tolerance;
  const PolicyFile::Planned planned = file.plan_for(weights);
  const Contract& contract = planned.contract;
  const auto backend = std::make_shared<CudaBackend>(device, planned.plan, contract);
  const Policy policy = make_policy(contract, backend, planned.rounding);
  for (const Pipeline& pipeline : backend->pipelines()) {
    make_policy(contract, std::make_shared<WholeTiles>(*backend, pipeline, contract),
                planned.rounding);
  }
  return policy;
}

}  // namespace detail::cuda

bool cuda::is_built() noexcept { return true; }

int cuda::device_count() noexcept {
  try {
    int count = 0;
    return detail::cuda::driver().cuDeviceGetCount(&count) == CUDA_SUCCESS ? count : 0;
  } catch (const std::exception&) {
    return 0;
  }
}

void cuda::run(const Policy& policy, const Batch& batch, Stream stream) {
  const auto* backend = dynamic_cast<const detail::cuda::CudaBackend*>(&detail::backend_of(policy));
  if (!backend) throw Error("this policy is not on a GPU. Load it with td3::cuda::load");
  backend->enqueue({batch.observations, batch.states, batch.actions, batch.next_states, batch.rows},
                   stream);
}

}  // namespace td3
