#include "lib/text/jinja/parser.h"

#include <algorithm>
#include <charconv>

#include "formats/limits.h"
#include "lib/text/jinja/lexer.h"

namespace lfm::jinja {
namespace {

using enum Node::Type;
using Words = std::initializer_list<std::string_view>;

class Parser {
 public:
  explicit Parser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  /// Statements up to a tag named in `closers`, whose name is the next token afterwards.
  Node block(Words closers) {
    const Descent descent(*this);
    Node node = make(kBlock);
    while (!is(Token::Type::kEnd)) {
      if (is(Token::Type::kText)) {
        add(node, make(kOutput, {}, literal(next().text)));
      } else if (accept("{{")) {
        add(node, make(kOutput, {}, tuple(&Parser::expression)));
        expect("}}");
      } else {
        expect("{%");
        if (at(closers)) return node;
        add(node, statement());
        expect("%}");
      }
    }
    if (closers.size() > 0) refuse("the tag '" + std::string(*std::rbegin(closers)) + "' is missing");
    return node;
  }

 private:
  using Rule = Node (Parser::*)();

  /// Bounds the recursion of the parser. `add` bounds that of everything that walks the tree.
  struct Descent {
    explicit Descent(Parser& owner) : parser(owner) { parser.check_nesting(++parser.depth_); }
    ~Descent() { --parser.depth_; }
    Parser& parser;
  };

  void check_nesting(int depth) const {
    if (depth > limits::kTemplateNesting) refuse("the template is nested too deeply");
  }

  [[noreturn]] void refuse(const std::string& cause) const { throw Failure(cause, peek().line); }
  [[noreturn]] void unexpected(const std::string& wanted) const {
    refuse("expected " + wanted + " but found '" + peek().text + "'");
  }

  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
  const Token& next() { return tokens_[at_++]; }
  bool is(Token::Type type) const { return peek().type == type; }

  bool at(Words words, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.type == Token::Type::kName || token.type == Token::Type::kSymbol) &&
           std::ranges::contains(words, token.text);
  }

  bool accept(std::string_view word) {
    const bool found = at({word});
    if (found) ++at_;
    return found;
  }

  void expect(std::string_view word) {
    if (!accept(word)) unexpected("'" + std::string(word) + "'");
  }

  std::string name() {
    if (!is(Token::Type::kName)) unexpected("a name");
    return next().text;
  }

  void add(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    check_nesting(parent.height);
    parent.children.push_back(std::move(child));
  }

  template <class... Children>
  Node make(Node::Type type, const std::string& label = {}, Children... children) const {
    Node node{.type = type, .line = peek().line, .name = label};
    (add(node, std::move(children)), ...);
    return node;
  }

  Node literal(Value value) const { return {.type = kLiteral, .line = peek().line, .value = std::move(value)}; }

  /// Calls `read` for each element of a comma-separated list, up to and including `closer`.
  template <class Read>
  void list_until(std::string_view closer, const Read& read) {
    while (!accept(closer)) {
      read();
      if (!at({closer})) expect(",");
    }
  }

  // Statements. Each stops before the "%}" of its last tag.

  Node statement() {
    const std::string tag = name();
    if (tag == "if") return if_statement();
    if (tag == "for") return for_statement();
    if (tag == "set") return set_statement();
    if (tag == "macro") return macro_statement();
    if (tag == "filter") return make(kOutput, {}, captured("endfilter", true));
    if (tag == "generation") return make(kOutput, {}, make(kCapture, {}, own_body("endgeneration")));
    if (tag == "break" || tag == "continue") {
      if (loops_ == 0) refuse("'" + tag + "' stands outside a loop");
      return make(tag == "break" ? kBreak : kContinue);
    }
    refuse("the tag '" + tag + (tag.starts_with("e") && tag != "extends" ? "' is unexpected" : "' is not supported"));
  }

  Node body(Words closers) {
    accept(":");
    expect("%}");
    return block(closers);
  }

  /// A body that `break` and `continue` cannot leave.
  Node own_body(std::string_view closer) {
    const int loops = std::exchange(loops_, 0);
    Node node = body({closer});
    loops_ = loops;
    next();
    return node;
  }

