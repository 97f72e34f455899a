// What `run` and `bench` share: a model opened and made ready to generate.
#pragma once

#include "lib/run/generate.h"
#include "tools/command.h"

namespace lfm::cli {

struct Runner {
  Runner(const std::string& source, Precision precision, const Common& common, bool takes_images = false);

  Checkpoint checkpoint;
  Model model;
  Program program;
  ThreadPool pool;
  Session session;
};

/// Zero for no time.
double per_second(double count, double seconds);

}  // namespace lfm::cli
