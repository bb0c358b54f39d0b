#include "runtime/contract.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <set>

#include "limits.hpp"
#include "onnx/checksum.hpp"
#include "runtime/json.hpp"
#include "td3/error.hpp"
#include "text.hpp"

namespace td3::detail {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr const char* version_key = "td3.format_version";

std::size_t to_size(double value, std::size_t least) {
  if (value < static_cast<double>(least) || value != std::floor(value) ||
      value > static_cast<double>(limits::computed_elements)) {
    throw Error(
        join("a whole number from ", least, " to ", limits::computed_elements, " was expected"));
  }
  return static_cast<std::size_t>(value);
}

float to_float(double value) {
  // Halfway between the largest float and the next power of two: the first value to overflow.
  if (std::abs(value) >= 0x1.ffffffp127) throw Error("a number is too large for float32");
  constexpr double largest = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(value, -largest, largest));
}

void expect_size(std::size_t size, std::size_t expected) {
  if (size != expected) throw Error(join("it has ", size, " elements instead of ", expected));
}

std::vector<double> doubles(std::string_view text) {
  std::vector<double> values;
  for (const auto& value : json::numbers(text)) {
    if (!value) throw Error("a number was expected");
    values.push_back(*value);
  }
  return values;
}

std::vector<float> floats(std::string_view text) {
  std::vector<float> values;
  for (const double value : doubles(text)) values.push_back(to_float(value));
  return values;
}

std::vector<std::string> names(std::string_view text) {
  std::vector<std::string> list = json::strings(text);
  std::set<std::string_view> seen;
  for (const std::string& name : list) {
    if (name.empty()) throw Error("a name is empty");
    if (!seen.insert(name).second) throw Error("the name " + quote(name) + " is used twice");
  }
  return list;
}

class Entries {
 public:
  explicit Entries(const Metadata& metadata) : metadata_(metadata) {}

  /// Calls `use` with the entry's text, unless the entry is absent or says that it has no value.
  template <class Use>
  bool read(const std::string& key, Use use) const {
    const auto entry = metadata_.find("td3." + key);
    if (entry == metadata_.end() || entry->second == "unknown" || entry->second == "unbounded") {
      return false;
    }
    try {
      use(std::string_view(entry->second));
    } catch (const Error& error) {
      throw Error("the contract's td3." + key + " is invalid: " + error.what());
    }
    return true;
  }

  template <class Use>
  void require(const std::string& key, Use use) const {
    if (!read(key, use)) throw Error("the contract lacks td3." + key);
  }

  std::size_t size(const std::string& key, std::size_t least) const {
    std::size_t size = 0;
    require(key, [&](std::string_view text) { size = to_size(json::number(text), least); });
    return size;
  }

  std::vector<std::string> element_names(const std::string& key, std::size_t size) const {
    std::vector<std::string> list;
    read(key, [&](std::string_view text) { expect_size((list = names(text)).size(), size); });
    return list;
  }

  void range(const std::string& stem, std::size_t size, std::vector<float>& low,
             std::vector<float>& high) const {
    low = limit(stem + "_low", size, -infinity);
    high = limit(stem + "_high", size, infinity);
    for (std::size_t i = 0; i < size; ++i) {
      if (low[i] > high[i]) {
        throw Error(join("the contract's td3.", stem, "_low exceeds its high at element ", i));
      }
    }
  }

 private:
  std::vector<float> limit(const std::string& key, std::size_t size, float open) const {
    std::vector<float> values(size, open);
    read(key, [&](std::string_view text) {
      const auto list = json::numbers(text);
      expect_size(list.size(), size);
      for (std::size_t i = 0; i < size; ++i) values[i] = list[i] ? to_float(*list[i]) : open;
    });
    return values;
  }

  const Metadata& metadata_;
};