  /// A body's output, through the filters that its opening tag names.
  Node captured(std::string_view closer, bool starts_with_filter) {
    std::vector<Node> filters;
    while (std::exchange(starts_with_filter, false) || accept("|")) filters.push_back(filter(literal({})));
    Node node = make(kCapture, {}, own_body(closer));
    for (Node& outer : filters) {
      outer.height = std::max(outer.height, node.height + 1);
      check_nesting(outer.height);
      outer.children[0] = std::move(node);
      node = std::move(outer);
    }
    return node;
  }

  Node if_statement() {
    Node node = make(kIf);
    do {
      add(node, tuple(&Parser::disjunction));
      add(node, body({"elif", "else", "endif"}));
    } while (accept("elif"));
    if (accept("else")) {
      add(node, literal(true));
      add(node, body({"endif"}));
    }
    next();
    return node;
  }

  Node target() {
    const Descent descent(*this);
    if (accept("(")) {
      Node inner = tuple(&Parser::target);
      expect(")");
      return inner;
    }
    Node node = make(kName, name());
    return accept(".") ? make(kAttribute, name(), std::move(node)) : std::move(node);
  }

  Node for_statement() {
    Node node = make(kFor, {}, tuple(&Parser::target));
    expect("in");
    add(node, tuple(&Parser::disjunction));
    add(node, accept("if") ? expression() : literal(true));
    if (at({"recursive"})) refuse("a recursive loop is not supported");
    ++loops_;
    add(node, body({"else", "endfor"}));
    --loops_;
    add(node, accept("else") ? body({"endfor"}) : make(kBlock));
    next();
    return node;
  }

  Node set_statement() {
    Node node = make(kSet, {}, tuple(&Parser::target));
    add(node, accept("=") ? tuple(&Parser::expression) : captured("endset", false));
    return node;
  }

  Node macro_statement() {
    const std::string label = name();
    std::vector<Node> parameters;
    expect("(");
    list_until(")", [&] {
      parameters.push_back(make(kName, name()));
      if (accept("=")) add(parameters.back(), expression());
    });
    ++macros_;
    Node node = make(kMacro, label, own_body("endmacro"));
    --macros_;
    for (Node& parameter : parameters) add(node, std::move(parameter));
    return node;
  }

  // Expressions, from the loosest binding to the tightest.

  Node tuple(Rule element) {
    Node first = (this->*element)();
    if (!at({","})) return first;
    Node node = make(kTuple, {}, std::move(first));
    while (accept(",") && !at({")", "}}", "%}", "in"})) add(node, (this->*element)());
    return node;
  }

  Node expression() {
    const Descent descent(*this);
    Node node = disjunction();
    while (accept("if")) {
      Node condition = disjunction();
      Node otherwise = accept("else") ? expression() : literal(Value::undefined("an inline if has no else"));
      node = make(kConditional, {}, std::move(condition), std::move(node), std::move(otherwise));
    }
    return node;
  }

  Node chain(Node::Type type, Words operators, Rule tighter) {
    Node node = (this->*tighter)();
    while (at(operators)) {
      node = make(type, next().text, std::move(node));
      add(node, (this->*tighter)());
    }
    return node;
  }

  Node disjunction() { return chain(kOr, {"or"}, &Parser::conjunction); }
  Node conjunction() { return chain(kAnd, {"and"}, &Parser::negation); }

  Node negation() {
    if (!accept("not")) return comparison();
    const Descent descent(*this);
    return make(kNot, {}, negation());
  }

  Node comparison() {
    Node node = make(kComparison, {}, sum());
    while (at({"==", "!=", "<", "<=", ">", ">=", "in"}) || (at({"not"}) && at({"in"}, 1))) {
      std::string operation = accept("not") ? "not " : "";
      operation += next().text;
      add(node, make(kKeyword, operation, sum()));
    }
    return std::move(node.children.size() == 1 ? node.children[0] : node);
  }

