// An open device.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "provider/daemon/arena.h"
#include "provider/daemon/connection.h"
#include "provider/daemon/doorbell_pages.h"
#include "provider/events/event_file.h"
#include "provider/memory/pinned_regions.h"
#include "provider/process/memory_access.h"
#include "provider/tools/annotated_verbs.h"
#include "provider/verbs/device/command_fd.h"
#include "provider/verbs/dispatch/api.h"
#include "provider/verbs/observer.h"

namespace urnic::provider {

/// What ties a context to the daemon, in one process.
struct Attachment {
  Attachment(const ibv_device& device, const std::string& socket_path,
             std::shared_ptr<EventFile> async_file);
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  ~Attachment();

  std::optional<GuardPage> guard;
  Connection connection;
  Arena arena{connection};
  PinnedRegions regions{connection};
  DoorbellPages doorbells;
  std::shared_ptr<EventFile> async_file;
  int async_fd = -1;
  bool keeps_fabric_time = false;
};

/// A forked child that uses the context attaches anew. It can then make objects of its own, while
/// the objects that it inherited are unknown to the daemon and refuse all work.
class Context : public verbs_context {
 public:
  /// `imported_fd` is the command descriptor of the context to import, or -1.
  Context(ibv_device* device, std::string socket_path, int imported_fd);
  /// The program may have replaced `async_fd` with a duplicate, which is then the one to close.
  ~Context() {
    if (observer != nullptr) observer->closing(*this);
    attachment_->async_fd = context.async_fd;
  }

  static Context& of(ibv_context* context) {
    return *static_cast<Context*>(verbs_get_ctx(context));
  }

  Connection& connection() { return attachment().connection; }
  Arena& arena() { return attachment().arena; }
  PinnedRegions& regions() { return attachment().regions; }
  EventRouter& events() { return *events_; }
  EventFile& async_file() { return *attachment().async_file; }
  std::shared_ptr<EventFile> new_event_file(EventFile::Kind kind) {
    return std::make_shared<EventFile>(kind, events_);
  }

  /// Makes a new queue pair's doorbell ready to ring, or else destroys the queue pair and throws.
  void prepare_doorbell(const abi::Created& qp);
  void ring(uint32_t doorbell) const { attachment_->doorbells.ring(doorbell); }
  /// Prints why work has failed. Only an object made in this process may call it.
  void explain() const { fetch_explanations(attachment_->connection); }
  [[nodiscard]] abi::Contention contention() const {
    return attachment_->doorbells.first().contention();
  }

  /// The device's clock in nanoseconds, if that is a fabric's and the daemon is there to ask.
  /// Otherwise the device's clock is CLOCK_MONOTONIC.
  [[nodiscard]] std::optional<uint64_t> fabric_time() const;

  /// Whether the daemon has gone or is going. It costs one load.
  [[nodiscard]] bool is_daemon_leaving() const {
    return attachment_->doorbells.first().is_daemon_leaving();
  }
  /// Whether the daemon has gone, and so has finished writing to the queues. If the daemon is still
  /// exiting, this waits for it.
  bool is_daemon_gone();

  /// Has the daemon destroy the object, then runs `clean_up`, and returns an errno. A child leaves
  /// its parent's objects alone, and the objects of a daemon that has gone are gone, unless the
  /// shim itself knows that one `is_in_use`.
  template <typename CleanUp>
  int destroy(const char* verb, abi::Handle handle, const CleanUp& clean_up,
              bool is_in_use = false) {
    const int error = destroy_in_daemon(verb, handle);
    if (error != 0 && error != EBUSY && generation_.is_inherited()) return 0;
    if (error != 0 && error != kDaemonGone) return error;
    if (is_in_use) return errno = EBUSY;
    clean_up();
    return 0;
  }

  /// The on-demand regions by key, for ibv_advise_mr.
  struct OnDemand {
    std::mutex mutex;
    std::unordered_map<uint32_t, const ibv_mr*> regions;
  } on_demand;

  /// The shim's own mappings of files that are registered by descriptor. They must outlive the
  /// attachment.
  struct HiddenMappings {
    std::mutex mutex;
    std::unordered_map<abi::Handle, std::shared_ptr<void>> by_region;
  } hidden_mappings;

  std::shared_ptr<tools::ContextNotes> tool_notes;

 private:
  Attachment& attachment(int imported_fd = -1);
  int destroy_in_daemon(const char* verb, abi::Handle handle);

  ForkGeneration generation_;
  LiveObject live_{"device context"};
  std::string socket_path_;
  std::atomic<bool> is_daemon_gone_ = false;
  std::mutex attaching_;
  std::unique_ptr<Attachment> attachment_;
  /// It is closed before the connection, so that the daemon frees everything before it answers.
  std::unique_ptr<CommandFd> command_fd_;
  std::shared_ptr<EventRouter> events_ = std::make_shared<EventRouter>();
};

// Each file of verbs fills in its own entries of the context's tables.
void install_cq_verbs(verbs_context& verbs);
void install_device_memory_verbs(verbs_context& verbs);
void install_domain_verbs(verbs_context& verbs);
void install_flow_verbs(verbs_context& verbs);
void install_poll_verbs(verbs_context& verbs);
void install_post_verbs(verbs_context& verbs);
void install_qp_verbs(verbs_context& verbs);
void install_query_verbs(verbs_context& verbs);
void install_region_verbs(verbs_context& verbs);
void install_rss_verbs(verbs_context& verbs);
void install_srq_verbs(verbs_context& verbs);

/// The daemon's handle for an object of this context, or 0 for null.
template <typename Object>
abi::Handle handle_in(const Context& context, const Object* object) {
  if (object == nullptr) return 0;
  if (object->context != &context.context) {
    throw abi::Error(EINVAL, "the objects of one call must all belong to one device context");
  }
  return object->handle;
}

}  // namespace urnic::provider
