//! The committed headers are what cbindgen makes of the source. `make headers` rewrites them.

use std::path::Path;

use cbindgen::{Builder, Config, Style};

const CONTRACT: &str = " *
 * Any function may be called from any thread. NULL and stale or invented handles give an error code;
 * any other pointer must be valid. Strings and arrays are copied before a call returns.
 *
 * SPDX-License-Identifier: Apache-2.0
 */";

const CXX_OVERLOAD: &str = "#if defined(__cplusplus) && !defined(WEIR_H_OVERLOADS)
#define WEIR_H_OVERLOADS
// Mooncake Store's form of the call.
extern \"C++\" inline int unregisterLocalMemory(transfer_engine_t engine, void *addr, bool /* update_metadata */) {
  return weir_unregister_local_memory(engine, addr);
}
#endif";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn check(header: &str, sources: [&str; 2], title: &str, adjust: impl FnOnce(&mut Config)) {
    let mut config = Config::from_file(root().join("cbindgen.toml")).unwrap();
    config.header = Some(format!("/* {title}\n{CONTRACT}"));
    adjust(&mut config);
    let mut generated = Vec::new();
    let [calls, types] = sources.map(|source| root().join("src/ffi").join(source));
    Builder::new()
        .with_config(config)
        .with_src(calls)
        .with_src(types)
        .generate()
        .unwrap()
        .write(&mut generated);
    let generated = String::from_utf8(generated).unwrap().replace("const char* ", "const char *");

    let path = root().join("include").join(header);
    if std::env::var_os("WEIR_WRITE_HEADERS").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == generated,
        "{header} is out of date: run `make headers`"
    );
}

fn strings(items: &[&str]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

#[test]
fn transfer_engine_c_h_is_current() {
    check(
        "transfer_engine_c.h",
        ["mooncake.rs", "types/mooncake.rs"],
        "Mooncake's transfer-engine C API, as Weir implements it.",
        |config| {
            // Mooncake's own guard, so that a program that reaches both copies still compiles.
            config.include_guard = Some("TRANSFER_ENGINE_C".into());
            config.sys_includes = strings(&["stddef.h", "stdint.h"]);
            config.style = Style::Tag;
            config.export.include = strings(&["segment_handle_t", "segment_desc_t"]);
        },
    );
}

#[test]
fn weir_h_is_current() {
    check(
        "weir.h",
        ["weir/mod.rs", "types/weir.rs"],
        "Weir's C API. An int result is 0 or a WEIR_ERR_* code, but a twin answers as its namesake does.",
        |config| {
            config.include_guard = Some("WEIR_H".into());
            config.sys_includes = strings(&["stdbool.h", "stddef.h", "stdint.h"]);
            config.includes = strings(&["transfer_engine_c.h"]);
            config.style = Style::Type;
            config.trailer = Some(CXX_OVERLOAD.into());
        },
    );
}
