#include "cli/report/markup.h"

namespace urnic::cli {

std::string Markup::printable(std::string_view text) {
  std::string escaped;
  for (const char character : text) {
    if (std::string_view("<>&\"'").find(character) != std::string_view::npos) {
      escaped += fmt::format("&#{};", int{character});
    } else if (static_cast<unsigned char>(character) < ' ' && character != '\n' &&
               character != '\t') {
      escaped += "\ufffd";
    } else {
      escaped += character;
    }
  }
  return escaped;
}

}  // namespace urnic::cli
