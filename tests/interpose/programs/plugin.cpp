// Opened with RTLD_LOCAL, so only lookups that are known to come from here can see its symbols.
#include <dlfcn.h>

#pragma GCC visibility push(default)
extern "C" {

void plugin_only() {}

// Not the driver's, despite its name.
int cuMemFree_v2(unsigned long long /*address*/) { return 1234; }

// The result is stored, so that the call is no tail call and its caller is this library.
void plugin_looks_up(void* handle, const char* name, void** found) { *found = dlsym(handle, name); }
}
#pragma GCC visibility pop
