// The portable backend's stand-in plug-in, with streams and the hooks on which Paddle's `CUDAGraph` runs.
// A kernel is a number that is handed to a callback: at once, or whenever the graph that captured it is launched.

#include <vector>

#include "paddle/common/exception.h"
#include "paddle/phi/backends/device_ext.h"

#define InitPlugin InitPluginWithoutGraphs
#include "../portable/standin.cc"
#undef InitPlugin

namespace {

struct Kernel {
  void (*run)(int);
  int number;
};
using Graph = std::vector<Kernel>;

Graph* captured = nullptr;
C_Stream capturing = nullptr;

template <typename Handle, typename... Arguments>
C_Status make(C_Device, Handle* handle, Arguments...) {
  return *handle = reinterpret_cast<Handle>(new char), C_SUCCESS;
}

// As on a GPU, a call that waits for the device is an error during a capture.
template <typename... Arguments>
C_Status outside_capture(Arguments...) {
  return captured ? C_FAILED : C_SUCCESS;
}

}  // namespace

// Whether it was captured or run. A launch on another stream than the one that is being captured is neither.
extern "C" bool launch(C_Stream stream, void (*run)(int), int number) {
  if (!captured) return run(number), true;
  return stream == capturing && (captured->push_back({run, number}), true);
}

void InitPlugin(CustomRuntimeParams* params) {
  InitPluginWithoutGraphs(params);
  C_DeviceInterface& device = *params->interface;
  device.create_stream = make;
  device.synchronize_device = outside_capture;
  device.synchronize_stream = outside_capture;
  device.cuda_stream_begin_capture = [](C_Device, C_Stream stream, C_StreamCaptureMode) {
    return captured = new Graph, capturing = stream, C_SUCCESS;
  };
  device.cuda_stream_end_captrue = [](C_Device, C_Stream, C_CudaGraph* graph) {
    return *graph = reinterpret_cast<C_CudaGraph>(captured), captured = nullptr, C_SUCCESS;
  };
  device.cuda_stream_capture_info = [](C_Device, C_Stream, C_StreamCaptureStatus* status, auto...) {
    return *status = captured ? C_StreamCaptureStatusActive : C_StreamCaptureStatusNone, C_SUCCESS;
  };
  device.cuda_graph_get_nodes = [](C_CudaGraph graph, C_CudaGraphNode*, size_t* count) {
    return *count = reinterpret_cast<Graph*>(graph)->size(), C_SUCCESS;
  };
  device.cuda_graph_instantiate = [](C_GraphExec* exec, C_CudaGraph* graph, auto...) {
    return *exec = reinterpret_cast<C_GraphExec>(new Graph(*reinterpret_cast<Graph*>(*graph))), C_SUCCESS;
  };
  device.cuda_graph_launch = [](C_Device, C_GraphExec exec, C_Stream) {
    for (const Kernel& kernel : *reinterpret_cast<Graph*>(exec)) kernel.run(kernel.number);
    return C_SUCCESS;
  };
  device.cuda_graph_destroy = [](C_CudaGraph graph) { return delete reinterpret_cast<Graph*>(graph), C_SUCCESS; };
  device.cuda_graph_exec_destroy = [](C_GraphExec exec) { return delete reinterpret_cast<Graph*>(exec), C_SUCCESS; };
  device.get_parameter_setter_for_exec_graph = [](C_CudaGraph, C_GraphHookManager* hooks) {
    return *hooks = {}, C_SUCCESS;
  };
  device.cuda_thread_exchange_stream_capthure_mode = succeed;
  device.init_blas_handle = make;
  device.init_blaslt_handle = make;
  device.destroy_blas_handle = succeed;
  device.destroy_blaslt_handle = succeed;
}
