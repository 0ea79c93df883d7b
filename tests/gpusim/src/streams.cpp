// Streams, events and CUDA graphs. Work runs as it is submitted, unless its stream is capturing or is held. A held
// stream runs nothing until something waits for it, so whatever forgets to wait goes first.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "driver.h"

namespace {

// A program may poll in place of waiting.
constexpr int kPollsBeforeDone = 1000;

using Work = std::function<void()>;
using Graph = std::vector<Work>;
struct Stream;
// For each stream of a capture, how many of the graph's nodes there were after the last of its own that came before.
using Seen = std::map<const Stream*, size_t>;

struct Capture {
  unsigned long long id;
  const Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Graph* graph;
};

struct Stream {
  int device;
  bool is_default = false;
  std::deque<Work> held;
  u64 started = 0;  // of all that it has ever held
  int polls = 0;
  std::shared_ptr<Capture> capture;
  Seen seen;

  u64 end() const { return started + held.size(); }
};

struct Event {
  Stream* stream = nullptr;
  u64 position = 0;
  std::weak_ptr<Capture> capture;
  Seen seen;
  std::shared_ptr<double> milliseconds = std::make_shared<double>();
};

// No work runs under this lock: torch's operators need Python's.
struct Streams {
  std::recursive_mutex mutex;
  std::deque<Stream> all;  // each device's default stream comes first
  unsigned long long captures = 0;
  std::atomic<int> deferring = 0;  // captures under way, and pieces of held work
};
Streams& streams() {
  static Streams* instance = [] {
    auto* s = new Streams;
    for (int id = 0; id < device().count; ++id) s->all.push_back({id, true});
    return s;
  }();
  return *instance;
}
#define LOCKED std::lock_guard lock(streams().mutex)
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local bool in_work = false;

Stream& stream_of(cudaStream_t handle) {
  LOCKED;
  if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) return streams().all[current_device()];
  return *reinterpret_cast<Stream*>(handle);
}
Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

template <class F>
bool any_capture(F matches) {
  LOCKED;
  return streams().deferring && std::ranges::any_of(streams().all, [&](Stream& s) { return s.capture && matches(s); });
}

void hold(Stream& stream, Work work) {
  stream.held.push_back(std::move(work));
  ++streams().deferring;
}

// Whether the stream held anything before `position`. The first such piece has then run.
bool advance(Stream& stream, u64 position) {
  Work work;
  {
    LOCKED;
    if (stream.started >= position || stream.held.empty()) return false;
    work = std::move(stream.held.front());
    stream.held.pop_front();
    ++stream.started, --streams().deferring, stream.polls = 0;
  }
  struct Mark {
    bool before = std::exchange(in_work, true);
    ~Mark() { in_work = before; }
  } mark;
  work();
  return true;
}

void finish(Stream& stream, u64 position) {
  while (advance(stream, position)) {
  }
}

void run_in_order(Stream& stream, Work work) {
  {
    LOCKED;
    if (stream.capture) {
      stream.capture->graph->push_back(std::move(work));
      stream.seen[&stream] = stream.capture->graph->size();
      return;
    }
    if (!stream.held.empty()) return hold(stream, std::move(work));
  }
  work();
}

void require_part_of_capture(const Stream& stream, const char* what) {
  if (!stream.capture && any_capture([&](Stream& other) { return other.device == stream.device; }))
    fault("%s in a stream that is no part of the capture under way, so the graph would lack it", what);
}

void require_uncaptured(bool captured, const char* what) {
  if (captured) fault("%s is not permitted in a capture", what);
  refuse_in_capture(what);
}

cudaError_t poll(Stream* stream, u64 position, bool captured) {
  if (auto error = guarded(cudaErrorStreamCaptureUnsupported, [&] { require_uncaptured(captured, "polling"); }))
    return error;
  if (!stream || stream->started >= position) return cudaSuccess;
  if (++stream->polls < kPollsBeforeDone) return cudaErrorNotReady;
  return guarded(cudaErrorLaunchFailure, [&] { finish(*stream, position); });
}

}  // namespace

void submit(cudaStream_t handle, const char* what, Work work) {
  Stream& stream = stream_of(handle);
  if (stream.device != current_device())
    fault("%s on device %d, in a stream of device %d", what, current_device(), stream.device);
  require_part_of_capture(stream, what);
  run_in_order(stream, std::move(work));
}

void synchronize(cudaStream_t handle, const char* what) {
  Stream& stream = stream_of(handle);
  require_uncaptured(bool(stream.capture), what);
  finish(stream, stream.end());
}

// The streams take turns, so that two which share memory overwrite each other's. Python may free a tensor in the middle
// of a piece of work, and the next must not start then.
void finish_streams() {
  for (bool moved = !in_work; moved && streams().deferring;) {
    moved = false;
    for (size_t index = 0; index < streams().all.size(); ++index)
      if (Stream& stream = streams().all[index]; stream.device == current_device()) moved |= advance(stream, ~0ull);
  }
}

bool device_is_capturing() {
  return any_capture([](Stream& stream) { return stream.device == current_device(); });
}