void check_version(const Metadata& metadata) {
  const Entries entries(metadata);
  const std::size_t version = entries.size("format_version", 1);
  if (version > format_version) {
    throw Error(join("the file has policy format ", version,
                     ", which is newer than this td3 reads (", format_version, "). Upgrade td3"));
  }
}

// Indexed by their enumerators.
constexpr const char* term_kinds[] = {"unknown",          "joint_position",  "joint_velocity",
                                      "angular_velocity", "linear_velocity", "gravity",
                                      "velocity_command"};
constexpr const char* action_kinds[] = {"unknown",      "joint_position", "joint_velocity",
                                        "joint_torque", "delta",          "gripper"};
constexpr const char* quaternions[] = {"none", "wxyz", "xyzw"};
constexpr const char* memory_kinds[] = {"history", "feedback", "unstable"};

template <class Kind, std::size_t count>
std::vector<Kind> read_kinds(const Entries& entries, const char* key, std::size_t size,
                             const char* const (&known)[count]) {
  std::vector<Kind> kinds(size);
  entries.read(key, [&](std::string_view text) {
    const std::vector<std::string> list = json::strings(text);
    expect_size(list.size(), size);
    for (std::size_t i = 0; i < size; ++i) {
      const auto found = std::find(known, known + count, list[i]);
      if (found == known + count) throw Error("there is no kind " + quote(list[i]));
      kinds[i] = static_cast<Kind>(found - known);
    }
  });
  return kinds;
}

/// A number for each term. JSON has no infinity, so 0 stands for it.
void read_for_terms(const Entries& entries, const char* key, std::vector<Term>& terms,
                    std::optional<double> Term::* member) {
  entries.read(key, [&](std::string_view text) {
    const auto list = json::numbers(text);
    expect_size(list.size(), terms.size());
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (list[i] && *list[i] < 0) throw Error("a number is negative");
      terms[i].*member = list[i] == 0.0 ? HUGE_VAL : list[i];
    }
  });
}

void read_term_safety(const Entries& entries, std::vector<Term>& terms) {
  const auto kinds =
      read_kinds<TermKind>(entries, "observation_term_kinds", terms.size(), term_kinds);
  read_for_terms(entries, "observation_term_max_tilt", terms, &Term::max_tilt);
  read_for_terms(entries, "observation_term_frozen_after", terms, &Term::frozen_after);
  const auto orders =
      read_kinds<Quaternion>(entries, "observation_term_quaternions", terms.size(), quaternions);
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const bool is_gravity = (terms[i].kind = kinds[i]) == TermKind::gravity;
    const bool is_quaternion = (terms[i].quaternion = orders[i]) != Quaternion::none;
    if (is_gravity ? terms[i].size != 3u + is_quaternion : terms[i].max_tilt || is_quaternion) {
      throw Error("the contract's term " + quote(terms[i].name) +
                  " must be gravity, of 3 elements or a quaternion of 4, to have that kind or a "
                  "max_tilt");
    }
  }
}

void read_saturation(const Entries& entries, Contract& contract) {
  // A file that does not say has a tanh for its bounds if td3 trained it, or scaled a checkpoint's.
  const Metadata& all = contract.metadata;
  const auto output = all.find("td3.source.output");
  const bool is_tanh =
      all.count("td3.source.algorithm") || (output != all.end() && output->second == "tanh");
  contract.action_saturates.assign(contract.action_size, is_tanh && !all.count("td3.source.spec"));
  entries.read("action_saturates", [&](std::string_view text) {
    const std::vector<double> flags = doubles(text);
    expect_size(flags.size(), contract.action_size);
    for (std::size_t i = 0; i < flags.size(); ++i) contract.action_saturates[i] = flags[i] != 0;
  });
}

