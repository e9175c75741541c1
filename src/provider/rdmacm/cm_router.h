// Lets one rdma_cm channel serve the kernel's devices beside the daemon's.
//
// An id is made before its address is known, so the daemon makes them all, and its number is the
// one that the program sees. An id whose address turns out to be on a kernel device gets a twin in
// the kernel, which then takes its commands. A wildcard listener listens on both.
//
// The kernel's events are read by a thread, which runs only while there are twins. It keeps each
// event, and has the daemon post a marker in its place. So a channel is readable, counts its events
// and hands them on to another channel in one way for both kinds of id.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "provider/daemon/connection.h"
#include "provider/rdmacm/kernel_cm.h"

namespace urnic::provider {

class CmRouter : public std::enable_shared_from_this<CmRouter>, private ForkGeneration {
 public:
  /// A channel as the daemon alone serves it.
  class Channel {
   public:
    virtual void write_to_daemon(int fd, std::span<const uint8_t> bytes) = 0;
    [[nodiscard]] virtual Connection& daemon() const = 0;

   protected:
    ~Channel() = default;
  };

  /// The router that this process's channels share.
  static std::shared_ptr<CmRouter> of_process();

  /// Carries out a command that the program has written to the channel. Throws abi::Error.
  void write(Channel& channel, int fd, std::span<const uint8_t> bytes);
  /// Destroys the twins of a channel that is closing.
  void forget(const Channel& channel);

 private:
  struct Option {
    uint32_t name;
    std::vector<uint8_t> value;
  };

  struct Group {
    uint64_t uid;
    uint32_t events_reported = 0;
  };

  struct Id {
    Channel* channel;
    uint64_t uid;  ///< the library's name for it
    uint16_t port_space;
    uint8_t qp_type;
    std::vector<Option> options;  ///< for a twin that is made later
    std::optional<uint32_t> twin;
    bool is_on_kernel_device = false;
    /// One event for each marker. An event is empty if its multicast group has been left.
    std::deque<std::optional<rdma_ucm_event_resp>> events;
    uint32_t skipped_markers = 0;
    std::map<uint32_t, Group> groups;  ///< by the kernel's number
  };

  void create_id(Channel& channel, CmRequest& request);
  void act_on(uint32_t number, Id& id, Channel& channel, CmRequest& request);
  void act_in_daemon(uint32_t number, Id& id, CmRequest& request);
  void act_in_kernel(uint32_t number, Id& id, CmRequest request);
  void leave_kernel_group(const Channel& channel, CmRequest& request);

  bool is_for_kernel_device(const Id& id, CmRequest& request) const;
  /// False if the id already has a device of the daemon's.
  bool make_twin(uint32_t number, Id& id);
  void destroy_twin(Id& id);
  void set_twin_option(const Id& id, const Option& option) const;

  void watch_kernel();
  void keep_event(const rdma_ucm_event_resp& event);
  void take_event(Channel& channel, int fd, CmRequest& request);
  /// Replaces a marker with its event. False if there is none to give.
  bool translate(rdma_ucm_event_resp& event);
  /// Gives a daemon's id to a connection request that arrived at a twin, and returns the id's
  /// number.
  uint32_t adopt_request(const Id& listener, uint32_t kernel_id);

  std::unique_ptr<KernelCm> kernel_ = KernelCm::open();
  std::mutex mutex_;
  std::map<uint32_t, Id> ids_;
  std::map<uint32_t, uint32_t> group_owners_;  ///< the id of each of the kernel's groups
  size_t twins_ = 0;
  bool is_watching_ = false;
};

}  // namespace urnic::provider
