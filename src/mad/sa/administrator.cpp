#include "mad/sa/administrator.h"

#include <algorithm>

namespace urnic::mad {
namespace {

constexpr uint16_t kFirstMulticastLid = 0xc000;
/// The response time that the administrator promises: about a second.
constexpr uint32_t kResponseTimeCode = 18;

template <typename Record>
constexpr size_t kMaxRecords = (Rmpp::kMaxMessageBytes - sizeof(SaHeader)) / sizeof(Record);

/// Tools ask for node records to show members' names. The administrator knows only its own record.
struct NodeRecord {
  static constexpr uint16_t kAttribute = 0x0011;

  Be16 lid;
  Be16 reserved;
  uint8_t base_version;
  uint8_t class_version;
  uint8_t node_type;
  uint8_t ports;
  Be64 system_guid;
  Be64 node_guid;
  Be64 port_guid;
  Be16 partitions;
  Be16 device_id;
  Be32 revision;
  uint8_t local_port;
  Be24 vendor_id;
  std::array<char, 64> description;
  Be32 padding;
};
static_assert(sizeof(NodeRecord) == 112);

bool is_query(const Received& request) {
  const uint8_t method = request.message.header().method;
  return method == kMethodGet || method == kMethodGetTable;
}

/// The most records that the answer to the query can have.
template <typename Record>
size_t most_records_for(const Received& query) {
  return query.message.header().method == kMethodGet ? 1 : kMaxRecords<Record>;
}

/// The entry for `gid` if the query names one, and otherwise every entry.
template <typename Map>
auto entries_for(const Map& map, bool is_named, const wire::IpAddress& gid) {
  return is_named ? map.equal_range(gid.bytes) : std::pair(map.begin(), map.end());
}

}  // namespace

Administrator::Administrator(Agent& agent, Setup setup)
    : agent_(agent),
      setup_(std::move(setup)),
      service_(
          agent
              .serve({kClassSa, kSaVersion,
                      Agent::methods_of({kMethodGet, kMethodSet, kMethodGetTable, kMethodDelete}),
                      [this](const Received& request) { handle(request); }})
              .value()) {}

std::vector<McMemberRecord> Administrator::members() const {
  std::vector<McMemberRecord> records;
  for (const auto& [gid, group] : groups_) {
    for (const auto& [port, state] : group.join_states) {
      records.push_back(group.record.with_member({port}, state));
    }
  }
  return records;
}

template <typename Record>
void Administrator::answer(const Received& request, uint16_t status,
                           const std::vector<Record>& records) {
  SaHeader header{.record_stride = Be16(sizeof(Record) / 8),
                  .component_mask = request.message.read<SaHeader>().component_mask};
  // Even a short table goes by RMPP, since only the RMPP header gives the table's length.
  if (request.message.header().method == kMethodGetTable) header.rmpp.flags = RmppHeader::kActive;
  Message message(wire::bytes_of(header));
  for (const Record& record : records) message.write(message.bytes.size(), record);
  agent_.respond(request, status, std::move(message));
}

template <typename Record>
void Administrator::answer_query(const Received& request, const std::vector<Record>& records) {
  const bool wants_one = request.message.header().method == kMethodGet;
  if (wants_one && records.empty()) return answer<Record>(request, kSaNoRecords, {});
  if (wants_one && records.size() > 1) return answer<Record>(request, kSaTooManyRecords, {});
  if (records.size() > kMaxRecords<Record>) return answer<Record>(request, kSaNoResources, {});
  answer(request, 0, records);
}

void Administrator::handle(const Received& request) {
  const SaHeader header = request.message.read<SaHeader>();
  const uint16_t attribute = header.header.attribute.get();
  if (attribute == McMemberRecord::kAttribute)
    return handle_members(request, header.component_mask.get());
  if (attribute == PathRecord::kAttribute && is_query(request)) {
    return handle_paths(request, header.component_mask.get());
  }
  if (attribute == NodeRecord::kAttribute && is_query(request)) return handle_nodes(request);
  if (attribute == kClassPortInfo && header.header.method == kMethodGet) {
    constexpr uint16_t kSupportsMulticast = 1 << 9;
    return answer<ClassPortInfo>(
        request, 0,
        {{kBaseVersion, kSaVersion, Be16(kSupportsMulticast), Be32(kResponseTimeCode)}});
  }
  agent_.respond(request, kStatusBadAttribute);
}

std::vector<McMemberRecord> Administrator::find_members(const Received& query,
                                                        const McMemberRecord& wanted,
                                                        uint64_t mask) const {
  const bool names_port = (mask & McMemberRecord::kHasPort) != 0;
  const bool names_state = (mask & McMemberRecord::kHasJoinState) != 0;
  // A question about a group, and not about a member, has one answer however many have joined.
  const bool is_about_group = query.message.header().method == kMethodGet && !names_port;
  std::vector<McMemberRecord> found;
  auto [next, end] = entries_for(groups_, (mask & McMemberRecord::kHasGroup) != 0, wanted.group);
  for (; next != end; ++next) {
    const Group& group = next->second;
    if (!matches(group.record, wanted, mask & ~McMemberRecord::kMembership)) continue;
    const auto [first, last] = entries_for(group.join_states, names_port, wanted.port);
    for (auto member = first; member != last; ++member) {
      const auto& [port, state] = *member;
      if (names_state && state != wanted.join_state()) continue;
      found.push_back(group.record.with_member({port}, state));
      if (found.size() > most_records_for<McMemberRecord>(query)) return found;
      if (is_about_group) break;
    }
  }
  return found;
}

void Administrator::handle_members(const Received& request, uint64_t mask) {
  auto record = request.message.read<McMemberRecord>(sizeof(SaHeader));
  if (is_query(request)) return answer_query(request, find_members(request, record, mask));

  uint16_t status = 0;
  if ((mask & McMemberRecord::kMembership) != McMemberRecord::kMembership) {
    status = kSaTooFewComponents;
  } else if (!record.group.is_multicast()) {
    status = kSaBadGid;
  } else if (record.join_state() == 0) {
    status = kSaInvalidRequest;
  } else if (record.port != request.peer.remote) {
    status = kSaDenied;
  } else {
    status = request.message.header().method == kMethodSet ? join(record, mask) : leave(record);
  }
  answer<McMemberRecord>(request, status, {record});
}

McMemberRecord Administrator::new_group(const McMemberRecord& wanted, uint64_t mask) const {
  McMemberRecord record = McMemberRecord::for_group(wanted.group, setup_.broadcast);
  copy_components({reinterpret_cast<uint8_t*>(&record), sizeof(record)}, wire::bytes_of(wanted),
                  mask & McMemberRecord::kChoices, McMemberRecord::components());
  record.mlid.set(free_lids_.empty() ? kFirstMulticastLid + groups_.size() : *free_lids_.begin());
  return record;
}

uint16_t Administrator::join(McMemberRecord& record, uint64_t mask) {
  constexpr uint8_t kMayCreate = McMemberRecord::kFullMember | McMemberRecord::kSendOnlyFullMember;
  const auto found = groups_.find(record.group.bytes);
  const bool exists = found != groups_.end();
  if (!exists && (record.join_state() & kMayCreate) == 0) return kSaInvalidRequest;
  const bool is_member = exists && found->second.join_states.contains(record.port.bytes);
  if ((!exists && groups_.size() >= kMaxGroups) ||
      (!is_member && memberships_ >= kMaxMemberships)) {
    return kSaNoResources;
  }
  const McMemberRecord settings = exists ? found->second.record : new_group(record, mask);
  if (!matches(settings, record, mask & ~McMemberRecord::kMembership)) return kSaInvalidRequest;

  Group& group = groups_.try_emplace(record.group.bytes, Group{settings}).first->second;
  free_lids_.erase(settings.mlid.get());
  uint8_t& state = group.join_states[record.port.bytes];
  state |= record.join_state();
  if (!is_member) ++memberships_;
  record = settings.with_member(record.port, state);
  return 0;
}

uint16_t Administrator::leave(McMemberRecord& record) {
  const auto found = groups_.find(record.group.bytes);
  if (found == groups_.end()) return kSaInvalidRequest;
  Group& group = found->second;
  const auto member = group.join_states.find(record.port.bytes);
  if (member == group.join_states.end() || (member->second & record.join_state()) == 0) {
    return kSaInvalidRequest;
  }
  member->second &= ~record.join_state();
  record = group.record.with_member(record.port, record.join_state());
  if (member->second == 0) {
    group.join_states.erase(member);
    --memberships_;
  }
  if (group.join_states.empty()) {
    free_lids_.insert(group.record.mlid.get());
    groups_.erase(found);
  }
  return 0;
}

void Administrator::handle_paths(const Received& request, uint64_t mask) {
  const auto wanted = request.message.read<PathRecord>(sizeof(SaHeader));
  const auto ends = [&](uint64_t bit, const wire::IpAddress& named) {
    if ((mask & bit) == 0) return setup_.known_addresses();
    return setup_.is_on_link(named) ? std::vector{named} : std::vector<wire::IpAddress>{};
  };
  const std::vector<wire::IpAddress> sources = ends(PathRecord::kHasSource, wanted.source);
  const std::vector<wire::IpAddress> destinations =
      ends(PathRecord::kHasDestination, wanted.destination);
  if (sources.size() * destinations.size() > 16 * kMaxRecords<PathRecord>) {
    return answer<PathRecord>(request, kSaNoResources, {});
  }
  std::vector<PathRecord> found;
  for (const wire::IpAddress& source : sources) {
    for (const wire::IpAddress& destination : destinations) {
      PathRecord path = PathRecord::between(source, destination, setup_.broadcast);
      path.service_id = wanted.service_id;
      if (source.is_ipv4() == destination.is_ipv4() && matches(path, wanted, mask))
        found.push_back(path);
      if (found.size() > most_records_for<PathRecord>(request)) return answer_query(request, found);
    }
  }
  answer_query(request, found);
}

void Administrator::handle_nodes(const Received& request) {
  const Be64 guid(setup_.guid);
  NodeRecord node{.base_version = kBaseVersion,
                  .class_version = 1,
                  .node_type = 1,
                  .ports = 1,
                  .system_guid = guid,
                  .node_guid = guid,
                  .port_guid = guid,
                  .partitions = Be16(1),
                  .local_port = 1};
  setup_.description.copy(node.description.data(), node.description.size() - 1);
  answer_query<NodeRecord>(request, {node});
}

}  // namespace urnic::mad
