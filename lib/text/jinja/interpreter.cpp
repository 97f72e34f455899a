#include "lib/text/jinja/interpreter.h"

#include <algorithm>
#include <deque>
#include <map>

#include "formats/limits.h"
#include "lib/text/jinja/budget.h"
#include "lib/text/jinja/builtins.h"
#include "lib/text/jinja/operators.h"
#include "lib/text/jinja/parser.h"
#include "lib/text/jinja/printing.h"

namespace lfm::jinja {
namespace {

using enum Node::Type;

struct Scope;
using ScopePtr = std::shared_ptr<Scope>;

struct Scope {
  ScopePtr parent;
  std::map<std::string, Value> variables;
};

ScopePtr inside(ScopePtr parent) { return std::make_shared<Scope>(Scope{std::move(parent)}); }

enum class Flow { kNext, kBreak, kContinue };

Value loop_state(const Items& items, int64_t index) {
  const int64_t length = std::ssize(items);
  Entries state = {{"index0", index},
                   {"index", index + 1},
                   {"first", index == 0},
                   {"last", index + 1 == length},
                   {"length", length},
                   {"revindex0", length - index - 1},
                   {"revindex", length - index},
                   {"depth0", int64_t{0}},
                   {"depth", int64_t{1}}};
  if (index > 0) state.emplace_back("previtem", items[index - 1]);
  if (index + 1 < length) state.emplace_back("nextitem", items[index + 1]);
  return {std::move(state), Kind::kLoop};
}

class Interpreter {
 public:
  std::string run(const Node& root, const Entries& variables) {
    const ScopePtr scope = inside(nullptr);
    scope->variables["namespace"] = Value::function([this](const Arguments& arguments) {
      spend_steps(kStepsPerIteration);
      return Value::namespace_at(&namespaces_.emplace_back(entries_from(arguments)));
    });
    for (const auto& [name, value] : global_functions()) scope->variables[name.text()] = value;
    for (const auto& [name, value] : variables) scope->variables[name.text()] = value;
    try {
      return capture(root, scope);
    } catch (const Failure& failure) {
      throw Failure(failure.what(), line_);
    }
  }

 private:
  static constexpr uint64_t kStepsPerIteration = 8;

  /// One level of recursion, and one step.
  struct Descent {
    Descent(Interpreter& owner, const Node& node) : interpreter(owner) {
      interpreter.line_ = node.line;
      spend_steps(1);
      if (++interpreter.depth_ > limits::kTemplateCallDepth) fail("macros call each other too deeply");
    }
    ~Descent() { --interpreter.depth_; }
    Interpreter& interpreter;
  };

  /// For the operands of operations whose time grows with their size. A result pays when it is made.
  static Value charged(Value value) {
    spend_bytes(value.weight());
    return value;
  }

  std::string capture(const Node& block, const ScopePtr& scope) {
    std::string out;
    execute(block, inside(scope), out);
    return out;
  }

  Flow execute(const Node& node, const ScopePtr& scope, std::string& out) {
    const Descent descent(*this, node);
    const std::vector<Node>& parts = node.children;
    switch (node.type) {
      case kBlock:
        for (const Node& statement : parts) {
          if (const Flow flow = execute(statement, scope, out); flow != Flow::kNext) return flow;
        }
        break;
      case kOutput:
        check_size((out += to_text(charged(evaluate(parts[0], scope)))).size());
        break;
      case kIf:
        for (size_t i = 0; i < parts.size(); i += 2) {
          if (evaluate(parts[i], scope).truthy()) return execute(parts[i + 1], scope, out);
        }
        break;
      case kFor:
        return run_loop(node, scope, out);
      case kSet:
        bind(parts[0], evaluate(parts[1], scope), scope);
        break;
      case kMacro:
        // The scope holds the macro, so the macro must not hold the scope.
        scope->variables[node.name] =
            Value::function([this, &node, home = std::weak_ptr(scope)](const Arguments& arguments) {
              if (home.expired()) unsupported("calling a macro after the end of the block that defines it");
              return call_macro(node, home.lock(), arguments);
            });
        break;
      default:
        return node.type == kBreak ? Flow::kBreak : Flow::kContinue;
    }
    return Flow::kNext;
  }

  void bind(const Node& target, const Value& value, const ScopePtr& scope) {
    if (target.type == kName) {
      scope->variables[target.name] = value;
    } else if (target.type == kAttribute) {
      assign(evaluate(target.children[0], scope).attributes(), target.name, value);
    } else {
      const Items items = value.iterate(target.children.size() + 1);
      if (items.size() != target.children.size()) fail("the number of values to unpack is wrong");
      for (size_t i = 0; i < items.size(); ++i) bind(target.children[i], items[i], scope);
    }
  }