void read_terms(const Entries& entries, Contract& contract) {
  std::vector<std::string> list;
  if (!entries.read("observation_terms", [&](std::string_view text) { list = names(text); }))
    return;
  entries.require("observation_term_sizes", [&](std::string_view text) {
    const std::vector<double> sizes = doubles(text);
    expect_size(sizes.size(), list.size());
    std::size_t offset = 0;
    for (std::size_t i = 0; i < list.size(); ++i) {
      contract.observation_terms.push_back({list[i], offset, to_size(sizes[i], 1)});
      offset += contract.observation_terms.back().size;
    }
    expect_size(offset, contract.observation_size);
  });
}

/// The range that warns lies within the space, so an ordinary step is compared with it alone.
void read_observation_ranges(const Entries& entries, Contract& contract) {
  const std::size_t size = contract.observation_size;
  std::vector<float>&low = contract.observation_warning_low,
  &high = contract.observation_warning_high;
  entries.range("observation", size, contract.observation_low, contract.observation_high);
  entries.range("observation_space", size, contract.observation_space_low,
                contract.observation_space_high);
  const bool has_margin = contract.metadata.count("td3.observation_warning_low") != 0;
  entries.range(has_margin ? "observation_warning" : "observation", size, low, high);
  for (std::size_t i = 0; i < size; ++i) {
    const float from = contract.observation_space_low[i], to = contract.observation_space_high[i];
    low[i] = std::clamp(low[i], from, to);
    high[i] = std::clamp(high[i], from, to);
  }
}

void read_safe_action(const Entries& entries, Contract& contract) {
  const auto inside = [&](float value, std::size_t i) {
    return std::clamp(value, contract.action_low[i], contract.action_high[i]);
  };
  for (std::size_t i = 0; i < contract.action_size; ++i)
    contract.safe_action.push_back(inside(0, i));
  entries.read("safe_action", [&](std::string_view text) {
    contract.safe_action = floats(text);
    expect_size(contract.safe_action.size(), contract.action_size);
    for (std::size_t i = 0; i < contract.action_size; ++i) {
      if (inside(contract.safe_action[i], i) != contract.safe_action[i]) {
        throw Error(join("element ", i, " is outside the action bounds"));
      }
    }
  });
}

Extras read_extras(const Entries& entries, const Contract& contract, const std::string& stem) {
  const std::string prefix = "td3." + stem;
  Extras extras;
  for (const auto& entry : contract.metadata) {
    if (entry.first.rfind(prefix, 0) != 0) continue;
    const std::string name = entry.first.substr(prefix.size());
    entries.require(stem + name, [&](std::string_view text) {
      expect_size((extras[name] = floats(text)).size(), contract.action_size);
    });
  }
  return extras;
}

void read_latch(const Entries& entries, Contract& contract) {
  contract.safe_extras = read_extras(entries, contract, "safe_extras.");
  for (const auto& entry : contract.safe_extras) {
    if (!contract.extras.count(entry.first))
      throw Error("the contract has a safe value of the unknown extra " + quote(entry.first));
  }
  entries.read("safe_time", [&](std::string_view text) {
    contract.safe_time = json::number(text);
    if (*contract.safe_time < 0) throw Error("it must not be negative");
  });
}

void read_check_vectors(const Entries& entries, Contract& contract) {
  std::size_t rows = 0;
  entries.require("check.observations", [&](std::string_view text) {
    contract.check_observations = floats(text);
    rows = contract.check_observations.size() / contract.observation_size;
    if (rows == 0 || rows > limits::check_rows) {
      throw Error(join("it must hold from 1 to ", limits::check_rows, " observations"));
    }
    expect_size(contract.check_observations.size(), rows * contract.observation_size);
  });
  entries.require("check.actions", [&](std::string_view text) {
    expect_size((contract.check_actions = doubles(text)).size(), rows * contract.action_size);
  });
  entries.require("check.tolerance", [&](std::string_view text) {
    expect_size((contract.tolerance = doubles(text)).size(), contract.action_size);
  });
}

}  // namespace

