// A first-in, first-out list of queue pairs. Its links are members of the queue pairs, so that
// joining and leaving allocate nothing.
#pragma once

#include <boost/intrusive/list.hpp>

namespace urnic::transport {

class QueuePair;

class QpList {
 public:
  /// A queue pair's place in at most one list. unlink() takes it out, and does nothing if it is in
  /// no list.
  struct Link : boost::intrusive::list_base_hook<
                    boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
    explicit Link(QueuePair& qp) : qp(qp) {}

    QueuePair& qp;
  };

  [[nodiscard]] bool empty() const { return links_.empty(); }
  [[nodiscard]] Link& front() { return links_.front(); }
  /// A link that is already in the list keeps its place.
  void add(Link& link) {
    if (!link.is_linked()) links_.push_back(link);
  }

 private:
  boost::intrusive::list<Link, boost::intrusive::constant_time_size<false>> links_;
};

}  // namespace urnic::transport
