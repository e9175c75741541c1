#include "ctrl/socket/admissions.h"

#include <fmt/format.h>

namespace urnic::ctrl {

std::shared_ptr<void> Admissions::admit(const Client& client) {
  const uid_t user = client.process.uid;
  const std::scoped_lock lock(mutex_);
  if (const unsigned most = client.is_operator ? kMostInAll : kMostForUsers; all_ >= most) {
    throw abi::Error(EUSERS, fmt::format("urnicd has its limit of {} connections; close some "
                                         "programs or device contexts",
                                         most));
  }
  if (!client.is_operator && by_user_[user] >= kMostForOneUser) {
    throw abi::Error(EUSERS, fmt::format("uid {} has its limit of {} connections to urnicd; close "
                                         "some programs or device contexts",
                                         user, kMostForOneUser));
  }
  ++all_;
  ++by_user_[user];
  return {nullptr, [this, user](void* /*place*/) {
            const std::scoped_lock lock(mutex_);
            --all_;
            if (--by_user_[user] == 0) by_user_.erase(user);
          }};
}

}  // namespace urnic::ctrl
