// fts and nftw walk a tree with calls that no hook sees. A walk that starts in or just above the
// entries of sysfs.h is therefore made here, with the calls that are hooked.

#include <dirent.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "abi/fd.h"
#include "provider/libc/hook.h"
#include "provider/sysfs/sysfs_paths.h"

namespace urnic::provider {
namespace {

static_assert(sizeof(FTSENT) == sizeof(FTSENT64), "one set of hooks serves both");

using WalkOrder = int (*)(const FTSENT**, const FTSENT**);

/// What fts_open() makes. It never changes the working directory, as with FTS_NOCHDIR.
class TreeWalk : public FTS {
 public:
  /// The `roots` start at the directory `at`.
  TreeWalk(int at, std::span<const char* const> roots, int options, WalkOrder order)
      : FTS{.fts_options = options | FTS_NOCHDIR | kMark}, at_(at), order_(order) {
    FTSENT* above = make("", nullptr);
    std::vector<FTSENT*> entries;
    for (const char* root : roots) {
      entries.push_back(examine(make(root, above), has(FTS_COMFOLLOW)));
    }
    fts_cur = make("", above);
    fts_cur->fts_info = FTS_INIT;
    fts_cur->fts_link = chain(entries);
  }

  static TreeWalk* behind(FTS* walk) {
    return walk != nullptr && (walk->fts_options & kMark) != 0 ? static_cast<TreeWalk*>(walk)
                                                               : nullptr;
  }

  FTSENT* read() {
    FTSENT* entry = fts_cur;
    if (entry == nullptr) return nullptr;
    const int instruction = std::exchange(entry->fts_instr, FTS_NOINSTR);
    FTSENT* listed = std::exchange(fts_child, nullptr);
    if (instruction == FTS_AGAIN) return examine(entry, false);
    if (instruction == FTS_FOLLOW && entry->fts_info == FTS_SL) return examine(entry, true);
    if (entry->fts_info != FTS_D) return move_to(entry->fts_link, entry->fts_parent);
    if (instruction == FTS_SKIP || (has(FTS_XDEV) && entry->fts_dev != fts_dev)) {
      return move_to(nullptr, entry);
    }
    if (listed == nullptr) listed = list(entry);
    if (entry->fts_errno == 0) return move_to(listed, entry);
    entry->fts_info = FTS_DNR;
    return entry;
  }

  FTSENT* children() {
    errno = 0;
    if (fts_cur != nullptr && fts_cur->fts_info == FTS_INIT) return fts_cur->fts_link;
    if (fts_cur == nullptr || fts_cur->fts_info != FTS_D) return nullptr;
    fts_child = list(fts_cur);
    errno = fts_cur->fts_errno;
    return fts_child;
  }

 private:
  /// Marks a walk as ours. The C library refuses this option, so none of its walks has it.
  static constexpr int kMark = 1 << 30;

  struct Node {
    std::string path;
    struct stat status;
    /// An FTSENT ends in its name.
    std::vector<FTSENT> entry;
  };

  [[nodiscard]] bool has(int option) const { return (fts_options & option) != 0; }

  FTSENT* make(const std::string& path, FTSENT* parent) {
    const std::string name = path == "/" ? path : path.substr(path.rfind('/') + 1);
    Node& node = nodes_.emplace_back(Node{path, {}, {}});
    node.entry.resize(2 + name.size() / sizeof(FTSENT));
    FTSENT* entry = node.entry.data();
    entry->fts_parent = parent;
    entry->fts_accpath = entry->fts_path = node.path.data();
    entry->fts_pathlen = path.size();
    entry->fts_namelen = name.size();
    entry->fts_level =
        static_cast<short>(parent == nullptr ? FTS_ROOTPARENTLEVEL : parent->fts_level + 1);
    entry->fts_instr = FTS_NOINSTR;
    entry->fts_statp = &node.status;
    name.copy(reinterpret_cast<char*>(entry) + offsetof(FTSENT, fts_name), name.size());
    return entry;
  }

  FTSENT* examine(FTSENT* entry, bool follows) const {
    entry->fts_errno = 0;
    entry->fts_info = kind_of(entry, follows || has(FTS_LOGICAL));
    return entry;
  }

