// An address handle.
#pragma once

#include "provider/verbs/domains.h"

namespace urnic::provider {

struct Ah : ibv_ah {
  abi::AddressVector vector;
  UseCount::Reference domain;
  LiveObject live{"address handle"};
};

}  // namespace urnic::provider
