// Finds the code for a kernel. Some are compiled in several variants, so that each gets its own registers.
#pragma once

#include "lib/run/cuda/bodies/multiply_rows.h"
#include "lib/run/cuda/bodies/rows.h"
#include "lib/run/cuda/bodies/tiles.h"

namespace lfm::cuda {

template <class Job, auto... kVariant>
struct Body {
  /// How many blocks the compiler must leave room for on a processor.
  static constexpr int resident() {
    if constexpr (requires { Job::kResident; }) return Job::kResident;
    if constexpr (std::is_same_v<Job, AttendTiles>) return ((kVariant == 64 ? 2 : 1) + ...);
    return 1;
  }

  template <class Thread>
  static LFM_DEVICE void call(const Job& job, Thread& thread) {
    if constexpr (!std::is_same_v<Job, MultiplyRows>) thread.await_inputs();  // That one prefetches first.
    run<kVariant...>(job, thread);
  }
};

template <MultiplyRows::Form kForm, class Launch>
void launch_form(const MultiplyRows& job, const Launch& launch) {
  if (job.form != kForm) return;
  sixteen::visit_type(job.parts[0].type, [&](auto tag) {
    constexpr Type kType = decltype(tag)::kType;
    if constexpr (is_quantized(kType)) {
      if (job.rounds_input) return launch(job, Body<MultiplyRows, kForm, kType, true>());
    }
    launch(job, Body<MultiplyRows, kForm, kType, false>());
  });
}

/// Calls `launch(job, Body<...>())` for whatever `kernel` holds.
template <class Launch>
void dispatch(const Kernel& kernel, const Launch& launch) {
  std::visit(
      [&]<class Job>(const Job& job) {
        if constexpr (std::is_same_v<Job, MultiplyRows>) {
          using Form = MultiplyRows::Form;
          launch_form<Form::Apart>(job, launch);
          launch_form<Form::Gated>(job, launch);
          launch_form<Form::Convolved>(job, launch);
          launch_form<Form::RoutedGated>(job, launch);
          launch_form<Form::RoutedSummed>(job, launch);
        } else if constexpr (std::is_same_v<Job, Attend>) {
          job.key_cache.type == Type::F16 ? launch(job, Body<Job, Type::F16>()) : launch(job, Body<Job, Type::F32>());
        } else if constexpr (std::is_same_v<Job, AttendTiles>) {
          if (job.padded_size() == 64) launch(job, Body<Job, 64>());
          if (job.padded_size() == 128) launch(job, Body<Job, 128>());
          if (job.padded_size() == 256) launch(job, Body<Job, 256>());
        } else if constexpr (requires { job.weights; }) {
          sixteen::visit_type(job.weights.type, [&](auto tag) {
            constexpr Type kType = decltype(tag)::kType;
            if constexpr (std::is_same_v<Job, Unpack> || (kType != Type::F32 && kType != Type::F16))
              launch(job, Body<Job, kType>());
          });
        } else {
          launch(job, Body<Job>());
        }
      },
      kernel);
}

}  // namespace lfm::cuda
