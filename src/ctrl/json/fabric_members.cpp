#include "ctrl/json/fabric_members.h"

namespace urnic::ctrl {

Json priorities_in(wire::PrioritySet set) {
  Json priorities = Json::array();
  for (unsigned priority = 0; priority < wire::kPriorities; ++priority) {
    if ((set & wire::set_of(priority)) != 0) priorities.push_back(priority);
  }
  return priorities;
}

Json switch_members(const fabric::SwitchSettings& settings) {
  Json ecn;
  if (settings.ecn) {
    ecn = {{"min_bytes", settings.ecn->min_bytes},
           {"max_bytes", settings.ecn->max_bytes},
           {"chance", settings.ecn->chance}};
  }
  return {{"buffer_bytes", settings.buffer_bytes},
          {"pfc", priorities_in(settings.pfc)},
          {"ecn", ecn},
          {"trust", settings.trust == wire::Trust::kDscp ? "dscp" : "pcp"}};
}

Json fault_members(const fabric::Fault& fault) {
  return {{"down", fault.is_down},
          {"rate_gbps", fault.rate_gbps ? Json(*fault.rate_gbps) : Json()},
          {"added_delay_ns", fault.added_delay.count()},
          {"loss", fault.loss}};
}

}  // namespace urnic::ctrl
