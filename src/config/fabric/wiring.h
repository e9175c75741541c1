// Joins the switches of a fabric file, and checks all that concerns more than one of them.
#pragma once

#include "config/fabric/keys.h"

namespace urnic::config {

/// Gives each link its rate and delay. `defaults` is the [link] table. There must be a switch.
std::vector<fabric::SwitchSettings> wire_switches(const std::vector<WrittenSwitch>& switches,
                                                  const WrittenLink& defaults);

}  // namespace urnic::config
