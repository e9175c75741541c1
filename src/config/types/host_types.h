// The types of the keys that name something on this machine: files, interfaces, users and CPUs.
#pragma once

#include "config/access_settings.h"
#include "config/settings.h"
#include "config/types/key.h"

namespace urnic::config {

/// A name that is safe to use for a folder.
Type plain_name(std::string& variable, size_t max_length);
Type interface_name(std::string& variable);
Type socket_path(std::string& variable);
Type file_mode(mode_t& variable);
Type user_id(std::optional<uid_t>& variable);
Type group_id(std::optional<gid_t>& variable);
/// Also makes the user the owner of the sockets.
Type daemon_user(AccessSettings& access);
/// One CPU for each of the lcores.
Type cpu_list(Settings& settings);

}  // namespace urnic::config
