#include <algorithm>
#include <array>
#include <cmath>

#include "plan/fusion/passes.hpp"

namespace td3::detail::plan {
namespace {

/// An expression over the steps of a plan.
struct Pattern {
  enum class Form {
    any,      ///< a buffer, the same one wherever the slot appears
    number,   ///< a constant whose elements all are `value`
    epsilon,  ///< a constant whose elements are all the same
    map,
    mean,    ///< of each row
    spread,  ///< one element for each row, repeated along it
  } form;
  std::vector<Pattern> inputs = {};
  Op op = Op::Add;
  std::size_t slot = 0;
  float value = 0;
};
using Form = Pattern::Form;

Pattern any(std::size_t slot) { return {Form::any, {}, Op::Add, slot}; }
Pattern number(float value) { return {Form::number, {}, Op::Add, 0, value}; }
template <class... Inputs>
Pattern of(Op op, const Inputs&... inputs) {
  return {Form::map, {inputs...}, op};
}
Pattern operator+(const Pattern& x, const Pattern& y) { return of(Op::Add, x, y); }
Pattern operator-(const Pattern& x, const Pattern& y) { return of(Op::Sub, x, y); }
Pattern operator*(const Pattern& x, const Pattern& y) { return of(Op::Mul, x, y); }
Pattern operator/(const Pattern& x, const Pattern& y) { return of(Op::Div, x, y); }

struct Rule {
  Pattern pattern;
  /// Empty for Normalize.
  std::optional<Map> result;
  /// The rule saves no arithmetic, so it applies only where nothing else needs the inner step.
  bool needs_sole_reader = false;
};

std::vector<Rule> make_rules() {
  const Pattern x = any(0), y = any(1), z = any(2), one = number(1), half = number(0.5f);
  const auto mean = [](const Pattern& input) { return Pattern{Form::mean, {input}}; };
  const auto spread = [](const Pattern& input) { return Pattern{Form::spread, {input}}; };
  const Pattern centred = x - spread(mean(x));
  const Pattern deviation = of(Op::Sqrt, mean(centred * centred) + Pattern{Form::epsilon});
  std::vector<Rule> rules = {
      {centred / spread(deviation), std::nullopt},
      {x * of(Op::Sigmoid, x), Map{Op::Swish, 1}},
      {x * of(Op::Tanh, of(Op::Softplus, x)), Map{Op::Mish}},
      {x * of(Op::Sigmoid, x * of(Op::MulAdd, x * x, number(0.0713548163f), number(1.59576912f))),
       Map{Op::GeluTanh}},
      {x / (one + of(Op::Abs, x)), Map{Op::Softsign}},
      {of(Op::Min, of(Op::Max, x, y), z), Map{Op::MaxMin}, true},
      {of(Op::Max, of(Op::Min, x, y), z), Map{Op::MinMax}, true},
      {x * y + z, Map{Op::MulAdd}, true},
      {(x - y) / z, Map{Op::SubDiv}, true},
  };
  for (const Pattern& scaled : {x / number(1.41421356f), x * number(0.707106781f)}) {
    const Pattern gate = of(Op::Erf, scaled) + one;
    for (const Pattern& whole : {x * gate * half, x * half * gate, x * (gate * half)}) {
      rules.push_back({whole, Map{Op::Gelu}});
    }
  }
  return rules;
}

/// What a match has bound so far.
struct Bindings {
  std::array<std::optional<BufferId>, 3> slots;
  std::size_t row = 0;
  float epsilon = 0;

  bool bind_row(std::size_t size) { return size == (row = row ? row : size); }
};

class Matcher {
 public:
  Matcher(const Plan& plan, const Reads& reads)
      : plan_(plan),
        reads_(reads),
        writers_(plan.buffers.size()),
        uniform_(plan.buffers.size(), NAN) {
    for (const Step& step : plan.steps) writers_[step.output] = &step;
    for (std::size_t id = 0; id < uniform_.size(); ++id) {
      const std::vector<float>& all = plan.buffers[id].constant;
      if (!all.empty() && std::equal(all.begin() + 1, all.end(), all.begin()))
        uniform_[id] = all[0];
    }
  }

