// Prints what the C library's ways of listing find under each path that it is given.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
// What programs built for glibc before 2.27 call.
int old_glob(const char* pattern, int flags, void* on_error, glob_t* found);
__asm__(".symver old_glob, glob@GLIBC_2.2.5");
#else
#define old_glob glob
#endif

static int walk_flags;

static void print_globs(const char* root) {
  char pattern[PATH_MAX];
  snprintf(pattern, sizeof(pattern), "%s/*/[a-s]*", root);
  for (int is_old = 0; is_old < 2; ++is_old) {
    glob_t found = {0};
    const int result = is_old ? old_glob(pattern, GLOB_MARK, NULL, &found)
                              : glob(pattern, GLOB_MARK, NULL, &found);
    printf("glob %s: %d, flags %x\n", pattern, result, result == 0 ? found.gl_flags : 0);
    for (size_t i = 0; i < found.gl_pathc; ++i) printf("glob %zu %s\n", i, found.gl_pathv[i]);
    globfree(&found);
  }
}

static void print_scan(const char* root) {
  const int directory = open(root, O_RDONLY | O_DIRECTORY);
  struct dirent** names = NULL;
  const int count = scandirat(directory, ".", &names, NULL, alphasort);
  for (int i = 0; i < count; ++i) printf("scandirat %s %d %s\n", root, i, names[i]->d_name);
  close(directory);
}

static int print_visit(const char* path, const struct stat* status, int type, struct FTW* place) {
  // With FTW_CHDIR the name alone leads to the entry.
  const int is_near = type == FTW_DP || access(path + place->base, F_OK) == 0;
  printf("nftw %x %s: type %d, level %d, name %s, mode %o, near %d\n", walk_flags, path, type,
         place->level, path + place->base, status->st_mode, walk_flags & FTW_CHDIR && is_near);
  return walk_flags & FTW_ACTIONRETVAL && strstr(path, "/gid") ? FTW_SKIP_SUBTREE : FTW_CONTINUE;
}

static int print_old_visit(const char* path, const struct stat* status, int type) {
  printf("ftw %s: type %d, mode %o\n", path, type, status->st_mode);
  return 0;
}

static int by_name(const FTSENT** left, const FTSENT** right) {
  return strcmp((*left)->fts_name, (*right)->fts_name);
}

static void print_fts(char* root, int options) {
  FTS* walk = fts_open((char*[]){root, NULL}, options, by_name);
  const int deepest = options & FTS_LOGICAL ? 1 : 2;
  int step = 0;
  for (FTSENT* entry; (entry = fts_read(walk)) != NULL; ++step) {
    printf("fts %x %d %s: info %d, level %d, name %s, error %d, reached %d\n", options, step,
           entry->fts_path, entry->fts_info, entry->fts_level, entry->fts_name, entry->fts_errno,
           access(entry->fts_accpath, F_OK));
    if (entry->fts_info == FTS_D && strcmp(entry->fts_name, "pkeys") == 0 &&
        entry->fts_level <= deepest) {
      for (FTSENT* child = fts_children(walk, 0); child != NULL; child = child->fts_link)
        printf("fts child %s\n", child->fts_name);
    }
    if (entry->fts_level > deepest) fts_set(walk, entry, FTS_SKIP);
    if (entry->fts_level == 1 && entry->fts_info == FTS_SL && entry->fts_name[0] == 'u')
      fts_set(walk, entry, FTS_FOLLOW);
  }
  printf("fts %x %s: errno %d\n", options, root, errno);
  fts_close(walk);
}

int main(int count, char** roots) {
  const int flags[] = {FTW_PHYS, FTW_PHYS | FTW_DEPTH, FTW_PHYS | FTW_CHDIR,
                       FTW_PHYS | FTW_ACTIONRETVAL};
  for (int i = 1; i < count; ++i) {
    print_globs(roots[i]);
    print_scan(roots[i]);
    for (size_t j = 0; j < sizeof(flags) / sizeof(*flags); ++j) {
      walk_flags = flags[j];
      printf("nftw %x %s: %d\n", flags[j], roots[i], nftw(roots[i], print_visit, 8, flags[j]));
    }
    // Elsewhere, which of several links reaches a directory first depends on the listing's order.
    if (strstr(roots[i], "ports")) printf("ftw: %d\n", ftw(roots[i], print_old_visit, 8));
    print_fts(roots[i], FTS_PHYSICAL | FTS_NOCHDIR);
    print_fts(roots[i], FTS_PHYSICAL | FTS_COMFOLLOW | FTS_SEEDOT);
    print_fts(roots[i], FTS_LOGICAL);
  }
  return 0;
}
