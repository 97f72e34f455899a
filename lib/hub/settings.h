// What the environment says about the Hub, read the way huggingface_hub reads it.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace lfm {

struct HubSettings {
  std::string endpoint = "https://huggingface.co";  ///< Without a trailing slash.
  std::string token;
  std::filesystem::path cache;  ///< Holds `models--owner--name` folders. Only ever read.
  bool offline = false;
  std::string ca_file, ca_folder;
  std::chrono::milliseconds timeout{10'000};  ///< How long a server may stay silent.
  std::chrono::milliseconds backoff{250};     ///< The wait before the first retry; later ones double.

  static HubSettings from_environment();
};

}  // namespace lfm
