# shellcheck shell=bash
# Cases for tests/package/run: programs written for Mooncake, built against the install alone.
: "${here:?}" "${prefix:?}" "${lib:?}" "${strict:?}"

runs_standalone() { same "moved 1048576 bytes" "$(MC_FORCE_TCP=1 timeout 60 "$@")"; }

configure_standalone() { cmake -S "$here/standalone" -B "standalone $1" -DROUTE="$1" -DMOONCAKE_ROOT="$prefix" "${@:2}"; }

standalone_through() {
  configure_standalone "$1" -DCOMPONENT=transfer_engine
  cmake --build "standalone $1" -j4
  runs_standalone "standalone $1/standalone"
  # Or a library built with Mooncake's headers could bind to these methods, with other layouts.
  nm -DC --defined-only "standalone $1/libpeer.so" >symbols
  same "" "$(sed -En '/ . mooncake::Transfer(Engine|Metadata)::[^:]*\(/p' symbols)"
}

standalone_through_pkg_config() {
  local cflags libs
  export PKG_CONFIG_PATH=$lib/pkgconfig
  mapfile -t cflags < <(pkg-config --cflags weir-static | xargs printf '%s\n')
  mapfile -t libs < <(pkg-config --libs weir-static | xargs printf '%s\n')
  printf '%s\0' "$here"/standalone/{main,peer}.cpp | xargs -0 -n1 -P2 g++ -std=c++17 "${strict[@]}" "${cflags[@]}" -c
  g++ main.o peer.o "${libs[@]}" -o standalone
  runs_standalone ./standalone
}

refuses_a_component() {
  refused 'has no component named nothing' configure_standalone wrong -DCOMPONENT=nothing
  refused 'already has a target named transfer_engine' configure_standalone wrong -DCOMPONENT=transfer_engine -DTAKEN=ON
}

links_as_the_go_binding() {
  gcc "${strict[@]}" -I"$prefix/include" "$(example C)" -L"$lib/weir/compat" -Wl,-rpath,"$lib/weir/compat" \
    -ltransfer_engine -lbase -lasio -lstdc++ -lmooncake_common -lm -o go_binding
  same libtransfer_engine.so "$(needs_weir go_binding)"
  runs_example C ./go_binding
}

links_as_the_rust_binding() {
  rustc --edition 2024 -D warnings -L "native=$lib/weir/compat" "$here/rust_binding.rs"
  same "" "$(needs_weir rust_binding)"
  timeout 60 ./rust_binding
}

# A binary built with Mooncake's headers must fail to load, rather than run with the wrong layouts.
exports_no_mooncake_symbol() {
  find "$prefix" -type f -name '*.so*' -exec nm -DC --defined-only {} + >symbols
  find "$prefix" -type f -name '*.a' -exec nm -gC --defined-only {} + >>symbols
  same 3 "$(grep -c ' T weir_version$' symbols)"
  same "" "$(sed -n '/mooncake::/p' symbols)"
}

# The flat layout puts an error.h in front of glibc's, and under /usr it would put it on top.
keeps_the_system_error_header() {
  compiles c c99 '#include <error.h>' '#include <weir.h>' 'void report(void) { error(0, 0, "%s", weir_last_error()); }'
  DESTDIR=$PWD/staged cmake --install build --prefix /usr/
  [[ ! -e staged/usr/include/error.h ]]
  printf '#include <common.h>\nint code = ERR_METADATA;\n' | g++ -std=c++17 -Istaged/usr/include -fsyntax-only -x c++ -
}

check_standalone() {
  check standalone_through find_library
  check standalone_through component
  check standalone_through_pkg_config
  check refuses_a_component
  check links_as_the_go_binding
  check links_as_the_rust_binding
  check exports_no_mooncake_symbol
  check keeps_the_system_error_header
}
