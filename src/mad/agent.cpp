#include "mad/agent.h"

#include <algorithm>

namespace urnic::mad {
namespace {

bool versions_overlap(uint8_t one, uint8_t other) {
  return one == other || one == Agent::kAnyVersion || other == Agent::kAnyVersion;
}

bool starts_transfer(const Message& message) {
  const auto header = message.read<RmppHeader>(sizeof(Header));
  return header.type == RmppHeader::kData && header.segment.get() == 1;
}

/// The OUI, for a class that carries one. It follows the RMPP header and a reserved byte.
uint32_t oui_of(const Message& message) {
  return message.read<Be32>(sizeof(Header) + sizeof(RmppHeader)).get() & 0xffffff;
}

}  // namespace

Agent::Methods Agent::methods_of(std::initializer_list<uint8_t> methods) {
  Methods set;
  for (const uint8_t method : methods) set.set(method);
  return set;
}

std::optional<Hold> Agent::serve(Service service) {
  const auto conflicts = [&](const Service& other) {
    return other.management_class == service.management_class && other.oui == service.oui &&
           versions_overlap(other.class_version, service.class_version) &&
           (other.methods & service.methods).any();
  };
  if (std::ranges::any_of(services_, conflicts)) return std::nullopt;
  const auto position = services_.insert(services_.end(), std::move(service));
  return hold_until([this, position] { services_.erase(position); });
}

Hold Agent::request(const Peer& peer, Message message, Patience patience, Done done) {
  Be64& field = message.header().transaction_id;
  const uint64_t id = new_transaction_id() | (field.get() & UINT32_MAX);
  field.set(id);
  Transaction& transaction = transactions_.try_emplace(id, clock_).first->second;
  transaction.peer = peer;
  transaction.message = std::move(message);
  transaction.patience = patience;
  transaction.done = std::move(done);
  try_again(id);
  return hold_until([this, id] { transactions_.erase(id); });
}

void Agent::try_again(uint64_t id) {
  Transaction& transaction = transactions_.at(id);
  send(transaction.peer, transaction.message);
  transaction.timer.start(transaction.patience.timeout, [this, id, &transaction] {
    if (transaction.patience.retries-- == 0) return finish(id, nullptr);
    try_again(id);
  });
}

void Agent::finish(uint64_t id, const Received* response) {
  const Done done = std::move(transactions_.at(id).done);
  transactions_.erase(id);
  done(response);
}

void Agent::send(const Peer& peer, Message message) {
  if (Rmpp::is_active(message)) return rmpp_.send(peer, std::move(message));
  message.bytes.resize(kMadBytes);
  transmit_(peer, message.bytes);
}

void Agent::respond(const Received& request, uint16_t status, Message message) {
  Header& header = message.header() = request.message.header();
  header.method = (header.method == kMethodSet ? kMethodGet : header.method) | kMethodResponse;
  header.status.set(status);
  send(request.peer, std::move(message));
}

bool Agent::is_awaited(const Received& response) const {
  const Header& header = response.message.header();
  const auto found = transactions_.find(header.transaction_id.get());
  return found != transactions_.end() && found->second.peer.remote == response.peer.remote &&
         found->second.message.header().management_class == header.management_class;
}

const Agent::Service* Agent::find_service(const Message& message, uint16_t& status) const {
  const Header& request = message.header();
  // An unknown class gets the status that Linux gives it.
  status = request.base_version == kBaseVersion ? kStatusBadAttribute : kStatusBadVersion;
  if (request.base_version != kBaseVersion) return nullptr;
  for (const Service& service : services_) {
    if (service.management_class != request.management_class) continue;
    if (service.oui != 0 && service.oui != oui_of(message)) continue;
    if (service.class_version != kAnyVersion && service.class_version != request.class_version) {
      if (status != kStatusBadMethod) status = kStatusBadVersion;
    } else if (service.methods[request.method]) {
      return &service;
    } else {
      status = kStatusBadMethod;
    }
  }
  return nullptr;
}

void Agent::handle(Received received) {
  const Header header = received.message.header();
  uint16_t status = 0;
  const Service* service = header.is_response() ? nullptr : find_service(received.message, status);
  const bool wanted = service != nullptr || (header.is_response() && is_awaited(received));
  // A long request that nobody serves is refused at its first segment.
  const bool is_refused = !wanted && !header.is_response() && starts_transfer(received.message);
  if (Rmpp::is_active(received.message) && !is_refused) {
    std::optional<Received> whole = rmpp_.handle(std::move(received), wanted);
    if (!whole) return;
    received = std::move(*whole);
  }
  if (service != nullptr) return service->handle(received);
  if (wanted) return finish(header.transaction_id.get(), &received);
  if (!header.is_response() && header.method != kMethodSend && header.method != kMethodTrap) {
    respond(received, status);
  }
}

}  // namespace urnic::mad
