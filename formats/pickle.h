// Python's pickle format, read as data. What a pickle asks to be called is recorded, and never called.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace lfm {

class Pickle {
 public:
  enum class Kind : uint8_t {
    None,
    Integer,  ///< Booleans too.
    Real,     ///< Its value is not kept.
    Text,
    Binary,
    List,        ///< Tuples too.
    Dict,        ///< Ordered ones too. `items` holds keys and values in turn.
    Global,      ///< `text` is "module.name".
    Call,        ///< Of the global that `text` names, with `items` as the arguments.
    Persistent,  ///< A reference to something outside the pickle, described by `items`.
  };

  /// Lives as long as its pickle. Values may refer to each other in circles.
  struct Value {
    Kind kind = Kind::None;
    int64_t integer = 0;
    std::string_view text;
    std::vector<const Value*> items;
    const Value* state = nullptr;  ///< What `__setstate__` would get.

    /// A dict's value for a key that is text, or null.
    const Value* find(std::string_view key) const;
  };

  /// Reads protocols 2 to 5. Refuses a pickle that names a global which `is_known` does not accept.
  Pickle(std::string content, std::string where, const std::function<bool(std::string_view)>& is_known);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Value& root() const { return *root_; }
  /// Gives `value` back if it is of this kind and has at least so many items, and throws otherwise.
  const Value& expect(const Value& value, Kind kind, size_t items = 0) const;

 private:
  class Machine;
  [[noreturn]] void malformed(std::string_view problem) const;

  std::string content_, where_;
  std::deque<Value> values_;
  std::deque<std::string> names_;
  const Value* root_ = nullptr;
};

}  // namespace lfm
