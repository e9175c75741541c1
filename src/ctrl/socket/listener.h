// The control socket. Each connection gets a thread, so a client that stalls, or that waits for a
// neighbour to answer, holds up nobody else.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "ctrl/socket/access.h"
#include "ctrl/socket/heap_trimmer.h"

namespace urnic::ctrl {

/// A listening socket and its file.
class SocketFile {
 public:
  /// Takes over a socket that a dead daemon left. Throws abi::Error if its daemon is alive.
  SocketFile(std::string path, const config::AccessSettings& access);
  SocketFile(const SocketFile&) = delete;
  SocketFile& operator=(const SocketFile&) = delete;
  ~SocketFile();

  [[nodiscard]] const abi::Fd& fd() const { return socket_; }

 private:
  std::string path_;
  abi::Fd socket_;
};

class Listener {
 public:
  using Serve = std::function<void(const abi::Fd& connection)>;
  /// Tells a client why it cannot be served. It runs on the thread that accepts connections.
  using Refuse = std::function<void(const abi::Fd& connection, const abi::Error& error)>;

  Listener(const SocketFile& socket, Serve serve, Refuse refuse);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  /// Ends every connection and waits for its thread.
  ~Listener();

 private:
  struct Connection {
    abi::Fd socket;
    std::jthread thread;
  };

  void accept_all();
  void reap_finished();
  void accept_one();
  void start(abi::Fd socket);

  const SocketFile& socket_;
  Serve serve_;
  Refuse refuse_;
  abi::Fd bell_;   ///< rung when a connection finishes, or to stop
  abi::Fd spare_;  ///< closed to make room for a connection that is then told of the limit
  std::atomic<bool> stopping_ = false;
  std::list<Connection> connections_;  ///< changed only by the acceptor
  std::mutex mutex_;                   ///< for `finished_`
  std::vector<std::list<Connection>::iterator> finished_;
  HeapTrimmer trimmer_;
  std::thread acceptor_;
};

}  // namespace urnic::ctrl
