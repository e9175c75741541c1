#include "config/keys/assignment.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "config/keys/device.h"
#include "config/syntax/shell_value.h"
#include "config/types/spelling.h"

namespace urnic::config {
namespace {

constexpr std::string_view kDevice = "device";

std::vector<std::string> parts_of(std::string_view dotted) {
  std::vector<std::string> parts(1);
  for (const char letter : dotted) {
    if (letter == '.') {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::string dotted(const std::vector<std::string>& parts) {
  return fmt::format("{}", fmt::join(parts, "."));
}

bool is_within(std::string_view key, std::string_view table) {
  return key == table || key.starts_with(fmt::format("{}.", table));
}

/// Null if neither the node nor anything in it is from an option.
const Node* find_from_option(const Node& node) {
  if (node.is_from_option) return &node;
  for (const Node& child : node.children) {
    if (const Node* found = find_from_option(child)) return found;
  }
  return nullptr;
}

/// Makes the changes of one assignment or option.
class Assigner {
 public:
  Assigner(const Keys& keys, Node& tree, Origin origin, const Overrides& overrides)
      : keys_(keys), tree_(tree), origin_(std::move(origin)), overrides_(overrides) {}

  void assign(std::string_view assignment) {
    const size_t equals = assignment.find('=');
    std::string_view name = trimmed(assignment.substr(0, equals));
    const bool appends = name.ends_with('+');
    if (appends) name = trimmed(name.substr(0, name.size() - 1));
    if (name.empty()) fail("expected KEY=VALUE, such as device.mtu=1500");
    const auto [key, device] = resolve(name);
    if (equals == std::string_view::npos) fail(fmt::format("expected {}=VALUE", name));
    if (!parse_toml_scalar(toml_string(assignment))) fail("expected UTF-8 text");

    const std::string_view value = trimmed(assignment.substr(equals + 1));
    if (key->name == kDevice && device) {
      if (appends) fail("+= adds to a list, and this is one device; use =");
      return set_members(devices()[*device], *key, value);
    }
    for (Node* holder : holders_of(*key, device)) set(*holder, *key, value, appends);
  }

  void assign(const Overrides::Option& option) {
    const Key& key = *find_key(keys_, option.key);
    for (Node* holder : holders_of(key, std::nullopt)) {
      Node value = literal_scalar(option.value, origin_);
      value.is_from_option = true;
      replace(*holder, key, std::move(value));
    }
  }

 private:
  struct Target {
    const Key* key;
    std::optional<size_t> device;  ///< the position of the one device that was named
  };

  [[noreturn]] void fail(std::string_view problem) const { fail_at(origin_, problem); }

  /// Takes `name` as a key, or else as a device's key with the device's name after "device.".
  Target resolve(std::string_view name) {
    if (const Key* key = find_key(keys_, name)) return {key};
    const std::vector<std::string> names = device_names();
    std::vector<std::string> parts = parts_of(name);
    // A device may even be called "device".
    const auto first = parts.begin() + (parts.front() == kDevice ? 1 : 0);
    const auto named = std::find_first_of(first, parts.end(), names.begin(), names.end());
    if (named == parts.end()) fail_without_device(parts, names);

    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the part is erased below.
    const std::string device = *named;
    const bool is_in_place = named == parts.begin() + 1 && parts.front() == kDevice;
    parts.erase(named);
    const Key* key = find_key(keys_, dotted(parts));
    if (key != nullptr && is_in_place) {
      return {key, std::ranges::find(names, device) - names.begin()};
    }
    std::string nearest(nearest_key(keys_, dotted(parts)).name);
    if (is_within(nearest, kDevice)) nearest.insert(kDevice.size(), "." + device);
    fail_as_unknown(nearest);
  }

  /// In device.WORD.mtu, WORD may be a misspelled device or a misspelled table.
  [[noreturn]] void fail_without_device(std::vector<std::string> parts,
                                        const std::vector<std::string>& names) const {
    const Key& nearest = nearest_key(keys_, dotted(parts));
    if (parts.size() >= 3 && parts.front() == kDevice && !names.empty()) {
      const std::string word = parts[1];
      parts[1] = nearest_word(word, names);
      const std::vector<std::string> nearest_parts = parts_of(nearest.name);
      const bool means_table =
          nearest_parts.size() > 1 && word_distance(word, nearest_parts[1]) <=
                                          std::min<size_t>(2, word_distance(word, parts[1]));
      const std::string suggestion = dotted(parts);
      parts.erase(parts.begin() + 1);
      if (!means_table && find_key(keys_, dotted(parts)) != nullptr) {
        fail(fmt::format("no device is called {:?}; the nearest key is {}", word, suggestion));
      }
    }
    fail_as_unknown(nearest.name);
  }

  [[noreturn]] void fail_as_unknown(std::string_view nearest) const {
    fail(fmt::format("unknown key; the nearest is {}", nearest));
  }

  /// The member for `key`, which is made if `holder` lacks it.
  Node& container(Node& holder, const Key& key, Node::Kind kind) const {
    auto found = std::ranges::find(holder.children, key.last_part(), &Node::name);
    if (found == holder.children.end()) {
      return holder.children.emplace_back(Node{kind, origin_, std::string(key.last_part())});
    }
    if (found->kind != kind) {
      Value(*found, std::string(key.name))
          .expected(kind == Node::Kind::kTable ? "a table" : "a list");
    }
    return *found;
  }

  std::vector<Node>& devices() {
    std::vector<Node>& tables =
        container(tree_, *find_key(keys_, kDevice), Node::Kind::kList).children;
    for (const Node& table : tables) {
      if (table.kind != Node::Kind::kTable) Value(table, std::string(kDevice)).expected("a table");
    }
    return tables;
  }

  std::vector<std::string> device_names() {
    std::vector<std::string> names;
    for (const Node& table : devices()) {
      const Node* name = table.member("name");
      names.push_back(name != nullptr && name->text ? *name->text
                                                    : default_device_name(names.size()));
    }
    return names;
  }

  /// The tables that are to have `key`: one, or one for each device that is meant.
  std::vector<Node*> holders_of(const Key& key, std::optional<size_t> device) {
    if (key.table().empty()) return {&tree_};
    std::vector<Node*> holders;
    if (key.table() != kDevice) {
      const Key& table = *find_key(keys_, key.table());
      for (Node* outer : holders_of(table, device)) {
        holders.push_back(&container(*outer, table, Node::Kind::kTable));
      }
    } else if (device) {
      holders.push_back(&devices()[*device]);
    } else {
      for (Node& table : devices()) holders.push_back(&table);
    }
    if (holders.empty()) fail("no device is defined yet; add one first, with --set 'device+={}'");
    return holders;
  }

  void check_allowed(const Key& key) const {
    for (const auto& [refused, reason] : overrides_.refusals) {
      // The list of devices can be refused while the keys of each device are not.
      if (refused == kDevice ? key.name == kDevice : is_within(key.name, refused)) fail(reason);
    }
  }

  void set(Node& holder, const Key& key, std::string_view text, bool appends) {
    check_allowed(key);
    const Shape shape = key.type.shape;
    if (appends && (shape == Shape::kScalar || shape == Shape::kTable)) {
      fail(fmt::format("+= adds to a list, and {} is not one; use =", key.name));
    }
    if (shape == Shape::kScalar) return replace(holder, key, shell_scalar(text, origin_));
    if (shape == Shape::kTable) {
      return set_members(container(holder, key, Node::Kind::kTable), key, text);
    }

    // An unset variable of the shell must not empty a list.
    if (text.empty()) fail("the value is missing; an empty list is []");
    if (!appends) replace(holder, key, {Node::Kind::kList, origin_});
    std::vector<Node>& items = container(holder, key, Node::Kind::kList).children;
    const bool is_one_item = shape == Shape::kRuleList && !text.starts_with('[');
    for (const std::string_view item :
         is_one_item ? std::vector{text} : split_list(text, origin_)) {
      if (shape == Shape::kTableList) {
        set_members(items.emplace_back(Node{Node::Kind::kTable, origin_}), key, item);
      } else {
        items.push_back(shell_item(item, origin_));
      }
    }
  }

  /// Sets the members that `text` names, and keeps the table's others.
  void set_members(Node& table, const Key& table_key, std::string_view text) {
    if (!text.starts_with('{')) {
      const Key& example = *std::ranges::find(keys_, table_key.name, &Key::table);
      fail(
          fmt::format("{} is a table; set one of its keys, such as {}, or write {{KEY=VALUE, ...}}",
                      table_key.name, example.name));
    }
    for (const auto& [member, value] : split_table(text, origin_)) {
      const std::string name = fmt::format("{}.{}", table_key.name, member);
      const Key* key = find_key(keys_, name);
      if (key == nullptr) {
        fail(fmt::format("unknown key {:?}; the nearest is {}", member,
                         nearest_key(keys_, name).name));
      }
      // A dotted member, such as congestion.line_rate in a device, is one table further in.
      Node& holder = key->table() == table_key.name
                         ? table
                         : container(table, *find_key(keys_, key->table()), Node::Kind::kTable);
      set(holder, *key, value, false);
    }
  }

  void replace(Node& holder, const Key& key, Node value) const {
    value.name = key.last_part();
    const auto old = std::ranges::find(holder.children, value.name, &Node::name);
    if (old == holder.children.end()) return holder.children.push_back(std::move(value));
    if (const Node* option = find_from_option(*old)) {
      if (option->text == value.text) return;
      fail(fmt::format("this conflicts with {}; give only one of them", *option->origin.source));
    }
    *old = std::move(value);
  }

  const Keys& keys_;
  Node& tree_;
  Origin origin_;
  const Overrides& overrides_;
};

Origin command_line_origin(std::string_view words) {
  return {std::make_shared<std::string>(on_one_line(words))};
}

}  // namespace

void assign_default(const Keys& keys, Node& tree, std::string_view assignment) {
  Assigner(keys, tree, tree.origin, {}).assign(assignment);
}

void assign_overrides(const Keys& keys, Node& tree, const Overrides& overrides) {
  for (const Overrides::Option& option : overrides.options) {
    Assigner(keys, tree, command_line_origin(option.words), overrides).assign(option);
  }
  for (const std::string& assignment : overrides.assignments) {
    Assigner(keys, tree, command_line_origin("--set " + assignment), overrides).assign(assignment);
  }
}

}  // namespace urnic::config
