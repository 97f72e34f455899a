// A template's syntax tree.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "lib/text/jinja/value.h"

namespace lfm::jinja {

struct Node {
  /// Each comment lists the children.
  enum class Type {
    kLiteral,      // None; `value`.
    kName,         // None; `name`. As a macro's parameter: its default, if any.
    kList,         // Items.
    kTuple,        // Items.
    kDict,         // Key, value, key, value, ...
    kAttribute,    // Object; `name`.
    kItem,         // Object, key.
    kSlice,        // Object, start, stop, step.
    kCall,         // Function, arguments.
    kFilter,       // Subject, arguments; `name`.
    kTest,         // Subject, arguments; `name`.
    kKeyword,      // The value of the argument called `name`.
    kNot,          // Operand.
    kAnd,          // Left, right.
    kOr,           // Left, right.
    kArithmetic,   // Left, right; `name` is the operator.
    kComparison,   // The first operand, then a keyword node for each operator and its right operand.
    kConditional,  // Condition, then, else.
    kCapture,      // A statement, whose output is the value.

    kBlock,   // Statements.
    kOutput,  // Expression.
    kIf,      // Condition, block, condition, block, ...
    kFor,     // Target, iterable, condition, block, else block.
    kSet,     // Target, value.
    kMacro,   // Block, parameters; `name`.
    kBreak,
    kContinue,
  };

  Type type;
  int line = 0;
  int height = 1;
  std::string name;
  Value value;
  std::vector<Node> children;
};

/// Gives a block.
Node parse(std::string_view source);

}  // namespace lfm::jinja
