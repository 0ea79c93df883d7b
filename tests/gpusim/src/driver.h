// What api.cpp and streams.cpp share: errors, contexts, and the order in which work runs.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "machine.h"

// Keeps and prints the reason, which the error's text then gives.
cudaError_t report(cudaError_t error, const char* reason);

template <class F>
cudaError_t guarded(cudaError_t failure, F f) {
  try {
    f();
    return cudaSuccess;
  } catch (const std::exception& error) {
    return report(failure, error.what());
  }
}

// The device of the thread's context, or 0 if it has none.
int current_device();

// Runs work in a stream of the current device: now, or when something waits for a stream that is held, or in each
// replay of the graph that the stream is capturing.
void submit(cudaStream_t, const char* what, std::function<void()> work);
void synchronize(cudaStream_t, const char* what);
// Runs all that the current device's streams hold.
void finish_streams();
bool device_is_capturing();
// For a call that a capture forbids, unless the thread has relaxed its mode.
void refuse_in_capture(const char* what);
