#define ORT_API_MANUAL_INIT
#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <stdexcept>

#include "contestant.hpp"

namespace bench {
namespace {

Ort::Env& environment(const std::string& library) {
  static Ort::Env* const opened = [&] {
    void* const handle = dlopen(library.c_str(), RTLD_NOW);
    if (!handle) throw std::runtime_error(dlerror());
    const auto base = reinterpret_cast<decltype(&OrtGetApiBase)>(dlsym(handle, "OrtGetApiBase"));
    const OrtApi* const api = base ? base()->GetApi(ORT_API_VERSION) : nullptr;
    if (!api) throw std::runtime_error(library + " is older than ONNX Runtime's headers");
    Ort::InitApi(api);
    auto* const quiet = new Ort::Env(ORT_LOGGING_LEVEL_ERROR, "bench");
    quiet->DisableTelemetryEvents();
    return quiet;
  }();
  return *opened;
}

class OnnxRuntime final : public Contestant {
 public:
  OnnxRuntime(Ort::Env& env, const std::string& policy, std::size_t inputs, std::size_t outputs)
      : observation_(inputs), session_(env, policy.c_str(), one_thread()), binding_(session_) {
    action.resize(outputs);
    Ort::AllocatorWithDefaultOptions allocator;
    binding_.BindInput(session_.GetInputNameAllocated(0, allocator).get(), row(observation_));
    binding_.BindOutput(session_.GetOutputNameAllocated(0, allocator).get(), row(action));
  }

  void give(const float* observation) override {
    std::copy_n(observation, observation_.size(), observation_.data());
  }
  void step(const float*) override { session_.Run(options_, binding_); }

 private:
  static Ort::SessionOptions one_thread() {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1).SetInterOpNumThreads(1);
    return options;
  }

  static Ort::Value row(std::vector<float>& values) {
    const std::int64_t shape[] = {1, static_cast<std::int64_t>(values.size())};
    return Ort::Value::CreateTensor(
        Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault), values.data(),
        values.size(), shape, 2);
  }

  std::vector<float> observation_;
  Ort::Session session_;
  Ort::IoBinding binding_;
  Ort::RunOptions options_;
};

}  // namespace

std::unique_ptr<Contestant> onnxruntime(const std::string& library, const std::string& policy,
                                        std::size_t inputs, std::size_t outputs) {
  return std::make_unique<OnnxRuntime>(environment(library), policy, inputs, outputs);
}

}  // namespace bench
