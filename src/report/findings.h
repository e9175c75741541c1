// An analysis in words.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "report/analysis.h"

namespace urnic::report {

struct Finding {
  std::string_view kind;  ///< for scripts; a report has at most one finding of each kind
  std::string title;
  std::string text;
};

/// The first says where the bottleneck was, or that there was none. The last is about fabric time.
std::vector<Finding> find_words(const Record& record, const Analysis& analysis);

/// Such as "host1 → host0", with the QP if the two NICs have several flows.
std::vector<std::string> name_flows(const Record& record);

/// The name of the switch, or of the link's lower port.
const std::string& subject_of(const fabric::Layout& layout, const fabric::FaultChange& change);
/// What follows the subject, such as "went down".
std::string describe_change(const fabric::Fault& fault);

/// One sentence on what slowed fabric time means for a program's own figures.
std::string explain_slowdown(double slowdown);

}  // namespace urnic::report
