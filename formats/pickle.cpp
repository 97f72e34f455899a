#include "formats/pickle.h"

#include <fmt/core.h>

#include <cstring>
#include <map>

#include "formats/error.h"
#include "formats/limits.h"

namespace lfm {
namespace {

constexpr std::string_view kOrderedDict = "collections.OrderedDict";
constexpr size_t kMostArguments = 8;  // Those that rebuild a tensor.

// clang-format off
/// Named as in Python's pickletools.
enum class Op : uint8_t {
  Mark = '(', Stop = '.', None = 'N', BinInt = 'J', BinInt1 = 'K', BinInt2 = 'M', BinFloat = 'G', BinUnicode = 'X',
  BinBytes = 'B', ShortBinBytes = 'C', EmptyList = ']', EmptyTuple = ')', EmptyDict = '}', Tuple = 't', Append = 'a',
  Appends = 'e', SetItem = 's', SetItems = 'u', Global = 'c', Reduce = 'R', Build = 'b', BinPersId = 'Q',
  BinGet = 'h', LongBinGet = 'j', BinPut = 'q', LongBinPut = 'r',
  Proto = 0x80, NewObj = 0x81, Tuple1 = 0x85, Tuple2 = 0x86, Tuple3 = 0x87, NewTrue = 0x88, NewFalse = 0x89,
  Long1 = 0x8A, ShortBinUnicode = 0x8C, StackGlobal = 0x93, Memoize = 0x94, Frame = 0x95,
};
// clang-format on

}  // namespace

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, const std::function<bool(std::string_view)>& is_known)
      : pickle_(pickle), is_known_(is_known), rest_(pickle.content_) {}

  const Value* run() {
    if (!rest_.starts_with(static_cast<char>(Op::Proto))) pickle_.malformed("it does not start as one");
    for (uint64_t steps = 0; steps < limits::kPickleSteps; ++steps) {
      const auto op = static_cast<Op>(number<uint8_t>());
      if (op == Op::Stop) return &pop();
      step(op);
    }
    pickle_.malformed("it holds more values than any real model's");
  }

 private:
  // clang-format off
  void step(Op op) {
    switch (op) {
      case Op::Proto: take(1); return;
      case Op::Frame: take(8); return;
      case Op::Mark: return marks_.push_back(stack_.size());

      case Op::None: return push({});
      case Op::NewTrue: return push({Kind::Integer, 1});
      case Op::NewFalse: return push({Kind::Integer, 0});
      case Op::BinInt: return push({Kind::Integer, number<int32_t>()});
      case Op::BinInt1: return push({Kind::Integer, number<uint8_t>()});
      case Op::BinInt2: return push({Kind::Integer, number<uint16_t>()});
      case Op::Long1: return push({Kind::Integer, long_integer()});
      case Op::BinFloat: take(8); return push({Kind::Real});
      case Op::BinUnicode: return push({Kind::Text, 0, take(number<uint32_t>())});
      case Op::ShortBinUnicode: return push({Kind::Text, 0, take(number<uint8_t>())});
      case Op::BinBytes: return push({Kind::Binary, 0, take(number<uint32_t>())});
      case Op::ShortBinBytes: return push({Kind::Binary, 0, take(number<uint8_t>())});

      case Op::EmptyDict: return push({Kind::Dict});
      case Op::EmptyList:
      case Op::EmptyTuple: return push_tuple(0);
      case Op::Tuple1: return push_tuple(1);
      case Op::Tuple2: return push_tuple(2);
      case Op::Tuple3: return push_tuple(3);
      case Op::Tuple: return push_tuple(since_mark());
      case Op::Append: return extend(Kind::List, 1);
      case Op::Appends: return extend(Kind::List, since_mark());
      case Op::SetItem: return extend(Kind::Dict, 2);
      case Op::SetItems: return extend(Kind::Dict, since_mark());

      case Op::BinPut: return remember(number<uint8_t>());
      case Op::LongBinPut: return remember(number<uint32_t>());
      case Op::Memoize: return remember(memo_.size());
      case Op::BinGet: return recall(number<uint8_t>());
      case Op::LongBinGet: return recall(number<uint32_t>());

      case Op::Global: { const std::string_view module = line(); return push_global(module, line()); }
      case Op::StackGlobal: { const std::string_view name = pop(Kind::Text).text; return push_global(pop(Kind::Text).text, name); }
      case Op::Reduce:
      case Op::NewObj: return push_call();
      case Op::BinPersId: return push({Kind::Persistent, 0, {}, pop_arguments()});
      case Op::Build: { const Value& state = pop(); top().state = &state; return; }
      default: pickle_.malformed(fmt::format("it has the instruction {:#04x}, which saved models do not use", static_cast<int>(op)));
    }
  }
  // clang-format on

  std::string_view take(size_t count) {
    if (count > rest_.size()) pickle_.malformed("it ends too soon");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T number() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  int64_t long_integer() {
    const std::string_view bytes = take(number<uint8_t>());
    if (bytes.size() > sizeof(int64_t)) pickle_.malformed("it has an integer of more than 64 bits");
    if (bytes.empty()) return 0;
    int64_t value = (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  void push(Value value) { stack_.push_back(&pickle_.values_.emplace_back(std::move(value))); }

  void require_depth(size_t count) const {
    if (count > stack_.size()) pickle_.malformed("it takes a value that it has not made");
  }

  Value& top() {
    require_depth(1);
    return *stack_.back();
  }

  const Value& pop() {
    const Value& value = top();
    stack_.pop_back();
    return value;
  }
  const Value& pop(Kind kind) { return pickle_.expect(pop(), kind); }

  std::vector<const Value*> pop_items(size_t count) {
    require_depth(count);
    std::vector<const Value*> items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  /// A copy, so that a remembered tuple must be short, or a small pickle could fill the memory.
  std::vector<const Value*> pop_arguments() {
    const Value& tuple = pop(Kind::List);
    if (tuple.items.size() > kMostArguments) pickle_.malformed("it has a call with too many arguments");
    return tuple.items;
  }

  size_t since_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) pickle_.malformed("it closes a list that is not open");
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void push_tuple(size_t count) { push({Kind::List, 0, {}, pop_items(count)}); }

  void extend(Kind kind, size_t count) {
    if (kind == Kind::Dict && count % 2 != 0) pickle_.malformed("it has a key without a value");
    const std::vector<const Value*> items = pop_items(count);
    Value& container = top();
    pickle_.expect(container, kind);
    container.items.append_range(items);
  }

  void remember(uint64_t key) { memo_[key] = &top(); }

  void recall(uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) pickle_.malformed("it recalls a value that it has not kept");
    stack_.push_back(found->second);
  }

  void push_global(std::string_view module, std::string_view name) {
    const std::string& whole = pickle_.names_.emplace_back(fmt::format("{}.{}", module, name));
    if (whole != kOrderedDict && !is_known_(whole)) {
      throw Error(
          pickle_.where_, fmt::format("the pickle asks for {:.80}, which is code and not plain data", whole),
          "Nothing was run. If you trust the file, load it in Python and save only its weights or its tokenizer");
    }
    push({Kind::Global, 0, whole});
  }

  void push_call() {
    std::vector<const Value*> arguments = pop_arguments();
    const std::string_view callee = pop(Kind::Global).text;
    const bool is_dict = callee == kOrderedDict && arguments.empty();
    push(is_dict ? Value{Kind::Dict} : Value{Kind::Call, 0, callee, std::move(arguments)});
  }

  Pickle& pickle_;
  const std::function<bool(std::string_view)>& is_known_;
  std::string_view rest_;
  std::vector<Value*> stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Value*> memo_;
};

const Pickle::Value* Pickle::Value::find(std::string_view key) const {
  for (size_t i = 0; kind == Kind::Dict && i < items.size(); i += 2) {
    if (items[i]->kind == Kind::Text && items[i]->text == key) return items[i + 1];
  }
  return nullptr;
}

Pickle::Pickle(std::string content, std::string where, const std::function<bool(std::string_view)>& is_known)
    : content_(std::move(content)), where_(std::move(where)) {
  root_ = Machine(*this, is_known).run();
}

const Pickle::Value& Pickle::expect(const Value& value, Kind kind, size_t items) const {
  if (value.kind != kind || value.items.size() < items) malformed("it has a value of an unexpected kind");
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter): this pickle owns it.
}

void Pickle::malformed(std::string_view problem) const {
  throw Error(where_, fmt::format("the pickle cannot be read: {}", problem), "Download or save the file again");
}

}  // namespace lfm
