#include "lib/edit/edit.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "formats/local_file.h"
#include "lib/text/unicode.h"
#include "tools/command.h"
#include "tools/paths.h"
#include "tools/terminal.h"

namespace lfm::cli {
namespace {

Json json_of(const std::optional<GgufValue>& value) { return value ? to_json(*value) : Json(); }

std::string brief(const std::optional<GgufValue>& value) {
  constexpr size_t kLongest = 60;
  if (!value) return "(absent)";
  const std::string text = dump_json(to_json(*value));
  return text.size() > kLongest ? fmt::format("({}, {} bytes as JSON)", type_name(*value), text.size()) : text;
}

std::string read_template(const std::string& path) {
  std::string text = read_all(*open_local_file(path));
  if (text.empty() || unicode::find_invalid(text) != std::string::npos)
    throw Error(path, "the chat template is empty or not UTF-8", "Save it as UTF-8");
  if (!path.ends_with(".json")) return text;
  // The whole of a tokenizer_config.json would pass for a template, with the JSON as text of every prompt.
  const Json config = parse_json_object(text, path);
  const auto found = config.find("chat_template");
  if (found == config.end() || !found->is_string())
    throw Error(path, "there is no single chat_template in this JSON",
                "Give a file with the template alone, such as chat_template.jinja");
  return found->get<std::string>();
}

class Edit final : public Command {
 public:
  std::vector<Argument> arguments() override {
    return {{"FILE", &files_, "One or more local GGUF files"},
            {"--set", &options_.set, "KEY=VALUE, or KEY:TYPE=VALUE; may be repeated"},
            {"--remove", &options_.remove, "A key to remove; may be repeated"},
            {"--chat-template", &template_, "A file that holds the new chat template"},
            {"--fix", &options_.fix, "Apply the repairs that `check` is sure of"},
            {"--dry-run", &options_.dry_run, "Print the changes and write nothing"},
            {"--force", &options_.force, "Write the file even if it then no longer loads"}};
  }

  Outcome run(const Common& common) override {
    if (options_.set.empty() && options_.remove.empty() && !template_ && !options_.fix)
      throw Error("command line", "there is nothing to change", "Add --set, --remove, --chat-template or --fix");
    if (template_) options_.chat_template = read_template(*template_);
    std::vector<std::string> paths = files_;
    std::erase_if(paths, [&](const std::string& path) { return is_later_part_among(path, files_); });
    const std::vector<EditedFile> results = [&] {
      ProgressBar bar(common, ProgressBar::Unit::Bytes);
      return edit_files(paths, options_, bar.callback());
    }();

    Json files = Json::array();
    for (const EditedFile& file : results) {
      Json changes = Json::array();
      const char* state = file.changes.empty() ? "Unchanged:" : options_.dry_run ? "Would edit" : "Edited";
      if (!common.json) print_heading(fmt::format("{} {}", state, file.path.string()));
      for (const KeyEdit& change : file.changes) {
        changes.push_back({{"key", change.key}, {"before", json_of(change.before)}, {"after", json_of(change.after)}});
        if (!common.json)
          print_line(fmt::format("  {}: {} -> {}", change.key, brief(change.before), brief(change.after)));
      }
      files.push_back({{"path", file.path.string()}, {"changes", changes}});
      for (const Finding& finding : file.remaining.all)
        print_warning(Error(finding.where, finding.cause, finding.fix).what());
    }
    if (common.json) print_json({{"files", files}, {"dry_run", options_.dry_run}});
    return Outcome::Done;
  }

 private:
  std::vector<std::string> files_;
  std::optional<std::string> template_;
  EditOptions options_;
};

const Register<Edit> kEdit("edit", "Change the metadata of GGUF files",
                           "lfmtool edit model.gguf --set general.name=Mine");

}  // namespace
}  // namespace lfm::cli