  unsigned short kind_of(FTSENT* entry, bool follows) const {
    struct stat& status = *entry->fts_statp;
    if (::fstatat(at_, entry->fts_path, &status, follows ? 0 : AT_SYMLINK_NOFOLLOW) != 0) {
      const int error = errno;
      if (follows && ::fstatat(at_, entry->fts_path, &status, AT_SYMLINK_NOFOLLOW) == 0)
        return FTS_SLNONE;
      entry->fts_errno = error;
      return FTS_NS;
    }
    if (S_ISLNK(status.st_mode)) return FTS_SL;
    if (!S_ISDIR(status.st_mode)) return S_ISREG(status.st_mode) ? FTS_F : FTS_DEFAULT;
    entry->fts_dev = status.st_dev;
    entry->fts_ino = status.st_ino;
    entry->fts_nlink = status.st_nlink;
    if (entry->fts_level > FTS_ROOTLEVEL && is_dot(entry->fts_name)) return FTS_DOT;
    for (FTSENT* above = entry->fts_parent; above->fts_level >= FTS_ROOTLEVEL;
         above = above->fts_parent) {
      if (above->fts_dev != status.st_dev || above->fts_ino != status.st_ino) continue;
      entry->fts_cycle = above;
      return FTS_DC;
    }
    return FTS_D;
  }

  static bool is_dot(const char* name) {
    return std::strcmp(name, ".") == 0 || std::strcmp(name, "..") == 0;
  }

  /// Returns the first child. If the directory cannot be read, it gets an fts_errno.
  FTSENT* list(FTSENT* directory) {
    dirent** names = nullptr;
    const int count = ::scandirat(at_, directory->fts_path, &names, nullptr, nullptr);
    directory->fts_errno = count < 0 ? errno : 0;
    std::string prefix = directory->fts_path;
    if (!prefix.ends_with('/')) prefix += '/';
    std::vector<FTSENT*> entries;
    for (dirent* name : std::span(names, std::max(count, 0))) {
      if (has(FTS_SEEDOT) || !is_dot(name->d_name)) {
        entries.push_back(examine(make(prefix + name->d_name, directory), false));
      }
      std::free(name);
    }
    std::free(names);
    return chain(entries);
  }

  FTSENT* chain(std::vector<FTSENT*>& entries) const {
    if (order_ != nullptr) {
      std::ranges::stable_sort(entries, [&](const FTSENT* left, const FTSENT* right) {
        return order_(&left, &right) < 0;
      });
    }
    for (size_t i = 1; i < entries.size(); ++i) entries[i - 1]->fts_link = entries[i];
    return entries.empty() ? nullptr : entries.front();
  }

  /// Goes to `entry` or the first after it that is not to be skipped, or else back to `parent`.
  FTSENT* move_to(FTSENT* entry, FTSENT* parent) {
    while (entry != nullptr && entry->fts_instr == FTS_SKIP) entry = entry->fts_link;
    if (entry != nullptr) {
      if (std::exchange(entry->fts_instr, FTS_NOINSTR) == FTS_FOLLOW) examine(entry, true);
      if (entry->fts_level == FTS_ROOTLEVEL) fts_dev = entry->fts_dev;
      return fts_cur = entry;
    }
    errno = 0;
    parent->fts_info = FTS_DP;
    return fts_cur = parent->fts_level == FTS_ROOTPARENTLEVEL ? nullptr : parent;
  }

