// Tuning of glibc's malloc. Under another allocator these do no harm.
#pragma once

namespace medusa {

// Makes this thread's next 4 MiB of small allocations cheap. glibc grows the heap of any thread but the main
// one a page at a time, with a system call for each page. This grows it in larger steps, and keeps nothing.
void extend_thread_heap();

// Returns the pages of freed memory to the system. free() alone keeps most of them resident.
void trim_heap();

}  // namespace medusa
