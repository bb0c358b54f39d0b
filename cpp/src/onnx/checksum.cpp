#include "onnx/checksum.hpp"

#include <cstring>
#include <type_traits>

namespace td3::detail::onnx {
namespace {

constexpr std::uint64_t prime1 = 0x9E3779B185EBCA87, prime2 = 0xC2B2AE3D27D4EB4F,
                        prime3 = 0x165667B19E3779F9, prime4 = 0x85EBCA77C2B2AE63,
                        prime5 = 0x27D4EB2F165667C5;

std::uint64_t rotate(std::uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

std::uint64_t mix(std::uint64_t lane, std::uint64_t word) {
  return rotate(lane + word * prime2, 31) * prime1;
}

template <class Word>
std::uint64_t take(std::string_view& bytes) {
  Word word;
  std::memcpy(&word, bytes.data(), sizeof word);
  bytes.remove_prefix(sizeof word);
  return word;
}

/// Every list and string follows its length, so two different models never write the same bytes.
/// Stored checksums depend on this layout: it must not change.
struct Writer {
  std::string bytes;

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  void write(Number number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  void write(const std::string& text) {
    write(std::uint64_t{text.size()});
    bytes += text;
  }

  template <class Item>
  void write(const std::vector<Item>& list) {
    write(std::uint64_t{list.size()});
    for (const Item& item : list) write(item);
  }

  template <class Item>
  void write(const std::map<std::string, Item>& map) {
    write(std::uint64_t{map.size()});
    for (const auto& [key, item] : map) all(key, item);
  }

  void write(Type type) { write(static_cast<std::int32_t>(type)); }
  void write(const Tensor& t) { all(t.type, t.shape, t.data); }
  void write(const Port& p) { all(p.name, p.type, p.has_shape, p.shape); }
  void write(const Node& n) { all(n.op, n.domain, n.inputs, n.outputs, n.attributes); }
  void write(const Graph& g) { all(g.nodes, g.initializers, g.inputs, g.outputs, g.opaque); }
  void write(const Attribute& a) {
    all(a.floats, a.integers, a.strings, a.tensors, a.graphs, a.opaque);
  }

  template <class... Parts>
  void all(const Parts&... parts) {
    (write(parts), ...);
  }
};

}  // namespace

std::uint64_t xxh64(std::string_view bytes, std::uint64_t seed) {
  const std::uint64_t length = bytes.size();
  std::uint64_t hash = seed + prime5;
  if (length >= 32) {
    std::uint64_t lanes[4] = {seed + prime1 + prime2, seed + prime2, seed, seed - prime1};
    while (bytes.size() >= 32) {
      for (std::uint64_t& lane : lanes) lane = mix(lane, take<std::uint64_t>(bytes));
    }
    hash = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (const std::uint64_t lane : lanes) hash = (hash ^ mix(0, lane)) * prime1 + prime4;
  }
  hash += length;
  while (bytes.size() >= 8) {
    hash = rotate(hash ^ mix(0, take<std::uint64_t>(bytes)), 27) * prime1 + prime4;
  }
  if (bytes.size() >= 4) {
    hash = rotate(hash ^ take<std::uint32_t>(bytes) * prime1, 23) * prime2 + prime3;
  }
  while (!bytes.empty()) hash = rotate(hash ^ take<std::uint8_t>(bytes) * prime5, 11) * prime1;
  hash = (hash ^ hash >> 33) * prime2;
  hash = (hash ^ hash >> 29) * prime3;
  return hash ^ hash >> 32;
}

std::string canonical_form(const Model& model) {
  Writer writer;
  std::size_t weights = 0;
  for (const auto& entry : model.graph.initializers) weights += entry.second.data.size();
  writer.bytes.reserve(weights + (16 << 10));
  writer.all(model.opsets, model.graph, model.opaque);
  return std::move(writer.bytes);
}

std::uint64_t checksum(std::string_view graph, const Metadata& metadata) {
  Writer writer;
  for (const auto& [key, value] : metadata) {
    if (key != checksum_key) writer.all(key, value);
  }
  return xxh64(writer.bytes, xxh64(graph));
}

std::string checksum_text(std::uint64_t checksum) {
  std::string text = "xxh64:";
  for (int shift = 60; shift >= 0; shift -= 4) text += "0123456789abcdef"[checksum >> shift & 15];
  return text;
}

}  // namespace td3::detail::onnx