Contract read_contract(const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (!json::is_utf8(key) || !json::is_utf8(value)) {
      throw Error("the contract's " + quote(key) + " is not UTF-8 text");
    }
  }
  const Entries entries(metadata);
  Contract contract;
  contract.metadata = metadata;
  contract.sealed = metadata.count(version_key) != 0;
  if (contract.sealed) check_version(metadata);
  entries.require("checksum", [&](std::string_view text) {
    const std::string_view digits = text.substr(text.find(':') + 1);
    std::from_chars(digits.data(), digits.data() + digits.size(), contract.checksum, 16);
    if (onnx::checksum_text(contract.checksum) != text) throw Error("its form is unknown");
  });

  contract.observation_size = entries.size("observation_size", 1);
  contract.action_size = entries.size("action_size", 1);
  contract.state_size = entries.size("state_size", 0);
  contract.observation_names =
      entries.element_names("observation_names", contract.observation_size);
  contract.action_names = entries.element_names("action_names", contract.action_size);
  read_terms(entries, contract);
  read_observation_ranges(entries, contract);
  entries.range("action", contract.action_size, contract.action_low, contract.action_high);
  read_safe_action(entries, contract);
  contract.extras = read_extras(entries, contract, "extras.");
  read_term_safety(entries, contract.observation_terms);
  entries.range("observation_limit", contract.observation_size, contract.observation_limit_low,
                contract.observation_limit_high);
  contract.action_kinds =
      read_kinds<ActionKind>(entries, "action_kinds", contract.action_size, action_kinds);
  read_saturation(entries, contract);
  read_latch(entries, contract);
  entries.read("period", [&](std::string_view text) {
    contract.period = json::number(text);
    if (*contract.period <= 0) throw Error("it must be positive");
  });
  // A client cannot try the policy, so its server says what it found.
  if (const auto found = contract.metadata.extract("td3.server.memory_kind")) {
    const auto kind = std::find(memory_kinds, std::end(memory_kinds), found.mapped());
    if (kind != std::end(memory_kinds)) contract.memory_kind = MemoryKind(kind - memory_kinds);
  }
  if (contract.sealed) read_check_vectors(entries, contract);
  return contract;
}

Contract read_sealed_contract(const Metadata& metadata, std::string_view graph) {
  check_version(metadata);  // first, since a newer format may compute its checksum otherwise
  const auto stored = metadata.find(onnx::checksum_key);
  if (stored == metadata.end() ||
      stored->second != onnx::checksum_text(onnx::checksum(graph, metadata))) {
    throw Error(
        "the checksum does not match: the file was damaged or edited after export. Copy or export "
        "it again, or seal a deliberate edit with `td3 import FILE --reseal -o policy.onnx`");
  }
  return read_contract(metadata);
}

Contract bare_contract(std::size_t observation_size, std::size_t action_size,
                       std::string_view graph) {
  return read_contract({{"td3.observation_size", std::to_string(observation_size)},
                        {"td3.action_size", std::to_string(action_size)},
                        {"td3.state_size", "0"},
                        {onnx::checksum_key, onnx::checksum_text(onnx::checksum(graph, {}))}});
}

}  // namespace td3::detail

namespace td3 {

const char* to_string(TermKind kind) noexcept { return detail::term_kinds[std::size_t(kind)]; }
const char* to_string(Quaternion order) noexcept { return detail::quaternions[int(order)]; }
const char* to_string(ActionKind kind) noexcept { return detail::action_kinds[std::size_t(kind)]; }
const char* to_string(MemoryKind kind) noexcept { return detail::memory_kinds[std::size_t(kind)]; }

bool Contract::is_legged() const noexcept {
  const auto count = [&](ActionKind kind) {
    return std::size_t(std::count(action_kinds.begin(), action_kinds.end(), kind));
  };
  const std::size_t joints = count(ActionKind::joint_position);
  return joints > 0 && joints + count(ActionKind::gripper) == action_size &&
         std::any_of(observation_terms.begin(), observation_terms.end(),
                     [](const Term& term) { return term.kind == TermKind::gravity; });
}

}  // namespace td3
