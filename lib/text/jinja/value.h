// The values that a template computes with, which behave as Python's do.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace lfm::jinja {

/// Why a template cannot be parsed or rendered.
struct Failure : std::runtime_error {
  explicit Failure(const std::string& cause, int at_line = 0) : std::runtime_error(cause), line(at_line) {}

  int line;
};

/// The template itself refuses its input, through `raise_exception`.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void fail(const std::string& cause);
/// For what Jinja or Python can do and we cannot.
[[noreturn]] void unsupported(const std::string& what);
/// Fails if a text or a value of this size is over the limit.
void check_size(uint64_t bytes);

class Value;
struct Arguments;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;
using Function = std::function<Value(const Arguments&)>;

enum class Kind {
  kUndefined,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kView,       // Of a dict's keys, values or items.
  kGenerator,  // From `map`, `select` and the like: always true, without a length, and good for one pass.
  kDict,
  kNamespace,
  kLoop,
  kFunction,
};

/// Cheap to copy. Only namespaces can change, and the interpreter owns those, so values form no cycles.
class Value {
 public:
  Value() = default;
  Value(bool value) : kind_(Kind::kBool), data_(int64_t{value}) {}
  Value(int64_t value) : kind_(Kind::kInt), data_(value) {}
  Value(double value) : kind_(Kind::kFloat), data_(value) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Items items, Kind kind = Kind::kList);
  Value(Entries entries, Kind kind = Kind::kDict);

  static Value none();
  /// `reason` is the message for when the value is used.
  static Value undefined(std::string reason);
  /// `captured` is a value that the function holds on to.
  static Value function(Function body, const Value& captured = none());
  static Value namespace_at(Entries* attributes);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::kBool) || is(Kind::kInt); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  /// Python's name for the type.
  std::string type_name() const;
  /// About how many bytes the value takes when written out.
  uint64_t weight() const { return weight_; }

  /// Text from `safe` is Jinja's `Markup`, which escapes what is added to it.
  bool is_markup() const { return markup_; }
  Value with_markup(bool markup) const;

  // Each fails on a value of another kind.
  int64_t integer() const;
  double real() const;
  const std::string& text() const;
  const Items& items() const;
  const Entries& entries() const;
  Entries& attributes() const;
  Value call(const Arguments& arguments) const;

  bool truthy() const;
  int64_t length() const;
  /// What a `for` loop visits, or its first `most` values.
  Items iterate(size_t most = SIZE_MAX) const;

  /// Fails for "`action` a TYPE", or with an undefined value's reason.
  [[noreturn]] void cannot(const std::string& action) const;

 private:
  struct List;
  void contain(const Value& part);

  Kind kind_ = Kind::kUndefined;
  bool markup_ = false;
  int depth_ = 0;
  uint64_t weight_ = 8;
  std::variant<int64_t, double, Entries*, std::shared_ptr<const std::string>, std::shared_ptr<List>,
               std::shared_ptr<const Entries>, std::shared_ptr<const Function>>
      data_;
};

bool operator==(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

const Value* find(const Entries& entries, const Value& key);
const Value* find_name(const Entries& entries, std::string_view key);
void assign(Entries& entries, const Value& key, Value value);

struct Arguments {
  Items positional;
  Entries named;

  /// One value for each of `parameters`, given by position or by name; undefined where not given.
  Items bind(std::initializer_list<std::string_view> parameters) const;
};

/// Whether an optional argument holds something other than None.
inline bool given(const Value& argument) { return !argument.is(Kind::kUndefined) && !argument.is(Kind::kNone); }

}  // namespace lfm::jinja
