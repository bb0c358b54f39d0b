// libFuzzer's target: any bytes either load and step, or are refused with a td3::Error.
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "kernels/dispatch.hpp"
#include "onnx/checksum.hpp"
#include "runtime/contract.hpp"
#include "runtime/native.hpp"
#include "td3/error.hpp"

using namespace td3::detail;

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

namespace {

/// Past the checksum, which would turn away every mutation of a sealed file.
void plan_and_step(const onnx::Model& model) {
  const NativeBackend backend(plan::make_plan(model, onnx::read_signature(model)),
                              kernels::choose(""));
  const plan::Plan& plan = backend.plan();
  plan::describe(plan);
  std::vector<float> observation(plan.buffers[plan.observation].size);
  std::vector<float> state(plan.buffers[plan.state_in].size), next_state = state;
  std::vector<float> action(plan.buffers[plan.action].size);
  for (std::size_t i = 0; i < observation.size(); ++i)
    observation[i] = static_cast<float>(i % 13) - 4;
  // Preparing, for another observation, must not change a bit.
  const std::unique_ptr<Engine> engine = backend.make_engine();
  const std::vector<float> guess(observation.size(), 1);
  std::vector<float> prepared = action;
  for (int step = 0; step < (state.empty() ? 1 : 2); ++step, state.swap(next_state)) {
    (void)engine->run(observation.data(), state.data(), action.data(), next_state.data());
    if (state.empty() || action.empty()) continue;
    engine->prepare(guess.data(), state.data());
    (void)engine->run(observation.data(), state.data(), prepared.data(), next_state.data());
    if (std::memcmp(action.data(), prepared.data(), action.size() * sizeof(float))) std::abort();
  }
}

template <class Work>
void may_be_refused(Work work) {
  try {
    work();
  } catch (const td3::Error&) {
  }
}

// Mutating bytes nearly always breaks a length further out. So the mutator takes a message apart,
// changes one field at some depth, and puts it together again.

struct Field {
  std::uint64_t tag, number = 0;
  std::string bytes = {};
};

bool read_number(std::string_view& from, std::uint64_t& number) {
  number = 0;
  for (unsigned shift = 0; shift < 64 && !from.empty(); shift += 7) {
    const auto byte = static_cast<std::uint8_t>(from[0]);
    from.remove_prefix(1);
    number |= std::uint64_t{byte & 127u} << shift;
    if (byte < 128) return true;
  }
  return false;
}

void write_number(std::string& to, std::uint64_t number) {
  for (; number >= 128; number >>= 7) to += static_cast<char>(number | 128);
  to += static_cast<char>(number);
}

/// Nothing, unless all of `bytes` is a message.
std::vector<Field> split(std::string_view bytes) {
  std::vector<Field> fields;
  for (std::uint64_t tag; !bytes.empty();) {
    if (!read_number(bytes, tag) || tag < 8) return {};
    Field& field = fields.emplace_back(Field{tag, 4});
    if (tag % 8 != 5 && ((tag % 8 != 0 && tag % 8 != 2) || !read_number(bytes, field.number)))
      return {};
    if (tag % 8 == 0) continue;
    if (field.number > bytes.size()) return {};
    field.bytes = bytes.substr(0, field.number);
    bytes.remove_prefix(field.number);
  }
  return fields;
}

std::string join(const std::vector<Field>& fields) {
  std::string bytes;
  for (const Field& field : fields) {
    write_number(bytes, field.tag);
    if (field.tag % 8 != 5)
      write_number(bytes, field.tag % 8 == 0 ? field.number : field.bytes.size());
    bytes += field.bytes;
  }
  return bytes;
}

std::uint64_t telling_number(std::mt19937& random) {
  constexpr std::int64_t far[] = {100,       1 << 22,   1 << 24,   1 << 26,
                                  INT32_MAX, 1ll << 32, INT64_MAX, INT64_MIN};
  return static_cast<std::uint64_t>(random() % 5 ? std::int64_t(random() % 14) - 4
                                                 : far[random() % 8]);
}

std::string mutate_leaf(std::string bytes, std::mt19937& random) {
  static const std::vector<std::string> operators = plan::operator_names();
  const std::size_t size = bytes.size();
  if (size > 0 && bytes[0] >= 'A' && bytes[0] <= 'Z' && random() % 2) {
    return operators[random() % operators.size()];
  }
  if (size > 0 && size % 8 == 0 && random() % 4) {
    const std::uint64_t number = telling_number(random);
    std::memcpy(&bytes[random() % (size / 8) * 8], &number, 8);
    return bytes;
  }
  bytes.resize(size + 8);
  bytes.resize(LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(bytes.data()), size, size + 8));
  return bytes;
}

std::string mutate(const std::string& bytes, std::mt19937& random, int depth) {
  std::vector<Field> fields = split(bytes);
  if (fields.empty() || random() % 24 == 0) return mutate_leaf(bytes, random);
  auto chosen = fields.begin() + std::ptrdiff_t(random() % fields.size());
  for (auto field = fields.begin(); depth == 0 && field != fields.end(); ++field) {
    if (field->tag / 8 == 7 && random() % 4) chosen = field;  // the graph
  }
  const auto action = depth == 0 ? 9 : random() % 16;
  if (action == 0) {
    fields.erase(chosen);
  } else if (action == 1) {
    fields.insert(chosen, Field(*chosen));
  } else if (chosen->tag % 8 == 0) {
    chosen->number = telling_number(random);
  } else {
    chosen->bytes = mutate(chosen->bytes, random, depth + 1);
    if (chosen->tag % 8 == 5) chosen->bytes.resize(4);
  }
  return join(fields);
}

}  // namespace

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  std::mt19937 random(seed);
  const std::string changed = mutate({reinterpret_cast<const char*>(data), size}, random, 0);
  if (changed.size() > most) return LLVMFuzzerMutate(data, size, most);
  std::memcpy(data, changed.data(), changed.size());
  return changed.size();
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  may_be_refused([&] {
    const onnx::Model model = onnx::parse({reinterpret_cast<const char*>(data), size});
    may_be_refused([&] { read_sealed_contract(model.metadata, onnx::canonical_form(model)); });
    may_be_refused([&] { read_contract(model.metadata); });
    plan_and_step(model);
  });
  return 0;
}
