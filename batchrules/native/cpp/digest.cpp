// What the loader asks of a library.
#include "call.h"

// Which sources it was built from. A library of other sources is refused.
EXPORT uint64_t source_digest() { return SOURCE_DIGEST; }

EXPORT int is_on_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}
