// Loads both shared libraries. Each keeps its own engines and refuses the other's.
#include <assert.h>
#include <dlfcn.h>
#include <string.h>
#include <weir.h>

#define CALL(library, function) ((__typeof__(&function))dlsym(library, #function))

int main(int argc, char **argv) {
  assert(argc == 3);
  void *libraries[2];
  transfer_engine_t engines[2];
  for (int i = 0; i < 2; i++) {
    // Global, so that the first library's symbols could take the place of the second's.
    libraries[i] = dlopen(argv[i + 1], RTLD_NOW | RTLD_GLOBAL);
    assert(libraries[i]);
    engines[i] = CALL(libraries[i], weir_create_transfer_engine)("P2PHANDSHAKE", "127.0.0.1", "", 0, 1);
    assert(engines[i]);
  }
  for (int i = 0; i < 2; i++) {
    uint64_t value;
    CALL(libraries[1 - i], weir_destroy_transfer_engine)(engines[i]);
    assert(CALL(libraries[1 - i], weir_counter)(engines[i], "regions", &value) == WEIR_ERR_INVALID);
    assert(strstr(CALL(libraries[1 - i], weir_last_error)(), "not a live engine"));
    assert(CALL(libraries[i], weir_counter)(engines[i], "regions", &value) == 0);
  }
  for (int i = 0; i < 2; i++) {
    CALL(libraries[i], weir_destroy_transfer_engine)(engines[i]);
    assert(dlclose(libraries[i]) == 0);
    // Weir's threads may outlive a dlclose, so its code stays.
    assert(dlopen(argv[i + 1], RTLD_NOW | RTLD_NOLOAD));
  }
  return 0;
}
