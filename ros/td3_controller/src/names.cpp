#include "names.hpp"

#include <algorithm>
#include <cctype>
#include <string_view>

namespace td3_controller {
namespace {

void make_lower_case(std::string& name) {
  for (char& letter : name) letter = char(std::tolower(static_cast<unsigned char>(letter)));
}

void remove_prefix(std::string& name, std::string_view prefix) {
  if (name.rfind(prefix, 0) == 0) name.erase(0, prefix.size());
}

void replace_suffix(std::string& name, std::string_view suffix, std::string_view by) {
  if (name.size() < suffix.size()) return;
  const std::size_t start = name.size() - suffix.size();
  if (name.compare(start, suffix.size(), suffix) == 0) name.replace(start, suffix.size(), by);
}

bool is_gain(std::string name, std::initializer_list<std::string_view> words) {
  make_lower_case(name);
  for (const char gap : {'_', '-', ' '})
    name.erase(std::remove(name.begin(), name.end(), gap), name.end());
  for (const char* prefix : {"default", "joint", "motor", "dof"}) remove_prefix(name, prefix);
  return std::find(words.begin(), words.end(), name) != words.end();
}

}  // namespace

std::string plain_name(std::string joint) {
  make_lower_case(joint);
  remove_prefix(joint, "joint_");
  replace_suffix(joint, "_joint", "");
  replace_suffix(joint, "_foot", "_wheel");
  return joint;
}

bool is_stiffness(const std::string& extra) {
  return is_gain(extra, {"stiffness", "kp", "kps", "pgain", "pgains"});
}

bool is_damping(const std::string& extra) {
  return is_gain(extra, {"damping", "kd", "kds", "dgain", "dgains"});
}

}  // namespace td3_controller
