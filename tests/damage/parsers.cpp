#include "tests/damage/parsers.h"

#include "formats/local_file.h"
#include "formats/memory_files.h"
#include "lib/check/check.h"
#include "lib/convert/convert.h"
#include "lib/ledger/ledger.h"
#include "lib/run/image_encoder.h"
#include "lib/run/session.h"
#include "lib/text/chat.h"
#include "lib/verify/reference.h"
#include "tests/support/testing.h"

namespace lfm::testing {
namespace {

namespace fs = std::filesystem;
using Files = std::map<std::string, SourcePtr>;

Files files_in(const fs::path& folder) {
  Files files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder))
    files[entry.path().filename()] = memory_source(entry.path().filename(), read_file(entry));
  return files;
}

void use_tokenizer(const Tokenizer& tokenizer) { tokenizer.decode(tokenizer.encode("Hello  wörld 123\n<|im_end|>")); }

/// What `inspect`, `check`, `convert --dry-run` and `run` do, so that a value that passes its parser is also used.
void use_model(const Files& files, const std::string& file) {
  const Checked checked =
      check_model({.files = std::make_shared<MemoryFiles>("model", files), .file = file, .name = "model"},
                  {.checksums = true, .portability = true, .threads = 1});
  Findings later;
  later.attempt("ledger", [&] { make_ledger(checked.checkpoint.tensors, Hints::of(checked.checkpoint)); });
  if (checked.tokenizer) use_tokenizer(*checked.tokenizer);
  require_convertible(checked);
  const Model& model = checked.model.value();
  later.attempt("plan",
                [&] { plan_conversion(checked.checkpoint, model, {.output = "x.gguf", .recipes = {preset("q8_0")}}); });
  const Program program = lower(model);
  ThreadPool pool(1);
  Session(program, Precision::Standard, pool).feed(std::vector<TokenId>{0});
  if (model.vision) {
    // Damage may leave any valid number of tokens, which would take long.
    Vision vision = *model.vision;
    vision.settings.image.min_tokens = 1;
    ImageEncoder(vision, Precision::Standard, pool).encode(Image::blank("image", {20, 12}));
  }
  if (files.contains("tokenizer.json")) checked.findings().throw_first_error();
}

Parser in_folder(const std::string& name, const Files& files, const std::string& path, bool named = false) {
  return {name, read_all(*files.at(path)), [=](const std::string& content) {
            Files changed = files;
            changed[path] = memory_source(path, content);
            use_model(changed, named ? path : "");
          }};
}

Parser by_itself(const std::string& name, const fs::path& path) {
  return in_folder(name, {{path.filename(), memory_source(path.filename(), read_file(path))}}, path.filename(), true);
}

std::vector<Parser> make_parsers() {
  const TempDir dir;
  const Checkpoint llama = open_checkpoint(data_path("pytorch/llama"));
  convert(llama, describe_model(llama), {.output = dir / "model.gguf", .recipes = {preset("q8_0")}, .threads = 1});
  const Files mixture = files_in(data_path("run/lfm2_moe")), pickled = files_in(data_path("pytorch/llama"));
  const Checkpoint sighted = open_checkpoint(data_path("vision/plain"));
  const TempDir pair;
  convert(sighted, describe_model(sighted), {.output = pair / "m.gguf", .recipes = {preset("q8_0")}, .threads = 1});
  const Files with_projector = files_in(pair.path()), with_tower = files_in(data_path("vision/plain"));
  const auto use_image = [](const std::string& content) { read_image(*memory_source("image", content)); };
  const Model tiny = describe_model(open_checkpoint(data_path("tiny-lfm2")));
  const Vocabulary vocabulary = load_vocabulary(open_checkpoint(data_path("tiny-lfm2")));
  const auto use_imatrix = [=](const std::string& content) { read_imatrix(memory_source("imatrix", content), tiny); };
  return {
      in_folder("safetensors", mixture, "model.safetensors"),
      in_folder("config", mixture, "config.json"),
      by_itself("gguf", dir / "model.gguf"),
      by_itself("bundle", data_path("convert/v1-compressed.lfm")),
      in_folder("archive", pickled, "pytorch_model-00001-of-00002.bin"),
      in_folder("sentencepiece", pickled, "tokenizer.json"),
      in_folder("mmproj", with_projector, "mmproj-m.gguf"),
      in_folder("vision_config", with_tower, "config.json"),
      in_folder("processor", with_tower, "processor_config.json"),
      {"jpeg", read_file(data_path("vision/kinds/turned-6.jpg")), use_image},
      {"png", read_file(data_path("vision/kinds/turned-3.png")), use_image},
      {"pickle", read_file(data_path("pytorch/nanochat/tokenizer.pkl")),
       [](const std::string& content) {
         use_tokenizer(Tokenizer(vocabulary_from_files(
             [&](const std::string& name) { return name == "tokenizer.pkl" ? std::optional(content) : std::nullopt; },
             "model")));
       }},
      {"tokenizer", read_file(data_path("tiny-lfm2/tokenizer.json")),
       [](const std::string& content) {
         use_tokenizer(Tokenizer(vocabulary_from_files(
             [&](const std::string& name) { return name == "tokenizer.json" ? std::optional(content) : std::nullopt; },
             "model")));
       }},
      {"template", read_file(data_path("text/tools.jinja")),
       [=](const std::string& content) {
         Vocabulary changed = vocabulary;
         changed.chat_template = content;
         render_chat(changed,
                     std::vector<ChatMessage>{{"system", "Be brief."}, {"user", "Hi"}, {"assistant", "Hello"}});
       }},
      {"recipe", preset("q3_k_m").text + "conv, blk.1.* = q4_0/7 if layers 0, 2-3 and spread\n",
       [=](const std::string& content) { make_plan(tiny, parse_recipe(content, "recipe"), Container::Gguf); }},
      {"imatrix", read_file(data_path("calibrate/imatrix.gguf")), use_imatrix},
      {"older_imatrix", read_file(data_path("calibrate/imatrix.dat")), use_imatrix},
      {"reference", read_file(data_path("verify/v1.reference")),
       [](const std::string& content) { read_reference(*memory_source("reference", content)); }},
  };
}

}  // namespace

const std::vector<Parser>& all_parsers() {
  static const std::vector<Parser> kParsers = make_parsers();
  return kParsers;
}

}  // namespace lfm::testing
