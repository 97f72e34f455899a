#include "tools/manual.h"

#include <fmt/core.h>

#include <algorithm>

#include "lib/plan/recipe.h"

namespace lfm::cli {
namespace {

std::string roff(std::string_view text) {
  std::string escaped = "\\&";  // A line that starts with a dot or a quote would be a request.
  for (const char letter : text) {
    escaped += letter == '\\' ? "\\e" : letter == '-' ? "\\-" : letter == '\'' ? "\\(aq" : std::string(1, letter);
  }
  return escaped;
}

}  // namespace

std::string manual_page(const std::vector<CommandPage>& pages, std::string_view version) {
  std::string page = fmt::format(R"(.TH LFMTOOL 1 "" "lfmtool {}"
.SH NAME
lfmtool \- inspect, convert, verify and run language models
.SH SYNOPSIS
.B lfmtool
.I COMMAND SOURCE
[\fIOPTIONS\fR]
.SH DESCRIPTION
A source is a file, a folder, a Hugging Face name such as \fIowner/repo\fR, or a URL.
Results go to standard output, and progress and warnings to standard error.
.SH COMMANDS
)",
                                 version);
  for (const CommandPage& command : pages) {
    page += fmt::format(".SS {}\n{}.\n.PP\n.RS\n.EX\n{}\n.EE\n.RE\n", command.name, roff(command.summary),
                        roff(command.example));
    for (const CommandPage::Option& option : command.options)
      page += fmt::format(".TP\n\\fB{}\\fR{}\n{}\n", roff(option.names), option.takes_value ? " \\fIVALUE\\fR" : "",
                          roff(option.help));
  }
  return page + R"(.SH EXIT STATUS
0 when done; 1 when a model fails \fBcheck\fR or \fBverify\fR, or \fBdiff\fR finds a difference; 2 when the job cannot be done.
.SH SEE ALSO
The manual, in \fIshare/doc/lfmtool\fR under the prefix that lfmtool is installed in.)";
}

std::string bash_completion(const std::vector<CommandPage>& pages) {
  std::string names, cases, types;
  for (const CommandPage& command : pages) {
    std::string options;
    for (const CommandPage::Option& option : command.options) {
      if (option.names.starts_with('-')) options += " " + option.names;
    }
    std::ranges::replace(options, ',', ' ');
    names += " " + command.name;
    cases += fmt::format("      {}) words='{}' ;;\n", command.name, options.substr(1));
  }
  for (const std::string& name : preset_names()) types += " " + name;
  return fmt::format(R"sh(_lfmtool() {{
  local words= word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}}
  if [ "$COMP_CWORD" = 1 ]; then
    words='--help --version{}'
  elif [[ $before = --type || $before = --as ]]; then
    words='{}'
  elif [[ $before = --device ]]; then
    words='auto cpu cuda'
  elif [[ $word = -* ]]; then
    case ${{COMP_WORDS[1]}} in
{}    esac
  fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _lfmtool lfmtool)sh",
                     names, types.substr(1), cases);
}

}  // namespace lfm::cli
