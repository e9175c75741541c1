// What the verbs tell the checker, which is a layer above them. Posts and polls are not among these
// calls: the checker replaces their functions, so that they cost nothing while it is off.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>

#include "provider/daemon/fork.h"

namespace urnic::provider {

class Connection;
class Context;
class ReceiveQueue;
struct Cq;
struct Mr;
struct Qp;

/// The calls about an object's end come after the daemon has destroyed it, and before its
/// completions are purged.
class VerbsObserver {
 public:
  /// The context has a new connection in this process. Throws abi::Error.
  virtual void attached(Context& context, Connection& connection) = 0;
  virtual void opened(Context& context) = 0;
  virtual void closing(Context& context) = 0;
  /// The daemon has finished with the memory of the context that was closing.
  virtual void closed() = 0;

  /// Also for a region that has been registered again.
  virtual void registered(const Mr& mr) = 0;
  /// Comes before the daemon is asked to deregister the region, or to register it again.
  virtual void will_change(const Mr& mr) = 0;
  virtual void deregistered(const Mr& mr) = 0;
  virtual void unimported(const Mr& mr) = 0;

  virtual void created(Cq& cq, bool ignores_overrun) = 0;
  virtual void destroyed(Cq& cq) = 0;

  virtual void created(Qp& qp) = 0;
  virtual void will_enter(Qp& qp, ibv_qp_state state) = 0;
  virtual void entered(Qp& qp, ibv_qp_state state) = 0;
  virtual void will_destroy(Qp& qp) = 0;
  virtual void destroyed(Qp& qp) = 0;

  /// `cq` is null unless the SRQ is for XRC.
  virtual void created(ibv_srq& srq, ReceiveQueue& queue, const ibv_srq_attr& size, ibv_cq* cq) = 0;
  virtual void resized(ibv_srq& srq, uint32_t max_wr) = 0;
  virtual void destroyed(ibv_srq& srq) = 0;

  virtual void created(ibv_wq& wq, ReceiveQueue& queue, const ibv_wq_init_attr& size,
                       uint32_t doorbell) = 0;
  virtual void entered(ibv_wq& wq, ibv_wq_state state) = 0;
  virtual void destroyed(ibv_wq& wq) = 0;

  /// The program has been given an event, which it is to count in `acknowledged`.
  virtual void delivered(ibv_context& context, const uint32_t& acknowledged, const char* what) = 0;
  /// The program has been told that the QP takes no more from its SRQ, and may now drain its CQ.
  virtual void reached_last_request(ibv_qp& qp) = 0;
  /// For an object that is being destroyed. False if its events seem never to be acknowledged.
  virtual bool await_acknowledgements(const uint32_t& acknowledged) = 0;

  /// The number of live objects of that type that the caller has made, or null. Throws abi::Error.
  virtual std::atomic<uint64_t>* count_of_objects(const char* type) = 0;

 protected:
  ~VerbsObserver() = default;
};

/// Null unless the checker is on. It is set as the shim is loaded.
inline constinit VerbsObserver* observer = nullptr;

/// The size that the program is told it has. The checker grants only what was asked for, as some
/// NICs do, and so sees a program that relies on more.
inline uint32_t stated_size(uint32_t asked, uint32_t real) {
  return observer != nullptr ? asked : real;
}

/// A member that has its object counted among those that are not yet destroyed.
class LiveObject : private ForkGeneration {
 public:
  explicit LiveObject(const char* type)
      : count_(observer != nullptr ? observer->count_of_objects(type) : nullptr) {
    if (count_ != nullptr) ++*count_;
  }
  LiveObject(const LiveObject&) = delete;
  LiveObject& operator=(const LiveObject&) = delete;
  ~LiveObject() {
    if (count_ != nullptr && !is_inherited()) --*count_;
  }

 private:
  std::atomic<uint64_t>* count_;
};

}  // namespace urnic::provider