  int at_;
  WalkOrder order_;
  std::list<Node> nodes_;
};

/// Null if the C library can make the walk, or is to refuse its options.
FTS* open_walk(const char* const* roots, int options, WalkOrder order) {
  size_t count = 0;
  while (roots[count] != nullptr) ++count;
  const std::span all(roots, count);
  const auto is_near = [](const char* root) {
    return place_of(AT_FDCWD, root) != Place::kElsewhere;
  };
  if ((options & ~FTS_OPTIONMASK) != 0 || std::ranges::none_of(all, is_near)) return nullptr;
  return new TreeWalk(AT_FDCWD, all, options, order);
}

/// What nftw() calls the walk's current entry, or nothing if it does not report it.
std::optional<int> ftw_type(TreeWalk& walk, int flags) {
  const bool is_depth_first = (flags & FTW_DEPTH) != 0;
  switch (walk.fts_cur->fts_info) {
    case FTS_D:
      if (walk.children() == nullptr && errno != 0) return std::nullopt;
      return is_depth_first ? std::nullopt : std::optional<int>(FTW_D);
    case FTS_DP: return is_depth_first ? std::optional<int>(FTW_DP) : std::nullopt;
    case FTS_DC: return std::nullopt;
    case FTS_DNR: return FTW_DNR;
    case FTS_NS: return FTW_NS;
    case FTS_SL: return FTW_SL;
    case FTS_SLNONE: return FTW_SLN;
    default: return FTW_F;
  }
}

/// nftw(), but for the return to the directory `start`.
template <typename Visit>
int visit_entries(int start, std::string root, int flags, const Visit& visit) {
  while (root.size() > 1 && root.ends_with('/')) root.pop_back();
  TreeWalk walk(start, std::array{root.c_str()},
                (flags & FTW_PHYS) != 0 ? FTS_PHYSICAL : FTS_LOGICAL, nullptr);
  std::set<std::pair<dev_t, ino_t>> directories;
  while (FTSENT* entry = walk.read()) {
    const struct stat& status = *entry->fts_statp;
    if (entry->fts_info == FTS_NS && entry->fts_level == FTS_ROOTLEVEL)
      return fail_with(entry->fts_errno);
    const bool is_on_other_mount = (flags & FTW_MOUNT) != 0 && entry->fts_level > FTS_ROOTLEVEL &&
                                   entry->fts_info != FTS_NS && status.st_dev != walk.fts_dev;
    // Links may lead to a directory several times.
    if (is_on_other_mount ||
        (entry->fts_info == FTS_D && !directories.emplace(status.st_dev, status.st_ino).second)) {
      entry->fts_info = FTS_DC;
      continue;
    }
    const std::optional<int> type = ftw_type(walk, flags);
    if (!type) continue;

    FTW position{.base = entry->fts_pathlen - entry->fts_namelen, .level = entry->fts_level};
    const std::string above = std::string(entry->fts_path, position.base) + '.';
    if ((flags & FTW_CHDIR) != 0 && (::fchdir(start) != 0 || ::chdir(above.c_str()) != 0))
      return -1;
    const int result = visit(entry->fts_path, &status, *type, &position);
    const bool is_action = (flags & FTW_ACTIONRETVAL) != 0 &&
                           (result == FTW_SKIP_SUBTREE || result == FTW_SKIP_SIBLINGS);
    if (result != 0 && !is_action) return result;
    if (is_action) entry->fts_instr = FTS_SKIP;
    if (result == FTW_SKIP_SIBLINGS) entry->fts_link = nullptr;
  }
  return 0;
}

using NftwVisit = int (*)(const char*, const struct stat*, int, FTW*);
using FtwVisit = int (*)(const char*, const struct stat*, int);

int visit_tree(const char* root, NftwVisit visit, int flags) {
  if ((flags & FTW_CHDIR) == 0) return visit_entries(AT_FDCWD, root, flags, visit);
  const abi::Fd start(::open(".", O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!start) return -1;
  const int result = visit_entries(start.get(), root, flags, visit);
  return ::fchdir(start.get()) == 0 ? result : -1;
}

int visit_tree(const char* root, FtwVisit visit) {
  return visit_entries(AT_FDCWD, root, 0,
                       [&](const char* path, const struct stat* status, int type, FTW* /*place*/) {
                         return visit(path, status, type == FTW_SLN ? FTW_NS : type);
                       });
}

}  // namespace

// fts_set() only writes to the entry, so it needs no hook.
#define URNIC_WALK_HOOKS(fts, ftw, nftw)                                                        \
  URNIC_HOOK(FTS*, fts##_open, (const char* const* roots, int options, WalkOrder order)) {      \
    FTS* ours = open_walk(roots, options, order);                                               \
    return ours != nullptr ? ours : next_##fts##_open()(roots, options, order);                 \
  }                                                                                             \
  URNIC_HOOK(FTSENT*, fts##_read, (FTS * walk)) {                                               \
    TreeWalk* ours = TreeWalk::behind(walk);                                                    \
    return ours != nullptr ? ours->read() : next_##fts##_read()(walk);                          \
  }                                                                                             \
  URNIC_HOOK(FTSENT*, fts##_children, (FTS * walk, int options)) {                              \
    TreeWalk* ours = TreeWalk::behind(walk);                                                    \
    return ours != nullptr ? ours->children() : next_##fts##_children()(walk, options);         \
  }                                                                                             \
  URNIC_HOOK(int, fts##_close, (FTS * walk)) {                                                  \
    const std::unique_ptr<TreeWalk> ours(TreeWalk::behind(walk));                               \
    return ours ? 0 : next_##fts##_close()(walk);                                               \
  }                                                                                             \
  URNIC_HOOK(int, ftw, (const char* root, FtwVisit visit, int most_open)) {                     \
    return place_of(AT_FDCWD, root) == Place::kElsewhere ? next_##ftw()(root, visit, most_open) \
                                                         : visit_tree(root, visit);             \
  }                                                                                             \
  URNIC_HOOK(int, nftw, (const char* root, NftwVisit visit, int most_open, int flags)) {        \
    return place_of(AT_FDCWD, root) == Place::kElsewhere                                        \
               ? next_##nftw()(root, visit, most_open, flags)                                   \
               : visit_tree(root, visit, flags);                                                \
  }

URNIC_WALK_HOOKS(fts, ftw, nftw)
URNIC_WALK_HOOKS(fts64, ftw64, nftw64)

}  // namespace urnic::provider