  Node sum() { return chain(kArithmetic, {"+", "-"}, &Parser::concatenation); }
  Node concatenation() { return chain(kArithmetic, {"~"}, &Parser::product); }
  Node product() { return chain(kArithmetic, {"*", "/", "//", "%"}, &Parser::power); }
  Node power() { return chain(kArithmetic, {"**"}, &Parser::filtered); }

  Node filtered() {
    Node node = signed_operand();
    while (true) {
      if (accept("|")) {
        node = filter(std::move(node));
      } else if (accept("is")) {
        node = test(std::move(node));
      } else {
        return node;
      }
    }
  }

  Node filter(Node subject) {
    Node node = make(kFilter, name(), std::move(subject));
    if (accept("(")) arguments(node);
    return node;
  }

  Node test(Node subject) {
    const bool negated = accept("not");
    Node node = make(kTest, name(), std::move(subject));
    if (accept("(")) {
      arguments(node);
    } else if ((!is(Token::Type::kSymbol) || at({"[", "{"})) && !at({"else", "or", "and"})) {
      add(node, operand());
    }
    return negated ? make(kNot, {}, std::move(node)) : std::move(node);
  }

  void arguments(Node& call) {
    list_until(")", [&] {
      if (at({"*", "**"})) refuse("unpacking arguments with '*' is not supported");
      if (!at({"="}, 1)) return add(call, expression());
      const std::string keyword = name();
      next();
      add(call, make(kKeyword, keyword, expression()));
    });
  }

  Node signed_operand() {
    if (!at({"-", "+"})) return operand();
    const Descent descent(*this);
    const Value factor = next().text == "-" ? int64_t{-1} : int64_t{1};
    return make(kArithmetic, "*", literal(factor), signed_operand());
  }

  Node operand() {
    Node node = primary();
    while (true) {
      if (accept(".")) {
        node = is(Token::Type::kNumber) ? make(kItem, {}, std::move(node), number())
                                        : make(kAttribute, name(), std::move(node));
      } else if (accept("[")) {
        node = subscript(std::move(node));
      } else if (accept("(")) {
        node = make(kCall, {}, std::move(node));
        arguments(node);
      } else {
        return node;
      }
    }
  }

  Node subscript(Node object) {
    const auto bound = [&] { return at({":", "]"}) ? literal(Value::none()) : expression(); };
    Node node = make(kItem, {}, std::move(object), bound());
    if (accept(":")) {
      node.type = kSlice;
      add(node, bound());
      add(node, accept(":") ? bound() : literal(Value::none()));
    }
    expect("]");
    return node;
  }

  Node number() {
    const std::string& text = next().text;
    const auto read = [&](auto value) {
      if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) {
        refuse("the number " + text + " is too large");
      }
      return literal(value);
    };
    return text.find_first_of(".eE") == std::string::npos ? read(int64_t{0}) : read(0.0);
  }

  Node primary() {
    if (is(Token::Type::kNumber)) return number();
    if (is(Token::Type::kString)) {
      std::string text;
      while (is(Token::Type::kString)) text += next().text;
      return literal(std::move(text));
    }
    if (accept("true") || accept("True")) return literal(true);
    if (accept("false") || accept("False")) return literal(false);
    if (accept("none") || accept("None")) return literal(Value::none());
    if (macros_ > 0 && at({"varargs", "kwargs", "caller"})) refuse("a macro's '" + peek().text + "' is not supported");
    if (is(Token::Type::kName)) return make(kName, name());
    if (accept("(")) {
      Node node = at({")"}) ? make(kTuple) : tuple(&Parser::expression);
      expect(")");
      return node;
    }
    if (!at({"[", "{"})) unexpected("an expression");
    Node node = make(next().text == "[" ? kList : kDict);
    list_until(node.type == kList ? "]" : "}", [&] {
      add(node, expression());
      if (node.type == kList) return;
      expect(":");
      add(node, expression());
    });
    return node;
  }

  std::vector<Token> tokens_;
  size_t at_ = 0;
  int depth_ = 0, loops_ = 0, macros_ = 0;
};

}  // namespace

Node parse(std::string_view source) { return Parser(lex(source)).block({}); }

}  // namespace lfm::jinja