  Flow run_loop(const Node& node, const ScopePtr& scope, std::string& out) {
    const auto scope_for = [&](const Value& item) {
      spend_steps(kStepsPerIteration);
      ScopePtr inner = inside(scope);
      bind(node.children[0], item, inner);
      return inner;
    };
    // A loop's condition may read what the body changes, and Jinja tests each item only when it gets to it.
    const Node &condition = node.children[2], &body = node.children[3];
    const bool lazy = condition.type != kLiteral && !looks_ahead(body);
    const auto rejects = [&](const Value& item) { return !evaluate(condition, scope_for(item)).truthy(); };
    const Items all = evaluate(node.children[1], scope).iterate();
    spend_steps(all.size());
    Items items;
    size_t examined = 0;
    bool completed_one = false;
    for (int64_t index = 0;; ++index) {
      for (; examined < all.size() && (!lazy || index == std::ssize(items)); ++examined) {
        if (!rejects(all[examined])) items.push_back(all[examined]);
      }
      if (index == std::ssize(items)) break;
      const ScopePtr inner = scope_for(items[index]);
      inner->variables["loop"] = loop_state(items, index);
      const Flow flow = execute(body, inner, out);
      if (flow == Flow::kBreak) break;
      completed_one |= flow == Flow::kNext;
    }
    return completed_one ? Flow::kNext : execute(node.children[4], inside(scope), out);
  }

  /// Whether `node` uses `loop` for anything but what the items so far decide.
  static bool looks_ahead(const Node& node) {
    spend_steps(1);
    if (node.type == kAttribute && node.children[0].type == kName &&
        (node.name == "index" || node.name == "index0" || node.name == "first" || node.name == "previtem")) {
      return false;
    }
    return (node.type == kName && node.name == "loop") || std::ranges::any_of(node.children, looks_ahead);
  }

  Value call_macro(const Node& macro, const ScopePtr& home, const Arguments& arguments) {
    const ScopePtr scope = inside(home);
    size_t used = 0;
    for (size_t i = 0; i + 1 < macro.children.size(); ++i) {
      const Node& parameter = macro.children[i + 1];
      const Value* value =
          i < arguments.positional.size() ? &arguments.positional[i] : find_name(arguments.named, parameter.name);
      used += value != nullptr ? 1 : 0;
      scope->variables[parameter.name] = value != nullptr ? *value
                                         : parameter.children.empty()
                                             ? Value::undefined("'" + parameter.name + "' was not given")
                                             : evaluate(parameter.children[0], scope);
    }
    if (used != arguments.positional.size() + arguments.named.size()) {
      fail("the macro '" + macro.name + "' is given an argument that it does not take");
    }
    return capture(macro.children[0], scope);
  }

  Items evaluate_children(const Node& node, const ScopePtr& scope) {
    Items values;
    for (const Node& child : node.children) values.push_back(evaluate(child, scope));
    return values;
  }

  /// A call, a filter or a test.
  Value invoke(const Node& node, const ScopePtr& scope) {
    const Value subject = evaluate(node.children[0], scope);
    Arguments arguments;
    for (size_t i = 1; i < node.children.size(); ++i) {
      const Node& argument = node.children[i];
      if (argument.type == kKeyword) {
        arguments.named.emplace_back(argument.name, evaluate(argument.children[0], scope));
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    if (node.type == kTest && arguments.positional.empty()) return apply_test(node.name, subject, arguments);
    if (node.name != "length") charged(subject);
    if (node.type == kTest) return apply_test(node.name, subject, arguments);
    return node.type == kCall ? subject.call(arguments) : apply_filter(node.name, subject, arguments);
  }

  Value evaluate_comparison(const Node& node, const ScopePtr& scope) {
    Value left = evaluate(node.children[0], scope);
    for (size_t i = 1; i < node.children.size(); ++i) {
      Value right = charged(evaluate(node.children[i].children[0], scope));
      if (!compare(node.children[i].name, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  /// The nodes that need the values of all their children.
  static Value combine(const Node& node, Items values) {
    switch (node.type) {
      case kList:
      case kTuple:
        return {std::move(values), node.type == kList ? Kind::kList : Kind::kTuple};
      case kDict: {
        Entries entries;
        for (size_t i = 0; i < values.size(); i += 2) assign(entries, values[i], values[i + 1]);
        return entries;
      }
      case kAttribute:
        return get_attribute(values[0], node.name);
      case kItem:
        return get_item(values[0], values[1]);
      case kSlice:
        return get_slice(charged(values[0]), values[1], values[2], values[3]);
      case kNot:
        return !values[0].truthy();
      default:
        return calculate(node.name, values[0], values[1]);
    }
  }

  Value evaluate(const Node& node, const ScopePtr& scope) {
    const Descent descent(*this, node);
    switch (node.type) {
      case kLiteral:
        return node.value;
      case kName:
        for (const Scope* level = scope.get(); level != nullptr; level = level->parent.get()) {
          if (const auto found = level->variables.find(node.name); found != level->variables.end())
            return found->second;
        }
        return Value::undefined("'" + node.name + "' is undefined");
      case kAnd:
      case kOr: {
        const Value left = evaluate(node.children[0], scope);
        return left.truthy() == (node.type == kOr) ? left : evaluate(node.children[1], scope);
      }
      case kConditional:
        return evaluate(node.children[evaluate(node.children[0], scope).truthy() ? 1 : 2], scope);
      case kComparison:
        return evaluate_comparison(node, scope);
      case kCall:
      case kFilter:
      case kTest:
        return invoke(node, scope);
      case kCapture:
        return capture(node.children[0], scope);
      default:
        return combine(node, evaluate_children(node, scope));
    }
  }

  std::deque<Entries> namespaces_;
  Budget budget_;
  int depth_ = 0, line_ = 0;
};

}  // namespace

std::string render(std::string_view source, const Entries& variables) {
  return Interpreter().run(parse(source), variables);
}

}  // namespace lfm::jinja