void refuse_in_capture(const char* what) {
  auto forbids = [](Stream& stream) {
    const Capture& capture = *stream.capture;
    if (capture.thread == std::this_thread::get_id()) return capture.mode != cudaStreamCaptureModeRelaxed;
    return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  };
  if (thread_mode != cudaStreamCaptureModeRelaxed && any_capture(forbids))
    fault("%s is not permitted in a capture", what);
}

#pragma GCC visibility push(default)
extern "C" {

// For site/gpusim_streams.py

const void* gpusim_deferring() { return &streams().deferring; }
bool gpusim_defers(cudaStream_t handle) { return !stream_of(handle).held.empty() || device_is_capturing(); }
void gpusim_hold(cudaStream_t handle) {
  LOCKED;
  if (Stream& stream = stream_of(handle); !stream.capture) hold(stream, [] {});
}
// `run` returns why it failed, or null.
cudaError_t gpusim_submit(cudaStream_t handle, const char* what, const char* (*run)(size_t), size_t index) {
  return guarded(cudaErrorLaunchFailure, [&] {
    submit(handle, what, [=] {
      if (const char* reason = run(index)) throw Fault(reason);
    });
  });
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaStreamCreate(cudaStream_t* handle) {
  LOCKED;
  *handle = reinterpret_cast<cudaStream_t>(&streams().all.emplace_back(current_device()));
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { return cudaStreamCreate(s); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) { return cudaStreamCreate(s); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return guarded(cudaErrorLaunchFailure, [&] { synchronize(handle, "waiting for a stream"); });
}
cudaError_t cudaDeviceSynchronize() {
  return guarded(cudaErrorLaunchFailure, [] {
    if (device_is_capturing()) fault("waiting for the device is not permitted in a capture");
    finish_streams();
  });
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Stream& stream = stream_of(handle);
  return poll(&stream, stream.end(), bool(stream.capture));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t awaited, unsigned) {
  return guarded(cudaErrorStreamCaptureIsolation, [&] {
    LOCKED;
    Stream& stream = stream_of(handle);
    const Event& event = event_of(awaited);
    if (auto capture = event.capture.lock()) {
      if (stream.is_default) fault("the default stream cannot wait for work in a capture");
      if (stream.capture && stream.capture != capture) fault("one capture cannot wait for another");
      stream.capture = capture;
      for (auto [other, count] : event.seen) stream.seen[other] = std::max(stream.seen[other], count);
    } else if (event.stream && event.stream->started < event.position) {
      if (stream.capture) fault("a capture cannot wait for work outside it");
      hold(stream, [other = event.stream, position = event.position] { finish(*other, position); });
    }
  });
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  *handle = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) { return cudaEventCreate(e); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete &event_of(handle);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t in) {
  LOCKED;
  Stream& stream = stream_of(in);
  Event& event = event_of(handle) = {&stream, 0, stream.capture, stream.seen};
  if (stream.capture) return cudaSuccess;
  run_in_order(stream, [time = event.milliseconds] {
    *time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
  });
  event.position = stream.end();
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned) { return cudaEventRecord(e, s); }
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const Event& event = event_of(handle);
  return poll(event.stream, event.position, !event.capture.expired());
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return guarded(cudaErrorLaunchFailure, [&] {
    const Event& event = event_of(handle);
    require_uncaptured(!event.capture.expired(), "waiting for an event");
    if (event.stream) finish(*event.stream, event.position);
  });
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  for (cudaEvent_t event : {from, to})
    if (auto error = cudaEventQuery(event)) return error;
  *ms = *event_of(to).milliseconds - *event_of(from).milliseconds;
  return cudaSuccess;
}

// Graphs. A replay runs the nodes in the order in which they were captured.

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return guarded(cudaErrorIllegalState, [&] {
    LOCKED;
    Stream& stream = stream_of(handle);
    if (stream.is_default) fault("the default stream cannot capture");
    if (stream.capture) fault("the stream is capturing already");
    stream.capture.reset(new Capture{++streams().captures, &stream, mode, std::this_thread::get_id(), new Graph});
    ++streams().deferring;
  });
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return guarded(cudaErrorStreamCaptureUnjoined, [&] {
    LOCKED;
    Stream& origin = stream_of(handle);
    const auto capture = origin.capture;
    if (!capture || capture->origin != &origin) fault("no capture began in this stream");
    std::unique_ptr<Graph> nodes(capture->graph);
    Seen seen = origin.seen;
    bool joined = true;
    for (Stream& stream : streams().all) {
      if (stream.capture != capture) continue;
      joined &= seen[&stream] == stream.seen[&stream];
      stream.capture.reset(), stream.seen.clear();
    }
    --streams().deferring;
    if (!joined) fault("the capture ends without waiting for a stream that joined it");
    *graph = reinterpret_cast<cudaGraph_t>(nodes.release());
  });
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  LOCKED;
  const auto& capture = stream_of(handle).capture;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}
CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(handle, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return report(cudaErrorNotSupported, "a graph's nodes can only be counted");
  *count = reinterpret_cast<Graph*>(graph)->size();
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  *ready = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(ready));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t handle) {
  return guarded(cudaErrorLaunchFailure, [&] {
    for (const Work& node : *reinterpret_cast<Graph*>(ready)) submit(handle, "a replay", node);
  });
}

}  // extern "C"
