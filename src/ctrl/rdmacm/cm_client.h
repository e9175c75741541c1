// One process's rdma_cm channels, with their ids, groups and unread events. cm_commands.cpp carries
// out the commands of <rdma/rdma_user_cm.h> on them. It is for the holder of the control lock.
#pragma once

#include <map>
#include <set>

#include "abi/management_commands.h"
#include "ctrl/rdmacm/cm_id.h"

namespace urnic::ctrl {

class CmClient {
 public:
  CmClient(CmHost& host, const ucred& process) : host_(host), process_(process) {}

  /// Returns the descriptor for the program, which is readable exactly when an event waits.
  abi::Fd open_channel(abi::Handle handle);
  /// Destroys its ids. False if there is no such channel.
  bool close_channel(abi::Handle handle);
  abi::CmCommand::Reply execute(const abi::CmCommand& command);

 private:
  class Call;

  /// The library acknowledges each event to the id, and the group, that it was counted against.
  struct Event {
    rdma_ucm_event_resp content;
    uint32_t id;
    std::optional<uint32_t> group;
  };

  struct Channel {
    abi::Fd own_end;
    abi::Fd program_end;
    std::map<uint64_t, Event> events;  ///< by the order of their posting
    std::set<uint32_t> ids;

    /// Call one of these after each change to `events`.
    void signal_new_event() const;
    void signal_if_empty() const;
  };

  struct Id {
    Channel* channel;
    uint64_t uid;  ///< the library's name for it; zero for a request that is not yet accepted
    std::unique_ptr<CmId> state;
    uint32_t events_reported = 0;
    uint32_t waiting_requests = 0;
    // So that destroying one of many ids needs no search.
    std::set<uint64_t> events;  ///< the unread ones that are counted against it
    std::set<uint32_t> groups;
    std::optional<uint64_t> request;  ///< the unread event that announces it
  };

  struct Group {
    uint32_t id;
    mad::Hold membership;
    uint32_t events_reported = 0;
    std::set<uint64_t> events;
  };

  /// The library indexes a small table with these, so they are reused.
  class Numbers {
   public:
    uint32_t take();
    void give_back(uint32_t number) { free_.push_back(number); }

   private:
    std::vector<uint32_t> free_;
    uint32_t next_ = 0;
  };

  // Each of these three throws abi::Error if there is none.
  Channel& channel(abi::Handle handle);
  Id& id(uint32_t number);
  Group& group(uint32_t number);
  abi::CmIdStatus status_of(uint32_t number);

  void post(const Event& event);
  Event withdraw(Channel& channel, uint64_t serial);
  Event take_event(Channel& channel);
  /// Posts an event that the id itself has raised.
  void report(uint32_t number, rdma_ucm_event_resp event);

  uint32_t create_id(Channel& channel, uint64_t uid, uint16_t port_space, uint8_t qp_type);
  void listen(uint32_t number, uint32_t backlog);
  /// Returns the group's number.
  uint32_t join(uint32_t id_number, uint64_t uid, const SocketAddress& address, bool send_only);
  // These return how many events the program has read of the id or the group.
  uint32_t destroy_id(uint32_t number);
  uint32_t migrate(uint32_t number, Channel& channel);
  uint32_t leave(uint32_t number);

  CmHost& host_;
  ucred process_;
  std::map<abi::Handle, Channel> channels_;
  std::map<uint32_t, Id> ids_;
  std::map<uint32_t, Group> groups_;
  uint64_t last_serial_ = 0;
  Numbers id_numbers_;
  Numbers group_numbers_;
};

/// Both ends of a socket pair, the daemon's first.
std::pair<abi::Fd, abi::Fd> make_socket_pair(int type);

}  // namespace urnic::ctrl
