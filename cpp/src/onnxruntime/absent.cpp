#include "onnxruntime/backend.hpp"

namespace td3::detail {

Policy load_with_onnxruntime(const PolicyFile&, std::string_view) {
  throw Error("this build has no ONNX Runtime. Configure it with -DTD3_ONNXRUNTIME=ON");
}

}  // namespace td3::detail
