# Boost.Intrusive is only headers. The compiler is asked for them, because it knows the sysroot of a
# cross build, and Boost has no pkg-config module.
if not cpp.has_header('boost/intrusive/list.hpp')
  error('the headers of Boost.Intrusive are missing; run scripts/install-packages build')
endif

transport_headers = layer_headers
transport_deps = [layer_headers, wire, abi, fmt]
transport = declare_dependency(
  link_with: static_library('transport',
    'datagram.cpp',
    'engine.cpp',
    'port.cpp',
    'qp_transitions.cpp',
    'queue_pair.cpp',
    'check/context_check.cpp',
    'check/freed_marks.cpp',
    'check/shadowed_buffer.cpp',
    'congestion/congestion.cpp',
    'congestion/dcqcn.cpp',
    'diagnostics/evidence.cpp',
    'engine/completion_stage.cpp',
    'engine/scheduler.cpp',
    'memory/dma.cpp',
    'memory/extent_map.cpp',
    'memory/memory_hold.cpp',
    'memory/memory_keys.cpp',
    'qp/connected_part.cpp',
    'qp/failures.cpp',
    'qp/receiver.cpp',
    'qp/sender.cpp',
    'queues/completion_queue.cpp',
    'queues/receive_queue.cpp',
    'queues/send_queue.cpp',
    'requester/completer.cpp',
    'requester/loss_recovery.cpp',
    'requester/requester.cpp',
    'requester/send_runs.cpp',
    'requester/send_window.cpp',
    'responder/checked_access.cpp',
    'responder/reply_queue.cpp',
    'responder/responder.cpp',
    dependencies: transport_deps,
    cpp_args: packet_path_flags,
  ),
  dependencies: transport_deps,
)
