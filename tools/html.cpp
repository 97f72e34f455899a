#include "tools/html.h"

#include <nlohmann/json.hpp>

namespace lfm::cli {
namespace {

constexpr std::string_view kHead = R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>lfmtool</title>
<style>
:root { color-scheme: light dark; --ink: #1c2128; --dim: #5c6570; --line: #d9dee4; --paper: #fff; --accent: #2563c9; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ec; --dim: #9aa4af; --line: #353c45; --paper: #14181d; --accent: #6aa1f5; }
}
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 68rem;
       margin: 1.5rem auto; padding: 0 1.25rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: 0; }
h2 { font-size: 1.05rem; margin: 1.4rem 0 .5rem; }
p { margin: .3rem 0; }
small, .dim, th { color: var(--dim); font-weight: 400; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; font-size: .9rem; }
th, td { text-align: right; padding: .18rem .4rem; border-bottom: 1px solid var(--line); overflow-wrap: normal; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 0 2.5rem; }
.columns > * { overflow-x: auto; }
svg text { fill: var(--dim); font-size: 12px; }
</style>
<noscript>This page needs JavaScript.</noscript>
)html";

constexpr std::string_view kPrelude = R"js(
document.title = title;
const $ = id => document.getElementById(id);
function el(tag, attributes, ...children) {
  const drawn = ['svg', 'line', 'polyline', 'text'].includes(tag);
  const node = drawn ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const table = (head, rows) => el('table', {}, el('tr', {}, ...head.map(cell => el('th', {}, cell))),
                                 ...rows.map(row => el('tr', {}, ...row.map(cell => el('td', {}, cell)))));
)js";

/// JSON that cannot end the script element around it.
std::string script_literal(const Json& value) {
  std::string out;
  for (const char c : dump_json(value)) {
    if (c == '<') {
      out += "\\u003c";
    } else {
      out += c;
    }
  }
  return out;
}

}  // namespace

std::string html_page(std::string_view title, std::string_view body, const Json& data, std::string_view script) {
  std::string page(kHead);
  page.append(body).append("<script>\n'use strict';\nconst title = ").append(script_literal(title));
  page.append(";\nconst data = ").append(script_literal(data)).append(";").append(kPrelude).append(script);
  return page + "</script>\n</html>\n";
}

}  // namespace lfm::cli
