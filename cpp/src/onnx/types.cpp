#include "onnx/model.hpp"

namespace td3::detail::onnx {
namespace {

struct TypeInfo {
  Type type;
  const char* name;
  std::size_t bytes;
};

constexpr TypeInfo known_types[] = {
    {Type::float32, "float32", 4}, {Type::uint8, "uint8", 1},       {Type::int8, "int8", 1},
    {Type::uint16, "uint16", 2},   {Type::int16, "int16", 2},       {Type::int32, "int32", 4},
    {Type::int64, "int64", 8},     {Type::string, "string", 0},     {Type::boolean, "bool", 1},
    {Type::float16, "float16", 2}, {Type::float64, "float64", 8},   {Type::uint32, "uint32", 4},
    {Type::uint64, "uint64", 8},   {Type::bfloat16, "bfloat16", 2},
};

}  // namespace

std::size_t element_bytes(Type type) {
  for (const TypeInfo& known : known_types) {
    if (known.type == type) return known.bytes;
  }
  return 0;
}

std::string type_name(Type type) {
  for (const TypeInfo& known : known_types) {
    if (known.type == type) return known.name;
  }
  return "type " + std::to_string(static_cast<int>(type));
}

}  // namespace td3::detail::onnx
