// How the programs here report a lookup: question, status, owning file and symbol, between tabs.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

inline const char* owner_of(const void* address) {
  Dl_info found{};
  if (dladdr(address, &found) == 0) return "nobody";
  const char* slash = std::strrchr(found.dli_fname, '/');
  return slash != nullptr ? slash + 1 : found.dli_fname;
}

inline void print_answer(std::FILE* stream, const char* question, int status, const void* function) {
  Dl_info found{};
  std::fprintf(stream, "%s\t%d\t%s\t", question, status, owner_of(function));
  if (dladdr(function, &found) == 0) {
    std::fprintf(stream, "nothing\n");
  } else if (found.dli_saddr == function) {
    std::fprintf(stream, "%s\n", found.dli_sname);
  } else {
    std::fprintf(stream, "+%#tx\n", static_cast<const char*>(function) - static_cast<char*>(found.dli_fbase));
  }
}