  std::optional<Bindings> apply(const Rule& rule, const Step& step) {
    sole_reader_ = rule.needs_sole_reader;
    Bindings bound;
    return match_step(rule.pattern, step, bound) ? std::optional(bound) : std::nullopt;
  }

 private:
  bool match(const Pattern& pattern, BufferId id, Bindings& bound) const {
    if (pattern.form == Form::any) {
      std::optional<BufferId>& slot = bound.slots[pattern.slot];
      return id == *(slot = slot.value_or(id));
    }
    if (pattern.form == Form::number) return uniform_[id] == pattern.value;
    if (pattern.form == Form::epsilon) return !std::isnan(bound.epsilon = uniform_[id]);
    return writers_[id] && (!sole_reader_ || reads_[id] == 1) &&
           match_step(pattern, *writers_[id], bound);
  }

  bool match_step(const Pattern& pattern, const Step& step, Bindings& bound) const {
    if (pattern.form != Form::map) {
      const std::size_t row = pattern.form == Form::mean ? averaged(step) : repeated(step);
      return row != 0 && bound.bind_row(row) && match(pattern.inputs[0], step.inputs[0], bound);
    }
    const Map* map = std::get_if<Map>(&step.work);
    if (!map || map->op != pattern.op) return false;
    const Op op = map->op;
    const bool commutes = op == Op::Add || op == Op::Mul || op == Op::Min || op == Op::Max;
    for (std::size_t swap = 0; swap <= std::size_t{commutes}; ++swap) {
      Bindings tried = bound;
      bool all = true;
      for (std::size_t i = 0; all && i < step.inputs.size(); ++i) {
        all = match(pattern.inputs[i], step.inputs[i ^ swap], tried);
      }
      if (all) {
        bound = tried;
        return true;
      }
    }
    return false;
  }

  /// The length of the rows that a step takes the mean of, or 0.
  static std::size_t averaged(const Step& step) {
    const Reduce* reduce = std::get_if<Reduce>(&step.work);
    return reduce && reduce->kind == Reduction::mean ? reduce->size : 0;
  }

  /// How often a step repeats each element of its input in turn, or 0.
  std::size_t repeated(const Step& step) const {
    const Copy* copy = std::get_if<Copy>(&step.work);
    if (!copy || step.inputs.size() != 1 ||
        copy->runs.size() != plan_.buffers[step.inputs[0]].size) {
      return 0;
    }
    for (std::size_t i = 0; i < copy->runs.size(); ++i) {
      const Copy::Run& run = copy->runs[i];
      if (run.offset != i || run.stride != 0 || run.size != copy->runs[0].size) return 0;
    }
    return copy->runs[0].size;
  }

  const Plan& plan_;
  const Reads& reads_;
  std::vector<const Step*> writers_;
  /// The one number in a constant buffer; NaN for any other buffer.
  std::vector<float> uniform_;
  bool sole_reader_ = false;
};

}  // namespace

void fuse_patterns(Plan& plan, const Reads& reads) {
  static const std::vector<Rule> rules = make_rules();
  Matcher matcher(plan, reads);
  for (Step& step : plan.steps) {
    for (const Rule& rule : rules) {
      const std::optional<Bindings> bound = matcher.apply(rule, step);
      if (!bound) continue;
      step.work = Normalize{bound->row, bound->epsilon};
      if (rule.result) step.work = *rule.result;
      step.inputs.clear();
      for (const std::optional<BufferId>& slot : bound->slots) {
        if (slot) step.inputs.push_back(*slot);
      }
      break;
    }
  }
}

}  // namespace td3::detail::plan
